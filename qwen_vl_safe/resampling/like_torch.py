"""Torch's float resize, rounded, bit for bit, by the method of ``banded``.

How torch orders and fuses its operations depends on its build, so the values in doubt are redone
by its own kernel.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from qwen_vl_safe.orientation import Pixels
from qwen_vl_safe.resampling import banded
from qwen_vl_safe.resampling.banded import Axis, Positions
from qwen_vl_safe.resampling.kernel import Floats, resized_plane
from qwen_vl_safe.resampling.scratch import Scratch

_MOST_DOUBTFUL_SHARE = 0.01  # exact halves abound in some drawings, at some scales
_LEAST_LANES = 16  # narrower arrays could take another path through torch's loops


def resize_into(pixels: Pixels, out: NDArray[Any], scratch: Scratch) -> bool:
    """False if so much is in doubt that torch had better do the whole frame."""
    down, across = _axis(pixels.shape[0], out.shape[1]), _axis(pixels.shape[1], out.shape[2])
    bound = 2 * banded.error_bound(down, across)  # torch's result may be as far off as ours
    rounded, doubtful = scratch.array("rounded", out.shape[1:]), []
    for channel in range(3):
        estimate = _estimate(scratch.plane(pixels, channel), down, across, scratch)
        places = banded.round_and_doubt(estimate, rounded, bound, scratch)
        doubtful.append(places + channel * rounded.size)
        np.abs(rounded, out=out[channel], casting="unsafe")  # rounding leaves some zeros negative
    where = np.unravel_index(np.concatenate(doubtful), out.shape)
    if not len(where[0]):
        return True
    few = len(where[0]) <= _MOST_DOUBTFUL_SHARE * out.size
    values = _recompute(pixels, down, across, where) if few else None
    if values is not None:
        out[where] = np.rint(values.clip(0, 255))
    return values is not None


@functools.cache
def holds_here() -> bool:
    """Tests both premises on this build of torch and BLAS, before rounding can hide a breach."""
    pixels = np.random.default_rng(0).integers(0, 256, (150, 170, 1), np.uint8)
    plane = pixels[..., 0].astype(np.float32)
    for height, width in ((131, 190), (47, 61)):
        down, across = _axis(150, height), _axis(170, width)
        right = resized_plane(plane, height, width)
        error = np.abs(_estimate(plane, down, across, Scratch()) - right).max()
        rows, columns = np.arange(60) * 7 % height, np.arange(60) * 11 % width
        values = _recompute(pixels, down, across, (rows * 0, rows, columns))
        same = values is not None and np.array_equal(values, right[rows, columns])
        if not same or error > 2 * banded.error_bound(down, across):
            return False
    return True


def _estimate(plane: Floats, down: Axis, across: Axis, scratch: Scratch) -> Floats:
    # The pass across is the dearer one, so it is given the fewer rows.
    for dimension in (0, 1) if down.outputs < down.inputs else (1, 0):
        along = (down, across)[dimension]
        if along.inputs != along.outputs:
            plane = banded.resize_along(plane, along, dimension, scratch)
    return plane


@functools.lru_cache(maxsize=64)
def _axis(inputs: int, outputs: int) -> Axis:
    """Reads the weights off torch by resizing combs whose teeth are a window apart."""
    scale = inputs / outputs
    reach = math.ceil(2 * max(scale, 1)) + 2
    period = 2 * reach + 1
    combs = np.arange(inputs) % period == np.arange(period)[:, None]
    response = resized_plane(combs.astype(np.float32), period, outputs)
    every = np.arange(outputs)[:, None]

    def weights_at(positions: Positions) -> Floats:
        inside = (positions >= 0) & (positions < inputs)
        return np.where(inside, response[positions % period, every], np.float32(0))

    near = (scale * (every + 0.5)).astype(np.intp) + np.arange(-reach, reach + 1)
    used = weights_at(near) != 0
    start, stop = used.argmax(axis=1), period - used[:, ::-1].argmax(axis=1)
    taps = int((stop - start).max())
    first = np.minimum(near[:, 0] + start, inputs - taps)
    return Axis(inputs, first, weights_at(first[:, None] + np.arange(taps)))


def _recompute(
    pixels: Pixels, down: Axis, across: Axis, where: tuple[Positions, ...]
) -> Floats | None:
    """Torch's own values at some (channel, row, column) places; None if they are too many.

    An output depends on its window alone. So windows that do not overlap are laid, each at its
    true position along the axis, into one line, and a few lines serve all the places.
    """
    channels, rows, columns = where
    lines, line_count = _lanes(across, columns)
    if line_count * down.taps > max(down.inputs, _LEAST_LANES * down.taps) * 2:
        return None
    top, left, window = down.first[rows], across.first[columns], (down.taps, across.taps)
    strip = np.zeros((line_count * down.taps, across.inputs), np.float32)
    patches = sliding_window_view(pixels, window, (0, 1))[top, left, channels]
    sliding_window_view(strip, window, writeable=True)[lines * down.taps, left] = patches
    resized = resized_plane(strip, len(strip), across.outputs)
    halfway = resized.reshape(line_count, down.taps, -1)[lines, :, columns]
    lines, line_count = _lanes(down, rows)
    strip = np.zeros((down.inputs, line_count), np.float32)
    strip[down.windows(rows), lines[:, None]] = halfway
    return resized_plane(strip, down.outputs, line_count)[rows, lines]


def _lanes(along: Axis, outputs: Positions) -> tuple[Positions, int]:
    """A lane for each output such that no two in a lane read the same input, and how many."""
    order = np.argsort(along.first[outputs], kind="stable")
    first, ranks = along.first[outputs][order], np.arange(len(outputs))
    count = int((np.searchsorted(first, first + along.taps) - ranks).max())
    lanes = np.empty_like(ranks)
    lanes[order] = ranks % count
    return lanes, max(count, _LEAST_LANES)
