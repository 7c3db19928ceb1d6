"""The weights of a resize along one axis."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._resize.kernel import Floats

Positions = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Axis:
    """Output i is ``weights[i]`` times the inputs from ``first[i]`` on."""

    inputs: int
    first: Positions
    weights: Floats

    @property
    def outputs(self) -> int:
        return len(self.first)

    @property
    def taps(self) -> int:
        return int(self.weights.shape[1])

    @property
    def resizes(self) -> bool:
        return self.inputs != self.outputs

    @functools.cached_property
    def windows(self) -> Positions:
        """For each output, the inputs that it reads."""
        return self.first[:, None] + np.arange(self.taps)

    @functools.cached_property
    def gain(self) -> float:
        return float(np.abs(self.weights).sum(axis=1).max())


@functools.lru_cache(maxsize=64)
def unchanged(length: int) -> Axis:
    return Axis(length, np.arange(length), np.ones((length, 1), np.float32))
