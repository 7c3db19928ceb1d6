"""What a timeline's lost frames mean for a selection: stand-ins, notes, or a refusal."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qwen_vl_safe._video.timeline import Indices, Timeline, nearest_in
from qwen_vl_safe.errors import DecodeError
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import RepairKind, refuse_past

_LOST_WITH_A_CUT = 8  # B-frames, which are stored after the frame that they are shown before


class Note(NamedTuple):
    """A repair that does not know its source yet."""

    kind: RepairKind
    detail: str
    lost: float = 0.0


def damage_in_range(
    timeline: Timeline, first: int, last: int, beyond: int, options: Options
) -> list[Note]:
    """Refuses too much damage, and notes a cut. ``beyond`` frames were promised past the end."""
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
    promised = last - first + 1 + beyond
    what = f"{damaged + beyond} of {promised} frames are missing or damaged"
    refuse_past(options.max_damage, (damaged + beyond) / promised, what)
    if not cut:
        return []
    detail = f"the file is cut off after {len(timeline)} frames ({timeline.duration:.2f} s)"
    return [Note("truncated", detail, beyond / promised)]


def replacement_notes(
    timeline: Timeline, wanted: Indices, used: Indices, first: int, last: int
) -> list[Note]:
    replaced = int((wanted != used).sum())
    if not replaced:
        return []
    detail = (
        f"{replaced} of {len(used)} sampled frames were damaged; the nearest good ones stand in"
    )
    return [Note("frames_replaced", detail, float(timeline.lost[first : last + 1].mean()))]


def loss_notes(timeline: Timeline, first: int, last: int) -> list[Note]:
    """For known damage in a range that no sample fell into."""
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
