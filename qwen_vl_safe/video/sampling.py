"""Which frames to take. Pure functions of a timeline and a request."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from qwen_vl_safe import geometry
from qwen_vl_safe.errors import DecodeError, InvalidElementError
from qwen_vl_safe.geometry import Element, Rules, Size
from qwen_vl_safe.limits import check_output
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import RepairKind, refuse_past
from qwen_vl_safe.threads import serial_torch
from qwen_vl_safe.video.timeline import Indices, Timeline, nearest_in

_TIME_SLACK_S = 1e-6  # float error in a timestamp must not move a frame out of a range
_ROUNDING_S = 1e-9
_SMALLEST_FRAME = Size(28, 28)

Note = tuple[RepairKind, str, float]  # a repair that does not know its source


@dataclass(frozen=True)
class Selection:
    indices: list[int]
    total: int  # frames in the range
    sample_fps: float
    notes: tuple[Note, ...]
    replaced_slots: frozenset[int]


def sample_evenly(
    timeline: Timeline, element: Element, rules: Rules, options: Options
) -> Selection:
    first, last, promised_beyond = _frame_range(timeline, element)
    total, fps = last - first + 1, _rate_in_range(timeline, element, first, last)
    notes = _damage_in_range(timeline, first, last, promised_beyond, options)
    if rules.smart_nframes is None:
        count = geometry.frame_count(rules, element, total, fps)
    else:
        count = int(rules.smart_nframes(element, total_frames=total, video_fps=fps))
    check_output(count, _SMALLEST_FRAME, 1, options)  # before a list of that length is made
    with serial_torch():
        spaced = torch.linspace(first, last, count, dtype=torch.float32, device="cpu")
        wanted = spaced.round().long().numpy().clip(first, last)
    if count > total:
        detail = f"{count} frames are needed and there are {total}, so frames repeat"
        notes.append(("frames_repeated", detail, 0.0))
    elif options.frame_tolerance_s > 0:
        wanted = move_to_cheaper(timeline, wanted, first, last, options.frame_tolerance_s)
    used = nearest_trustworthy(timeline, wanted, first, last)
    notes += _replacements(timeline, wanted, used, first, last)
    return Selection(
        used.tolist(), total, count / total * fps, tuple(notes), _differing(wanted, used)
    )


def sample_at(
    timeline: Timeline, times: Sequence[float], tolerance_s: float | None, options: Options
) -> Selection:
    asked, last = np.asarray(times, np.float64), len(timeline) - 1
    wanted = nearest_in(timeline.seconds, asked)
    used = nearest_trustworthy(timeline, wanted, 0, last)
    beyond = asked.max() >= timeline.duration and timeline.truncated
    notes = _replacements(timeline, wanted, used, 0, last)
    if beyond or notes:
        # Times are asked for one by one, so the share that counts is the whole video's.
        notes += _damage_in_range(timeline, 0, last, timeline.missing_tail, options)
    distance = np.abs(timeline.seconds[used] - asked)
    if tolerance_s is not None and distance.max() > tolerance_s + _ROUNDING_S:
        worst = int(distance.argmax())
        problem = (
            f"the nearest usable frame to {asked[worst]:.6g} s is at "
            f"{timeline.seconds[used[worst]]:.6g} s, beyond tolerance_s ({tolerance_s:g})"
        )
        damaged = beyond or used[worst] != wanted[worst]
        raise InvalidElementError(f"{problem}; the video is damaged there" if damaged else problem)
    return Selection(
        used.tolist(), len(timeline), timeline.fps, tuple(notes), _differing(wanted, used)
    )


def _differing(wanted: Indices, used: Indices) -> frozenset[int]:
    return frozenset(np.flatnonzero(wanted != used).tolist())


def _frame_range(timeline: Timeline, element: Element) -> tuple[int, int, int]:
    """First and last frame that exist in the range, and how many more were promised in it."""
    count, promised = len(timeline), len(timeline) + timeline.missing_tail
    if timeline.is_variable_rate:
        start, end = element.get("video_start", 0.0), element.get("video_end", math.inf)

        def frames_before(time: float) -> int:
            in_tail = min(max(0.0, time - timeline.duration) * timeline.fps, timeline.missing_tail)
            return int(np.searchsorted(timeline.seconds, time)) + math.ceil(in_tail)

        first, last = frames_before(start - _TIME_SLACK_S), frames_before(end + _TIME_SLACK_S) - 1
        if first > last:
            raise geometry.empty_range(element, timeline.duration)
    else:
        first, last = geometry.frame_range(element, promised, timeline.fps)
    if first >= count:
        raise DecodeError(
            f"the file is cut off at {timeline.duration:.2f} s, before the time range"
        )
    return first, min(last, count - 1), max(0, last - count + 1)


def _rate_in_range(timeline: Timeline, element: Element, first: int, last: int) -> float:
    if not timeline.is_variable_rate or (first, last) == (0, len(timeline) - 1):
        return timeline.fps
    seconds = timeline.seconds
    end = float(seconds[last + 1]) if last + 1 < len(timeline) else timeline.duration
    step = (
        float(np.median(np.diff(seconds[first : last + 1]))) if last > first else 1 / timeline.fps
    )
    # A frame that stays on screen long after the range ends does not lengthen the range.
    duration = min(end, element.get("video_end", math.inf) + step) - float(seconds[first])
    return (last - first + 1) / round(duration, 9) if duration > 1e-6 else timeline.fps


def _damage_in_range(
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
    return [("truncated", detail, beyond / promised)]


def _replacements(
    timeline: Timeline, wanted: Indices, used: Indices, first: int, last: int
) -> list[Note]:
    replaced = int((wanted != used).sum())
    if not replaced:
        return []
    detail = (
        f"{replaced} of {len(used)} sampled frames were damaged; the nearest good ones stand in"
    )
    return [("frames_replaced", detail, float(timeline.lost[first : last + 1].mean()))]


def nearest_trustworthy(timeline: Timeline, wanted: Indices, first: int, last: int) -> Indices:
    if not timeline.lost[wanted].any():
        return wanted
    good = first + np.flatnonzero(~timeline.lost[first : last + 1])
    if not len(good):
        raise DecodeError("every frame is damaged")
    return good[nearest_in(good, wanted)]


def move_to_cheaper(
    timeline: Timeline, wanted: Indices, first: int, last: int, tolerance_s: float
) -> Indices:
    """Move frames onto keyframes, then end each decode as early as the tolerance allows.

    A frame stays between its neighbours, so the result is distinct and in order.
    """
    seconds, depth, moved = timeline.seconds, timeline.depth, wanted.copy()
    earliest = np.searchsorted(seconds, seconds[wanted] - tolerance_s, "left")
    latest = np.searchsorted(seconds, seconds[wanted] + tolerance_s, "right") - 1

    def choices(slot: int) -> Indices:
        low = max(earliest[slot], moved[slot - 1] + 1 if slot else first)
        high = min(latest[slot], moved[slot + 1] - 1 if slot + 1 < len(moved) else last)
        window = np.arange(low, high + 1)
        return window[~timeline.lost[window]]

    for slot in range(len(moved)):
        window = choices(slot)
        if len(keyframes := window[depth[window] == 0]):
            moved[slot] = keyframes[np.abs(keyframes - wanted[slot]).argmin()]
    interval = np.cumsum(depth == 0)
    for slot in range(len(moved)):
        ends_a_decode = slot + 1 == len(moved) or interval[moved[slot + 1]] != interval[moved[slot]]
        if ends_a_decode and depth[moved[slot]] > 0 and len(window := choices(slot)):
            moved[slot] = window[depth[window].argmin()]
    return moved
