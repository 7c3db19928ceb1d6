"""A folder of frames as a frame list: all of them, or those that the part's keys sample."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qwen_vl_safe._request.geometry import Rules
from qwen_vl_safe._request.requests import (
    FolderSample,
    FrameListRequest,
    Sampling,
    VideoFileRequest,
    frame_list_request,
)
from qwen_vl_safe._sources.frame_folders import frames_in_folder
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe._video.sampling import sample_evenly
from qwen_vl_safe._video.timeline import in_order_timeline
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import Repair


def folder_request(
    request: VideoFileRequest, rules: Rules, options: Options
) -> FrameListRequest | None:
    """None if the source is no folder. It is sampled as a file of its ``sample_fps`` would be."""
    frames = frames_in_folder(request.source, options)
    if frames is None:
        return None
    whole = frame_list_request(frames, request.sizing, request.element)
    if request.sampling == Sampling():
        return whole
    count, fps = len(frames), whole.sample_fps
    timeline = in_order_timeline(np.arange(count) / fps, count / fps)
    no_frame_is_cheaper = replace(options, frame_tolerance_s=0.0)
    chosen = sample_evenly(timeline, request, rules, no_frame_is_cheaper)
    name = describe(request.source)
    repairs = tuple(Repair(note.kind, name, note.detail, note.lost) for note in chosen.notes)
    sample = FolderSample(tuple(chosen.indices), chosen.total, chosen.sample_fps, repairs)
    return replace(whole, frames=[frames[index] for index in chosen.indices], sample=sample)
