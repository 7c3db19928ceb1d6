"""A video that is decoded already: the ``(video, metadata)`` pair that ``fetch_video`` gives.

It keeps its frames and their times. It keeps its size too, unless that does not suit the model or
the part asks for another. ``Frames`` are at source size, so they are sized as a file's would be.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import check_source_size, video_target
from qwen_vl_safe._request.requests import DecodedVideoRequest
from qwen_vl_safe._runtime.tensors import is_tensor
from qwen_vl_safe._runtime.threads import map_in_threads, serial_torch
from qwen_vl_safe._video.clip import Canvas, Clip, Timing
from qwen_vl_safe._video.metadata import VideoMetadata
from qwen_vl_safe.errors import EmptyVideoError, InvalidElementError


def measure_decoded(request: DecodedVideoRequest, job: Job) -> Shape:
    frames, sizing = request.frames, request.sizing
    shape = tuple(np.shape(frames))
    if shape[0] == 0:
        raise EmptyVideoError("the video has no frames")
    if shape[1] != 3:
        raise InvalidElementError(f"the video of a pair must be T x 3 x H x W, not {shape}")
    size, count = Size(*shape[2:]), geometry.ceil_by_factor(shape[0], job.rules.frame_factor)
    check_source_size(size, job.options)
    most = min(
        sizing.max_pixels or math.inf,
        (sizing.total_pixels or math.inf) / count * job.rules.frame_factor,
    )
    suits = size.height % job.factor == size.width % job.factor == 0
    is_allowed = (sizing.min_pixels or 0) <= math.prod(size) <= most and not sizing.named_size
    if not (suits and is_allowed and request.is_sized) or job.rules.deciding_processor:
        size = video_target(sizing, size, count, job, unpadded=shape[0])
    return _padded_timing(request, count).shape(size, Size(*shape[2:]))


def load_decoded(request: DecodedVideoRequest, job: Job) -> Clip:
    shape, frames = measure_decoded(request, job), _in_8_bits(request.frames)
    canvas = Canvas(shape.frames or 0, shape.size, job.options.dtype, job)

    def paint(slot: int) -> None:
        canvas.paint([slot], np.ascontiguousarray(frames[slot].transpose(1, 2, 0)))

    if frames.shape[2:] == shape.size:
        canvas.array[: len(frames)] = frames
    else:
        map_in_threads(paint, range(len(frames)), job.threads)
    canvas.array[len(frames) :] = canvas.array[len(frames) - 1]
    return _padded_timing(request, len(canvas.array)).clip(canvas.tensor(), shape.source_size)


def _padded_timing(request: DecodedVideoRequest, count: int) -> Timing:
    """The pair's own times, with the last repeated up to ``count``."""
    given = request.metadata
    indices = [*given["frames_indices"]]
    indices += indices[-1:] * (count - len(indices))
    metadata = VideoMetadata(
        fps=given["fps"], frames_indices=indices, total_num_frames=given["total_num_frames"]
    )
    if "video_backend" in given:
        metadata["video_backend"] = given["video_backend"]
    return Timing.from_metadata(metadata, request.sample_fps)


def _in_8_bits(frames: Any) -> NDArray[np.uint8]:
    with serial_torch():
        if is_tensor(frames):
            frames = frames.detach().cpu()
            frames = frames.float() if frames.is_floating_point() else frames
        values = np.asarray(frames)
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "uif" or not 0 <= values.min() <= values.max() <= 255:
        raise InvalidElementError("a video's values must lie in 0 to 255, or in 0.0 to 1.0")
    # A video that is all but black also stays below 1, in whole numbers.
    if values.max() <= 1 and (values % 1).any():
        values = values * 255.0
    rounded: NDArray[np.uint8] = np.rint(values).astype(np.uint8)
    return rounded
