"""A resize as products with banded matrices, which BLAS does faster than torch or Pillow.

BLAS adds the same terms in another order, so its result is off by float rounding alone, within a
bound that follows from the weights. Rounded to whole numbers, it can be wrong only where a value
lies within that bound of a half. Redoing those few, about one in a thousand, gives the exact bits.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe.resampling.kernel import Floats
from qwen_vl_safe.resampling.scratch import Scratch

Positions = NDArray[np.intp]

_UNIT_ROUNDOFF = 2.0**-24
_ROW_BLOCK, _COLUMN_BLOCK = 8, 32
_SERIAL_PRODUCT = 1 << 18  # OpenBLAS starts its own threads above this many multiplications


@dataclass(frozen=True, eq=False)
class Axis:
    """The weights along one axis: output i is ``weights[i]`` times inputs from ``first[i]``."""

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


def error_bound(*axes: Axis) -> float:
    """The most by which a float32 evaluation, in any order, can miss the true value."""
    roundings = sum(axis.taps + 1 for axis in axes)
    return roundings * _UNIT_ROUNDOFF * 255 * math.prod(axis.gain for axis in axes)


def resize_along(plane: Floats, along: Axis, dimension: int, scratch: Scratch) -> Floats:
    shape = (len(plane), along.outputs) if dimension else (along.outputs, plane.shape[1])
    out = scratch.array(f"pass {dimension}", shape)
    (_resize_across if dimension else _resize_down)(plane, along, out)
    return out


def round_and_doubt(estimate: Floats, out: Floats, bound: float, scratch: Scratch) -> Positions:
    """Round into 0 to 255, using the estimate up. Returns the flat places that are in doubt."""
    np.subtract(estimate, np.rint(estimate, out=out), out=estimate)
    np.clip(out, 0, 255, out=out)
    near_half = scratch.array("near half", out.shape, bool)
    return np.flatnonzero(
        np.greater_equal(np.abs(estimate, out=estimate), 0.5 - bound, out=near_half)
    )


def _resize_down(plane: Floats, down: Axis, out: Floats) -> None:
    for outputs, span, block in down.row_blocks:
        step = max(1, _SERIAL_PRODUCT // block.size)
        for left in range(0, plane.shape[1], step):
            np.matmul(block, plane[span, left : left + step], out=out[outputs, left : left + step])


def _resize_across(plane: Floats, across: Axis, out: Floats) -> None:
    step = max(1, _SERIAL_PRODUCT // max(block.size for _, _, block in across.column_blocks))
    for top in range(0, len(plane), step):
        rows, results = plane[top : top + step], out[top : top + step]
        for outputs, span, block in across.column_blocks:
            np.matmul(rows[:, span], block, out=results[:, outputs])
