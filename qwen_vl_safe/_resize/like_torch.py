"""Torch's float resize, rounded, bit for bit, by the method of ``estimate``.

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

from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._resize import estimate
from qwen_vl_safe._resize.axis import Axis, Positions, unchanged
from qwen_vl_safe._resize.estimate import Places
from qwen_vl_safe._resize.kernel import Floats, resized_plane
from qwen_vl_safe._resize.scratch import Scratch

_MOST_DOUBTFUL_SHARE = 0.01  # exact halves abound in some drawings, at some scales
_LEAST_LANES = 16  # narrower arrays could take another path through torch's loops


def resize_into(pixels: Pixels, out: NDArray[Any], scratch: Scratch) -> bool:
    """False if so much is in doubt that torch had better do the whole frame."""
    down, across = _axis(pixels.shape[0], out.shape[1]), _axis(pixels.shape[1], out.shape[2])
    bound = 2 * estimate.error_bound(down, across)  # torch's result may be as far off as ours
    places = estimate.round_into(pixels, down, across, out, bound, scratch)
    if len(places.rows) > _MOST_DOUBTFUL_SHARE * out.size:
        return False
    patches = estimate.patches_at(pixels, down, across, places)
    values, in_doubt = _second_look(patches, down, across, places)
    if in_doubt.any():
        redone = _recompute(patches[in_doubt], down, across, places.some(in_doubt))
        if redone is None:
            return False
        values[in_doubt] = redone
    out[places] = np.rint(values.clip(0, 255))
    return True


@functools.cache
def holds_here() -> bool:
    """Tests both premises on this build of torch, before rounding can hide a breach."""
    pixels = np.random.default_rng(0).integers(0, 256, (150, 170, 3), np.uint8)
    planes = [pixels[..., channel].astype(np.float32) for channel in range(3)]
    for height, width in ((131, 190), (47, 61)):
        down, across = _axis(150, height), _axis(170, width)
        right = np.stack([resized_plane(plane, height, width) for plane in planes])
        strips = estimate.strips(pixels, down, across, Scratch())
        error = max(np.abs(values - right[:, rows]).max() for rows, values in strips)
        steps = np.arange(60)
        places = Places(steps % 3, steps * 7 % height, steps * 11 % width)
        values = _recompute(estimate.patches_at(pixels, down, across, places), down, across, places)
        same = values is not None and np.array_equal(values, right[places])
        if not same or error > 2 * estimate.error_bound(down, across):
            return False
    return True


def _second_look(
    patches: Pixels, down: Axis, across: Axis, places: Places
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """The true values, and which are so near a half that torch's own error decides."""
    weights = down.weights[places.rows], across.weights[places.columns]
    values = estimate.weighted_sums(patches, *weights)
    sizes = estimate.weighted_sums(patches, *map(np.abs, weights))
    margins = 0.5 - np.abs(values - np.rint(values))
    return values, margins <= sizes * estimate.relative_error(down, across)


@functools.lru_cache(maxsize=64)
def _axis(inputs: int, outputs: int) -> Axis:
    """Reads the weights off torch by resizing combs whose teeth are a window apart."""
    if inputs == outputs:
        return unchanged(inputs)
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


def _recompute(patches: Pixels, down: Axis, across: Axis, places: Places) -> Floats | None:
    """Torch's own values at some places; None if they are too many.

    An output depends on its window alone. So windows that do not overlap are laid, each at its
    true position along the axis, into one line, and a few lines serve all the places.
    """
    _, rows, columns = places
    halfway = patches[..., 0].astype(np.float32)
    if across.resizes:
        lines, line_count = _lanes(across, columns)
        if line_count * down.taps > max(down.inputs, _LEAST_LANES * down.taps) * 2:
            return None
        strip = np.zeros((line_count * down.taps, across.inputs), np.float32)
        windows = sliding_window_view(strip, patches.shape[1:], writeable=True)
        windows[lines * down.taps, across.first[columns]] = patches
        resized = resized_plane(strip, len(strip), across.outputs)
        halfway = resized.reshape(line_count, down.taps, -1)[lines, :, columns]
    lines, line_count = _lanes(down, rows)
    strip = np.zeros((down.inputs, line_count), np.float32)
    strip[down.windows[rows], lines[:, None]] = halfway
    return resized_plane(strip, down.outputs, line_count)[rows, lines]


def _lanes(along: Axis, outputs: Positions) -> tuple[Positions, int]:
    """A lane for each output such that no two in a lane read the same input, and how many."""
    order = np.argsort(along.first[outputs], kind="stable")
    first, ranks = along.first[outputs][order], np.arange(len(outputs))
    count = int((np.searchsorted(first, first + along.taps) - ranks).max())
    lanes = np.empty_like(ranks)
    lanes[order] = ranks % count
    return lanes, max(count, _LEAST_LANES)
