"""Frames that the caller names, by index or by time. Pure functions of a timeline."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qwen_vl_safe._video.damage import (
    Note,
    damage_in_range,
    nearest_trustworthy,
    replaced_slots,
    replacement_notes,
)
from qwen_vl_safe._video.sampling import Selection
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.errors import InvalidElementError
from qwen_vl_safe.options import Options

_ROUNDING_S = 1e-9


def known_damage(timeline: Timeline, options: Options) -> list[Note]:
    """Frames are asked for one by one, so the share that counts is the whole video's."""
    return damage_in_range(timeline, 0, len(timeline) - 1, timeline.missing_tail, options)


def by_index(timeline: Timeline, indices: Sequence[int], options: Options) -> Selection:
    count = len(timeline)
    for index in indices:
        if not -count <= index < count:
            raise InvalidElementError(f"there is no frame {index}; the video has {count} frames")
    wanted = [index % count for index in indices]
    selection = _intact(timeline, wanted)
    if selection.notes:
        known_damage(timeline, options)  # refuses too much; a cut was reported on opening
    return selection


def by_time(
    timeline: Timeline, times: Sequence[float], tolerance_s: float | None, options: Options
) -> Selection:
    selection = _intact(timeline, [_nearest(timeline, time) for time in times])
    past_the_cut = timeline.truncated and max(times) >= timeline.duration
    if past_the_cut or selection.notes or timeline.repeated_bytes:
        selection = replace(selection, notes=(*selection.notes, *known_damage(timeline, options)))
    found = [timeline.seconds.item(index) for index in selection.indices]
    worst = max(range(len(times)), key=lambda slot: abs(found[slot] - times[slot]))
    if tolerance_s is not None and abs(found[worst] - times[worst]) > tolerance_s + _ROUNDING_S:
        problem = (
            f"the nearest usable frame to {times[worst]:.6g} s is at {found[worst]:.6g} s, "
            f"beyond tolerance_s ({tolerance_s:g})"
        )
        damaged = past_the_cut or worst in selection.replaced_slots
        raise InvalidElementError(f"{problem}; the video is damaged there" if damaged else problem)
    return selection


def _nearest(timeline: Timeline, time: float) -> int:
    """A tie goes to the earlier frame."""
    seconds = timeline.seconds.data
    after = min(bisect_left(seconds, time), len(timeline) - 1)
    before = max(after - 1, 0)
    return before if time - seconds[before] <= abs(seconds[after] - time) else after


def _intact(timeline: Timeline, indices: list[int]) -> Selection:
    """These frames or their stand-ins. For a few intact ones, plain Python is the faster."""
    count = len(timeline)
    if not any(map(timeline.lost.item, indices)):
        return Selection(indices, count, timeline.fps, (), frozenset())
    wanted = np.array(indices, np.int64)
    used = nearest_trustworthy(timeline, wanted, 0, count - 1)
    notes = replacement_notes(timeline, wanted, used, 0, count - 1)
    return Selection(used.tolist(), count, timeline.fps, tuple(notes), replaced_slots(wanted, used))
