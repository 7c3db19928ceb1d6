"""Frames that the caller names, by index or by time. Pure functions of a timeline."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qwen_vl_safe._video.damage import (
    Note,
    damage_in_range,
    nearest_trustworthy,
    replaced_slots,
    replacement_notes,
)
from qwen_vl_safe._video.sampling import Selection
from qwen_vl_safe._video.timeline import Timeline, nearest_in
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
    wanted = np.array(indices, np.int64) % count
    used = nearest_trustworthy(timeline, wanted, 0, count - 1)
    notes = replacement_notes(timeline, wanted, used, 0, count - 1)
    if notes:
        known_damage(timeline, options)  # refuses too much; a cut was reported on opening
    return Selection(used.tolist(), count, timeline.fps, tuple(notes), replaced_slots(wanted, used))


def by_time(
    timeline: Timeline, times: Sequence[float], tolerance_s: float | None, options: Options
) -> Selection:
    asked, count = np.asarray(times, np.float64), len(timeline)
    wanted = nearest_in(timeline.seconds, asked)
    used = nearest_trustworthy(timeline, wanted, 0, count - 1)
    past_the_cut = timeline.truncated and asked.max() >= timeline.duration
    notes = replacement_notes(timeline, wanted, used, 0, count - 1)
    if past_the_cut or notes:
        notes += known_damage(timeline, options)
    distance = np.abs(timeline.seconds[used] - asked)
    if tolerance_s is not None and distance.max() > tolerance_s + _ROUNDING_S:
        worst = int(distance.argmax())
        problem = (
            f"the nearest usable frame to {asked[worst]:.6g} s is at "
            f"{timeline.seconds[used[worst]]:.6g} s, beyond tolerance_s ({tolerance_s:g})"
        )
        damaged = past_the_cut or used[worst] != wanted[worst]
        raise InvalidElementError(f"{problem}; the video is damaged there" if damaged else problem)
    return Selection(used.tolist(), count, timeline.fps, tuple(notes), replaced_slots(wanted, used))
