"""The size that each kind of item is resized to, held to the limit on output."""

from __future__ import annotations

import logging

import numpy as np

from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import check_output
from qwen_vl_safe._request.requests import Sizing

_logger = logging.getLogger("qwen_vl_safe")


def image_target(sizing: Sizing, source: Size, job: Job) -> Size:
    processor = job.rules.processor
    if processor is None or sizing.named_size:
        size = geometry.image_size(job.rules, sizing, source, job.factor)
    elif processor.decides:
        size = Size(*processor.image_size(sizing, source, job.factor))
    else:
        cap = processor.image_pixels.most
        size = geometry.capped_image_size(job.rules, sizing, source, job.factor, cap)
    check_output(1, size, 1, job.options)
    return size


def video_target(
    sizing: Sizing, source: Size, frames: int, job: Job, unpadded: int | None = None
) -> Size:
    """``unpadded`` is a list's length before its last frame was repeated to make ``frames``."""
    if (processor := job.rules.deciding_processor) and not sizing.named_size:
        counted = max(unpadded or frames, processor.temporal_patch_size)
        size = Size(*processor.video_size(sizing, source, job.factor, counted))
    else:
        size = geometry.video_size(job.rules, sizing, source, job.factor, frames)
    check_output(frames, size, np.dtype(job.options.dtype).itemsize, job.options)
    return size


def list_frame_target(sizing: Sizing, source: Size, job: Job) -> Size:
    """Upstream sizes a list's frames as images first, and then again as a video."""
    size = source
    if not job.rules.deciding_processor:
        size = geometry.image_size(job.rules, sizing, source, list_frame_factor(job))
    check_output(1, size, 1, job.options)
    return size


def list_frame_factor(job: Job) -> int:
    """The release on PyPI doubles the factor for that first pass."""
    if job.options.frame_list_sizes == "github":
        return job.factor
    return job.factor * job.rules.spatial_merge_size


def warn_of_overrun(sizing: Sizing, size: Size, frames: int, source: str, job: Job) -> None:
    if geometry.overruns_total(job.rules, sizing, size, job.factor, frames):
        _logger.warning(
            "%s: %d frames of %dx%d pass total_pixels, because min_pixels outranks it; "
            "lower min_pixels or the number of frames",
            *(source, frames, size.width, size.height),
        )
