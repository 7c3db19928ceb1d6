"""The frames that a video shows, in the order shown. Every backend describes a file this way."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Seconds = NDArray[np.float64]
Mask = NDArray[np.bool_]

_VARIABLE_RATE_DRIFT_S = 0.1


@dataclass(frozen=True, eq=False)
class Timeline:
    """Each array has one entry for each frame, in display order."""

    seconds: Seconds  # when each frame starts, counted from the first
    duration: float  # from the first frame's start to the last frame's end
    lost: Mask  # frames known to be missing or wrong; they keep their index
    depth: Indices  # packets to decode before each frame's own: 0 for a keyframe
    missing_tail: int = 0  # frames that a cut file promises beyond the last one here
    truncated: bool = False
    numbering: int = 0  # changes when a backend finds that it had counted wrongly
    repeated_bytes: int = 0  # of the file, left out because it holds them twice
    # Not a cached_property, whose one lock for all instances can be held across a fork.
    is_variable_rate: bool = field(init=False)

    def __post_init__(self) -> None:
        drift = np.abs(self.seconds - np.arange(len(self)) / self.fps).max()
        variable = bool(drift > max(_VARIABLE_RATE_DRIFT_S, 1 / self.fps))
        object.__setattr__(self, "is_variable_rate", variable)

    def __len__(self) -> int:
        return len(self.seconds)

    @property
    def fps(self) -> float:
        return len(self) / self.duration


def nearest_in(ascending: NDArray[Any], values: NDArray[Any]) -> Indices:
    """The position of the entry nearest to each value; a tie goes to the earlier."""
    after = np.searchsorted(ascending, values).clip(0, len(ascending) - 1)
    before = (after - 1).clip(0)
    return np.where(values - ascending[before] <= np.abs(ascending[after] - values), before, after)


def in_order_timeline(seconds: Seconds, duration: float) -> Timeline:
    """For a file that can be read only from its start."""
    count = len(seconds)
    return Timeline(seconds, duration, np.zeros(count, bool), np.arange(count))
