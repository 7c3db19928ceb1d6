"""The frames that a video shows, in the order shown, and what it means when some are lost.

A video file stores packets, not frames. They lie in the order in which they must be decoded, which
is often not the order in which they are shown; some are never shown; and the header's count and
rate may be wrong. So every backend first describes the file as a ``Timeline``: one entry for each
frame that a player would show, with its time. A frame's index is its place in that list. Sampling
works on the timeline alone, and knows nothing of files.

Damage never shifts an index. A frame that is missing or spoiled keeps its place and is marked as
lost, so frame 100 is the same picture whether or not frame 50 survives. Frames that a cut has taken
from the end are only counted, in ``missing_tail``. If a sampled frame is lost, the nearest good one
replaces it and a note says so; if too many are lost, the video is refused.

A timeline is the best knowledge so far. Decoding may show more frames to be lost, or show that the
count was wrong. The reader then replaces its timeline, and the caller plans again.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe.errors import DecodeError
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import RepairKind, refuse_past

Indices = NDArray[np.int64]
Seconds = NDArray[np.float64]
Mask = NDArray[np.bool_]

TOLERATED_ERROR_S = 0.5  # in a frame's time, up to which upstream's choice of frames is kept
_VARIABLE_RATE_DRIFT_S = 0.1
_LOST_WITH_A_CUT = 8  # B-frames, which are stored after the frame that they are shown before


@dataclass(frozen=True, eq=False)
class Timeline:
    """The frames of a video. Each array has one entry for each frame, in display order."""

    seconds: Seconds  # when each frame starts, counted from the first
    duration: float  # from the first frame's start to the last frame's end
    lost: Mask  # frames known to be missing or wrong; they keep their index
    depth: Indices  # packets to decode before each frame's own: 0 for a keyframe
    missing_tail: int = 0  # frames that a cut file declares beyond the last one here
    truncated: bool = False
    numbering: int = 0  # changes when a backend finds that it had counted wrongly
    repeated_bytes: int = 0  # of the file, left out because it holds them twice
    delay_s: float = 0.0  # for how long a player plays sound before it shows the first frame
    start_s: float | None = None  # the first frame's time on the container's clock, if known
    clock_shifts_s: tuple[float, ...] = ()  # what was added to each joined recording's timestamps
    # Not a cached_property, whose one lock for all instances can be held across a fork.
    drift_s: float = field(init=False)  # the most that index / fps is from a frame's time

    def __post_init__(self) -> None:
        drift = np.abs(self.seconds - np.arange(len(self)) / self.fps).max()
        object.__setattr__(self, "drift_s", float(drift))

    @property
    def is_variable_rate(self) -> bool:
        one_frame_s = min(1 / self.fps, TOLERATED_ERROR_S)  # a slide may last for many seconds
        return self.drift_s > max(_VARIABLE_RATE_DRIFT_S, one_frame_s)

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
    """The timeline of a file that can be read only from its start."""
    count = len(seconds)
    return Timeline(seconds, duration, np.zeros(count, bool), np.arange(count))


class Note(NamedTuple):
    """A repair that does not know its source yet."""

    kind: RepairKind
    detail: str
    lost: float = 0.0


def damage_in_range(
    timeline: Timeline, first: int, last: int, beyond: int, options: Options
) -> list[Note]:
    """Refuses too much damage, and notes a cut. ``beyond`` frames were declared past the end."""
    return _repeat_notes(timeline, options) + _cut_notes(timeline, first, last, beyond, options)


def _repeat_notes(timeline: Timeline, options: Options) -> list[Note]:
    if not timeline.repeated_bytes:
        return []
    what = f"the file breaks off and repeats {timeline.repeated_bytes:,} of its bytes"
    refuse_past(options.max_damage, 0.0, what)
    return [Note("truncated", f"{what}, as a restarted download does; they are read once")]


def _cut_notes(
    timeline: Timeline, first: int, last: int, beyond: int, options: Options
) -> list[Note]:
    damaged = int(timeline.lost[first : last + 1].sum())
    cut = timeline.truncated and last == len(timeline) - 1
    if not (damaged or cut):
        return []
    declared = last - first + 1 + beyond
    what = f"{damaged + beyond} of {declared} frames are missing or damaged"
    refuse_past(options.max_damage, (damaged + beyond) / declared, what)
    if not cut:
        return []
    detail = f"the file is cut off after {len(timeline)} frames ({timeline.duration:.2f} s)"
    return [Note("truncated", detail, beyond / declared)]


def replacement_notes(
    timeline: Timeline, wanted: Indices, used: Indices, first: int, last: int
) -> list[Note]:
    replaced = int((wanted != used).sum())
    if not replaced:
        return []
    detail = (
        f"{replaced} of {len(used)} sampled frames were damaged; the nearest good ones are used"
    )
    return [Note("frames_replaced", detail, float(timeline.lost[first : last + 1].mean()))]


def loss_notes(timeline: Timeline, first: int, last: int) -> list[Note]:
    """The notes on known damage in a range, where no sampled frame was damaged."""
    lost = timeline.lost[first : last + 1]
    # The last few frames before a cut are often lost with it, and the cut has a note of its own.
    at_the_cut = max(0, last + 1 - len(timeline) + _LOST_WITH_A_CUT) if timeline.truncated else 0
    if not lost[: max(0, len(lost) - at_the_cut)].any():
        return []
    detail = f"{lost.sum()} of {len(lost)} frames are missing or damaged; none of them was sampled"
    return [Note("frames_replaced", detail, float(lost.mean()))]


def nearest_trustworthy(timeline: Timeline, wanted: Indices, first: int, last: int) -> Indices:
    if not timeline.lost[wanted].any():
        return wanted
    good = first + np.flatnonzero(~timeline.lost[first : last + 1])
    if not len(good):
        raise DecodeError("every frame is damaged")
    return good[nearest_in(good, wanted)]


def replaced_slots(wanted: Indices, used: Indices) -> frozenset[int]:
    return frozenset(np.flatnonzero(wanted != used).tolist())
