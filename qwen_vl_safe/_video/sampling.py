"""Which frames to take: evenly spaced ones, or those that the caller names by index or time.

These are pure functions of a timeline and a request.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.geometry import Rules, Size
from qwen_vl_safe._request.limits import check_output
from qwen_vl_safe._request.requests import Sampling, VideoFileRequest
from qwen_vl_safe._runtime.threads import serial_torch
from qwen_vl_safe._video.timeline import (
    TOLERATED_ERROR_S,
    Indices,
    Note,
    Timeline,
    damage_in_range,
    loss_notes,
    nearest_trustworthy,
    replaced_slots,
    replacement_notes,
)
from qwen_vl_safe.errors import DecodeError, EmptyVideoError, InvalidElementError
from qwen_vl_safe.options import Options

TIME_SLACK_S = 1e-6  # float error in a timestamp must not move a frame out of a range
_SMALLEST_FRAME = Size(28, 28)
_ROUNDING_S = 1e-9
_USUAL_DELAY_S = 0.1  # encoders start the sound of most files a little before the picture


@dataclass(frozen=True)
class Selection:
    """The frames to read, and what the caller is to be told about them."""

    indices: list[int]
    total: int  # frames in the range
    sample_fps: float
    notes: tuple[Note, ...]
    replaced_slots: frozenset[int]
    labels: list[int] | None = None  # the indices to tell, if the video is seen at its mean rate


Planner = Callable[[Timeline], Selection]


def sample_file(
    timeline: Timeline, request: VideoFileRequest, rules: Rules, options: Options
) -> Selection:
    """``sample_evenly``, on the clock that ``sample_by`` asks for."""
    sampling = counted_from_first_frame(request.sampling, timeline, options)
    moved = replace(request, sampling=sampling)
    plan = partial(sample_evenly, request=moved, rules=rules, options=options)
    if sampling != request.sampling:
        selection = planned_by_time(plan, timeline)
    else:
        selection = with_true_times(plan, options, timeline)
    if selection.labels is None or selection.total > 1 or rules.calculate_video_frame_range:
        return selection
    # A range shorter than the mean step can lie between two even times, and show other frames.
    first, last, _ = _frame_range(timeline, moved, rules)
    if first <= selection.indices[0] <= last:
        return selection
    own = plan(timeline)
    return replace(own, labels=selection.labels[:1] * len(own.indices))


def sample_evenly(
    timeline: Timeline, request: VideoFileRequest, rules: Rules, options: Options
) -> Selection:
    sampling = request.sampling
    first, last, beyond_the_cut = _frame_range(timeline, request, rules)
    total, fps = last - first + 1, _rate_in_range(timeline, sampling, first, last)
    notes = damage_in_range(timeline, first, last, beyond_the_cut, options)
    with serial_torch():
        wanted = _spread(request, first, last, fps, rules, options).clip(first, last)
    count = len(wanted)
    if count > total:
        detail = f"{count} frames are needed and there are {total}, so frames repeat"
        notes.append(Note("frames_repeated", detail))
    elif options.frame_tolerance_s > 0:
        wanted = move_to_cheaper(timeline, wanted, first, last, options.frame_tolerance_s)
    used = nearest_trustworthy(timeline, wanted, first, last)
    replacements = replacement_notes(timeline, wanted, used, first, last)
    notes += replacements or loss_notes(timeline, first, last)
    replaced = replaced_slots(wanted, used)
    return Selection(used.tolist(), total, count / total * fps, tuple(notes), replaced)


def _is_range(sampling: Sampling) -> bool:
    return bool(sampling.video_start) or sampling.video_end is not None


def counted_from_first_frame(sampling: Sampling, timeline: Timeline, options: Options) -> Sampling:
    """Moves a range from a player's clock to ours, which starts at the first frame."""
    tolerated_s = TOLERATED_ERROR_S
    if options.sample_by == "time" or timeline.drift_s > tolerated_s:
        tolerated_s = _USUAL_DELAY_S
    if options.sample_by == "index" or timeline.delay_s <= tolerated_s or not _is_range(sampling):
        return sampling
    start, end, delay = sampling.video_start or 0.0, _end_of(sampling), timeline.delay_s
    picture_end = delay + timeline.duration + timeline.missing_tail / timeline.fps
    if end < max(start, delay - TIME_SLACK_S) or start >= picture_end:
        raise EmptyVideoError(
            f"the time range {start:g} to {end:g} s holds no frame; "
            f"the picture lasts from {delay:.2f} to {picture_end:.2f} s"
        )
    # Float error in the subtraction must not move a frame out of the range.
    start, end = start - delay - _ROUNDING_S, end - delay + _ROUNDING_S
    video_end = None if sampling.video_end is None else max(0.0, end)
    return replace(sampling, video_start=max(0.0, start), video_end=video_end)


def _spread(
    request: VideoFileRequest, first: int, last: int, fps: float, rules: Rules, options: Options
) -> Indices:
    """Indices spread over the range, as the processor or upstream would pick them."""
    import torch

    sampling, total = request.sampling, last - first + 1
    if processor := rules.deciding_processor:
        check_output(int(sampling.nframes or 0), _SMALLEST_FRAME, 1, options)
        return first + np.array(processor.frame_indices(sampling, total, fps), np.int64)
    if rules.smart_nframes is None:
        count = geometry.frame_count(rules, sampling, total, fps)
    else:
        count = int(rules.smart_nframes(request.element, total_frames=total, video_fps=fps))
    check_output(count, _SMALLEST_FRAME, 1, options)  # before a list of that length is made
    spaced = torch.linspace(first, last, count, dtype=torch.float32, device="cpu")
    return spaced.round().long().numpy()


def _frame_range(
    timeline: Timeline, request: VideoFileRequest, rules: Rules
) -> tuple[int, int, int]:
    """First and last frame that exist in the range, and how many more were declared in it."""
    count, declared = len(timeline), len(timeline) + timeline.missing_tail
    sampling = request.sampling
    if (replaced := rules.calculate_video_frame_range) is not None:
        first, last = map(int, replaced(request.element, declared, timeline.fps)[:2])
        if not 0 <= first <= last:
            raise geometry.empty_range(sampling, timeline.duration)
    elif timeline.is_variable_rate:
        start, end = sampling.video_start or 0.0, _end_of(sampling)

        def frames_before(time: float) -> int:
            in_tail = min(max(0.0, time - timeline.duration) * timeline.fps, timeline.missing_tail)
            return int(np.searchsorted(timeline.seconds, time)) + math.ceil(in_tail)

        first, last = frames_before(start - TIME_SLACK_S), frames_before(end + TIME_SLACK_S) - 1
        if 0 <= start <= end and start < timeline.duration:  # the frame on screen at the start
            first = min(first, frames_before(start + TIME_SLACK_S) - 1)
        if first > last:
            raise geometry.empty_range(sampling, timeline.duration)
    else:
        first, last = geometry.frame_range(sampling, declared, timeline.fps)
    if first >= count:
        raise DecodeError(
            f"the file is cut off at {timeline.duration:.2f} s, before the time range"
        )
    return first, min(last, count - 1), max(0, last - count + 1)


def _end_of(sampling: Sampling) -> float:
    return math.inf if sampling.video_end is None else sampling.video_end


def _rate_in_range(timeline: Timeline, sampling: Sampling, first: int, last: int) -> float:
    if not timeline.is_variable_rate or (first, last) == (0, len(timeline) - 1):
        return timeline.fps
    seconds = timeline.seconds
    end = float(seconds[last + 1]) if last + 1 < len(timeline) else timeline.duration
    step = (
        float(np.median(np.diff(seconds[first : last + 1]))) if last > first else 1 / timeline.fps
    )
    # A frame that is on screen long before or after the range does not lengthen the range.
    duration = min(end, _end_of(sampling) + step) - max(
        float(seconds[first]), sampling.video_start or 0
    )
    return (last - first + 1) / round(duration, 9) if duration > 1e-6 else timeline.fps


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


def known_damage(timeline: Timeline, options: Options) -> list[Note]:
    """Refuses or notes damage by its share of the whole video, for frames asked for one by one."""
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
    """Selects these frames, with the nearest intact one in the place of each that is lost."""
    count = len(timeline)
    if not any(map(timeline.lost.item, indices)):
        return Selection(indices, count, timeline.fps, (), frozenset())
    wanted = np.array(indices, np.int64)
    used = nearest_trustworthy(timeline, wanted, 0, count - 1)
    notes = replacement_notes(timeline, wanted, used, 0, count - 1)
    return Selection(used.tolist(), count, timeline.fps, tuple(notes), replaced_slots(wanted, used))


# A variable-rate video, seen as if it were resampled to its mean rate.
#
# really     0 1 2 3 4 . . . . . 5 . . . . . 6 . . . .      seven frames
# resampled  0     1     2     3     4     5     6          as many, evenly spaced
# shows      0     3     4     4     5     5     6          the frame on screen at that time


def resampled(timeline: Timeline) -> tuple[Timeline, Indices]:
    """The even timeline, and the real frame that each of its frames shows."""
    seconds = np.arange(len(timeline)) / timeline.fps
    shown = np.searchsorted(timeline.seconds, seconds + TIME_SLACK_S, "right") - 1
    even = replace(
        timeline, seconds=seconds, lost=timeline.lost[shown], depth=timeline.depth[shown]
    )
    return even, shown


def planned_by_time(plan: Planner, timeline: Timeline) -> Selection:
    if not timeline.is_variable_rate:
        return plan(timeline)
    even, shown = resampled(timeline)
    selection = plan(even)
    return replace(selection, indices=shown[selection.indices].tolist(), labels=selection.indices)


def with_true_times(plan: Planner, options: Options, timeline: Timeline) -> Selection:
    """Plans for a caller that takes index / fps for a frame's time, as processors do.

    Unless ``sample_by`` is set, the plan by index is kept wherever that is about true.
    """
    if options.sample_by == "time":
        return planned_by_time(plan, timeline)
    selection = plan(timeline)
    if options.sample_by == "index" or not timeline.is_variable_rate:
        return selection
    indices = np.array(selection.indices)
    error_s = np.abs(indices / timeline.fps - timeline.seconds[indices]).max()
    return selection if error_s <= TOLERATED_ERROR_S else planned_by_time(plan, timeline)
