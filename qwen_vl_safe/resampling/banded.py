"""Torch's rounded result, bit for bit, from matrix products that take half the time.

A resize is a product with a banded matrix along each axis. BLAS adds the same terms as torch in
another order, so the two differ by float rounding alone, within a bound that follows from the
weights. Once rounded to whole numbers they can differ only where a value lies within that bound
of a half. Those values, about one in a thousand, are computed again by torch's own kernel.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from qwen_vl_safe.orientation import Pixels
from qwen_vl_safe.resampling.kernel import Floats, resized_plane

Positions = NDArray[np.intp]

_UNIT_ROUNDOFF = 2.0**-24
_ROW_BLOCK, _COLUMN_BLOCK = 8, 32
_SERIAL_PRODUCT = 1 << 18  # OpenBLAS starts its own threads above this many multiplications
_LEAST_LANES = 16  # narrower arrays could take another path through torch's loops


@dataclass(frozen=True, eq=False)
class Axis:
    """Torch's weights along one axis: output i is ``weights[i]`` times inputs from ``first[i]``."""

    inputs: int
    first: Positions
    weights: Floats

    @property
    def outputs(self) -> int:
        return len(self.first)

    @property
    def taps(self) -> int:
        return int(self.weights.shape[1])

    def windows(self, outputs: Positions) -> Positions:
        return self.first[outputs, None] + np.arange(self.taps)

    @functools.cached_property
    def gain(self) -> float:
        return float(np.abs(self.weights).sum(axis=1).max())

    @functools.cached_property
    def row_blocks(self) -> list[tuple[slice, slice, Floats]]:
        return self._blocks(_ROW_BLOCK)

    @functools.cached_property
    def column_blocks(self) -> list[tuple[slice, slice, Floats]]:
        return [(out, span, block.T.copy()) for out, span, block in self._blocks(_COLUMN_BLOCK)]

    def _blocks(self, size: int) -> list[tuple[slice, slice, Floats]]:
        """The band as small dense matrices, each with the outputs and inputs that it joins."""
        blocks = []
        for start in range(0, self.outputs, size):
            outputs = np.arange(start, min(start + size, self.outputs))
            windows = self.windows(outputs)
            low, high = int(windows.min()), int(windows.max()) + 1
            block = np.zeros((len(outputs), high - low), np.float32)
            np.put_along_axis(block, windows - low, self.weights[outputs], axis=1)
            blocks.append((slice(start, start + len(outputs)), slice(low, high), block))
        return blocks

    def lanes(self, outputs: Positions) -> tuple[Positions, int]:
        """A lane for each output such that no two in a lane read the same input, and how many."""
        order = np.argsort(self.first[outputs], kind="stable")
        first, ranks = self.first[outputs][order], np.arange(len(outputs))
        count = int((np.searchsorted(first, first + self.taps) - ranks).max())
        lanes = np.empty_like(ranks)
        lanes[order] = ranks % count
        return lanes, max(count, _LEAST_LANES)


@functools.lru_cache(maxsize=64)
def axis(inputs: int, outputs: int) -> Axis:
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


def error_bound(down: Axis, across: Axis) -> float:
    """The most by which two float32 evaluations of one output, in any order, can differ."""
    return 2 * (down.taps + across.taps + 2) * _UNIT_ROUNDOFF * 255 * down.gain * across.gain


def resize_rows(plane: Floats, down: Axis, out: Floats) -> None:
    for outputs, span, block in down.row_blocks:
        step = max(1, _SERIAL_PRODUCT // block.size)
        for left in range(0, plane.shape[1], step):
            np.matmul(block, plane[span, left : left + step], out=out[outputs, left : left + step])


def resize_columns(plane: Floats, across: Axis, out: Floats) -> None:
    step = max(1, _SERIAL_PRODUCT // max(block.size for _, _, block in across.column_blocks))
    for top in range(0, len(plane), step):
        rows, results = plane[top : top + step], out[top : top + step]
        for outputs, span, block in across.column_blocks:
            np.matmul(rows[:, span], block, out=results[:, outputs])


def recompute(
    pixels: Pixels, down: Axis, across: Axis, where: tuple[Positions, ...]
) -> Floats | None:
    """Torch's own values at some (channel, row, column) places; None if they are too many.

    An output depends on its window alone. So windows that do not overlap are laid, each at its
    true position along the axis, into one line, and a few lines serve all the places.
    """
    channels, rows, columns = where
    lines, line_count = across.lanes(columns)
    if line_count * down.taps > max(down.inputs, _LEAST_LANES * down.taps) * 2:
        return None
    top, left, window = down.first[rows], across.first[columns], (down.taps, across.taps)
    strip = np.zeros((line_count * down.taps, across.inputs), np.float32)
    patches = sliding_window_view(pixels, window, (0, 1))[top, left, channels]
    sliding_window_view(strip, window, writeable=True)[lines * down.taps, left] = patches
    resized = resized_plane(strip, len(strip), across.outputs)
    halfway = resized.reshape(line_count, down.taps, -1)[lines, :, columns]
    lines, line_count = down.lanes(rows)
    strip = np.zeros((down.inputs, line_count), np.float32)
    strip[down.windows(rows), lines[:, None]] = halfway
    return resized_plane(strip, down.outputs, line_count)[rows, lines]


@functools.cache
def holds_here() -> bool:
    """Tests both premises on this build of torch and BLAS, before rounding can hide a breach."""
    pixels = np.random.default_rng(0).integers(0, 256, (150, 170, 1), np.uint8)
    plane = pixels[..., 0].astype(np.float32)
    for height, width in ((131, 190), (47, 61)):
        down, across, right = (
            axis(150, height),
            axis(170, width),
            resized_plane(plane, height, width),
        )
        halfway, estimate = np.empty((height, 170), np.float32), np.empty_like(right)
        resize_rows(plane, down, halfway)
        resize_columns(halfway, across, estimate)
        rows, columns = np.arange(60) * 7 % height, np.arange(60) * 11 % width
        values = recompute(pixels, down, across, (rows * 0, rows, columns))
        close = np.abs(estimate - right).max() <= error_bound(down, across)
        if not close or values is None or not np.array_equal(values, right[rows, columns]):
            return False
    return True
