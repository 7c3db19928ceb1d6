"""A resize as weighted sums of whole rows, which torch does far faster than it resizes.

The same terms are added in another order, so the result is off by float rounding alone, within a
bound that follows from the weights. Rounded to whole numbers, it can be wrong only where a value
lies within that bound of a half. Redoing those few, about one in a thousand, gives the exact bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._resize.axis import Axis, Positions
from qwen_vl_safe._resize.kernel import Floats
from qwen_vl_safe._resize.scratch import Scratch

_UNIT_ROUNDOFF = 2.0**-24
# Few enough for a strip to stay in the cache through all its steps.
_STRIP_ROWS, _STRIP_SOURCE_ROWS = 64, 128


class Places(NamedTuple):
    channels: Positions
    rows: Positions
    columns: Positions

    def some(self, which: slice | NDArray[np.bool_]) -> Places:
        return Places(*(each[which] for each in self))


class _RowSums(NamedTuple):
    """Which rows of a matrix to add up, and with what weights, in ``embedding_bag``'s terms."""

    rows: torch.Tensor
    starts: torch.Tensor
    weights: torch.Tensor

    @classmethod
    def of(cls, windows: Positions, weights: Floats) -> _RowSums:
        starts = np.arange(0, windows.size + 1, windows.shape[-1])
        columns = (windows.ravel(), starts, np.broadcast_to(weights, windows.shape).flatten())
        return cls(*map(torch.from_numpy, columns))

    def apply(self, matrix: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding_bag(
            *(self.rows, matrix, self.starts),
            mode="sum",
            per_sample_weights=self.weights,
            include_last_offset=True,
        )


def relative_error(down: Axis, across: Axis) -> float:
    """The most by which float32, in any order, can miss a sum, over the size of its terms."""
    return _UNIT_ROUNDOFF * sum(axis.taps + 1 for axis in (down, across) if axis.resizes)


def error_bound(down: Axis, across: Axis) -> float:
    return relative_error(down, across) * 255 * down.gain * across.gain


def strips(
    pixels: Pixels, down: Axis, across: Axis, scratch: Scratch
) -> Iterator[tuple[slice, Floats]]:
    """The unrounded result, some rows at a time, with the channels first."""
    # The pass across sorts interleaved channels out at no cost.
    interleaved = across.resizes and abs(pixels.strides[2]) < abs(pixels.strides[1])
    source = pixels[None] if interleaved else pixels.transpose(2, 0, 1)
    planes = len(source)
    for rows, span, sums in _sums_down(down, planes):
        floats = scratch.array("strip", source[:, span].shape)
        np.copyto(floats, source[:, span])
        strip = torch.from_numpy(floats.reshape(planes * floats.shape[1], -1))
        if down.resizes:
            strip = sums.apply(strip)
        if across.resizes:
            strip = _sums_across(across, interleaved).apply(_transposed(strip, planes))
            strip = _transposed(strip, 3)
        yield rows, strip.numpy().reshape(3, -1, across.outputs)


def round_into(
    pixels: Pixels, down: Axis, across: Axis, out: NDArray[Any], bound: float, scratch: Scratch
) -> Places:
    """Fills ``out`` (3 x height x width), and returns the places that are in doubt."""
    near_half = scratch.array("near half", out.shape, bool)
    for rows, values in strips(pixels, down, across, scratch):
        torch.from_numpy(values).clamp_(0, 255)
        if out.dtype == np.float32:
            rounded = np.rint(values, out=out[:, rows])
        else:
            rounded = np.rint(values, out=scratch.array("whole", values.shape))
            np.copyto(out[:, rows], rounded, "unsafe")
        np.abs(np.subtract(values, rounded, out=values), out=values)
        np.greater_equal(values, 0.5 - bound, out=near_half[:, rows])
    return Places(*np.unravel_index(np.flatnonzero(near_half), out.shape))


def patches_at(pixels: Pixels, down: Axis, across: Axis, places: Places) -> Pixels:
    """The inputs that each place is a weighted sum of."""
    windows = sliding_window_view(pixels, (down.taps, across.taps), (0, 1))
    return windows[down.first[places.rows], across.first[places.columns], places.channels]


def weighted_sums(patches: Pixels, down: Floats, across: Floats) -> NDArray[np.float64]:
    """In double precision, whose own error is far below any margin that matters here."""
    rows = np.einsum("nij,nj->ni", patches.astype(np.float64), across.astype(np.float64))
    sums: NDArray[np.float64] = np.einsum("ni,ni->n", rows, down.astype(np.float64))
    return sums


@functools.lru_cache(maxsize=16)
def _sums_down(down: Axis, planes: int) -> list[tuple[slice, slice, _RowSums]]:
    """For each strip: its rows, the source rows that it reads, and how."""
    found, step = [], min(_STRIP_ROWS, math.ceil(_STRIP_SOURCE_ROWS * down.outputs / down.inputs))
    for top in range(0, down.outputs, step):
        rows = slice(top, top + step)
        windows = down.windows[rows]
        low, high = int(windows.min()), int(windows.max()) + 1
        stacked = windows - low + (high - low) * np.arange(planes)[:, None, None]
        found.append((rows, slice(low, high), _RowSums.of(stacked, down.weights[rows])))
    return found


@functools.lru_cache(maxsize=16)
def _sums_across(across: Axis, interleaved: bool) -> _RowSums:
    channels = np.arange(3)[:, None, None]
    if interleaved:
        return _RowSums.of(3 * across.windows + channels, across.weights)
    return _RowSums.of(across.windows + across.inputs * channels, across.weights)


def _transposed(stack: torch.Tensor, matrices: int) -> torch.Tensor:
    """Transposes each of some matrices that lie one below the other.

    Shuffling a pixel's channels is a transposition, and several times as fast as a copy.
    """
    rows, count = len(stack) // matrices, stack.numel() // matrices
    pixels = stack.as_strided((matrices, count, 1, 1), (count, 1, count, count))
    return torch.channel_shuffle(pixels, rows).view(-1, rows)
