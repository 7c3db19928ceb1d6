"""A variable-rate video, seen as if it were resampled to its mean rate.

really     0 1 2 3 4 . . . . . 5 . . . . . 6 . . . .      seven frames
resampled  0     1     2     3     4     5     6          as many, evenly spaced
shows      0     3     4     4     5     5     6          the frame on screen at that time
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe._video.sampling import TIME_SLACK_S, Selection
from qwen_vl_safe._video.timeline import Indices, Timeline

_TOLERATED_ERROR_S = 0.5
_logger = logging.getLogger("qwen_vl_safe")


def resampled(timeline: Timeline) -> tuple[Timeline, Indices]:
    """The even timeline, and the real frame that each of its frames shows."""
    seconds = np.arange(len(timeline)) / timeline.fps
    shown = np.searchsorted(timeline.seconds, seconds + TIME_SLACK_S, "right") - 1
    even = replace(
        timeline, seconds=seconds, lost=timeline.lost[shown], depth=timeline.depth[shown]
    )
    return even, shown


def planned_by_time(plan: Callable[[Timeline], Selection], timeline: Timeline) -> Selection:
    if not timeline.is_variable_rate:
        return plan(timeline)
    even, shown = resampled(timeline)
    selection = plan(even)
    return replace(selection, indices=shown[selection.indices].tolist(), labels=selection.indices)


def warn_of_false_labels(clip: Clip, source: str) -> None:
    """Processors take index / fps for a frame's time."""
    if clip.evenly_timed or "video_backend" not in clip.metadata:
        return
    labels = np.array(clip.metadata["frames_indices"]) / clip.metadata["fps"]
    if (error_s := np.abs(labels - clip.seconds).max()) > _TOLERATED_ERROR_S:
        _logger.warning(
            "%s: its frame rate varies, so index / fps is up to %.1f s from a frame's real time; "
            'sample_by="time" (QWEN_VL_SAFE_SAMPLE_BY=time) gives even samples and true times',
            *(source, error_s),
        )
