"""The size that each item is resized to, and the limits on sizes.

Each limit is checked before the work that it bounds.
"""

from __future__ import annotations

import logging

import numpy as np

from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.requests import Sizing
from qwen_vl_safe.errors import DecodeError, LimitError
from qwen_vl_safe.options import DEFAULT_MAX_PIXELS, Options

_MOST_BYTES_A_PIXEL = 6
_logger = logging.getLogger("qwen_vl_safe")


def _check(amount: float, unit: str, option: str, limit: int) -> None:
    if amount > limit:
        raise LimitError(f"{amount:,.0f} {unit} is above {option} ({limit:,})")


def check_source_size(size: Size, options: Options) -> None:
    if min(size) <= 0:
        raise DecodeError(f"its header gives a size of {size.width}x{size.height}")
    unit = f"pixels ({size.width}x{size.height})"
    _check(size.height * size.width, unit, "max_source_pixels", options.max_source_pixels)


def check_image_file(byte_count: int, options: Options) -> None:
    """Refuses an image file that is too large to read. Most formats are read into memory whole."""
    limit = _MOST_BYTES_A_PIXEL * _most_pixels(options)
    _check(byte_count, "bytes", "what an image within max_source_pixels can need", limit)


def _most_pixels(options: Options) -> int:
    """The most pixels in an output.

    Lowering ``max_source_pixels`` refuses large sources, but does not stop a small one from being
    enlarged.
    """
    return max(options.max_source_pixels, DEFAULT_MAX_PIXELS)


def check_output(frames: int, size: Size, value_bytes: int, options: Options) -> None:
    amount = frames * 3 * size.height * size.width * value_bytes
    unit = f"bytes ({frames} x {size.width}x{size.height})"
    _check(amount, unit, "max_output_bytes", options.max_output_bytes)
    unit = f"pixels of output ({size.width}x{size.height})"
    _check(size.height * size.width, unit, "max_source_pixels", _most_pixels(options))


def check_sound(samples: int, options: Options) -> None:
    _check(4 * samples, "bytes of sound", "max_output_bytes", options.max_output_bytes)


def check_list_length(frames: int, options: Options) -> None:
    _check(frames, "frames", "max_list_frames", options.max_list_frames)


def check_download(byte_count: int, options: Options) -> None:
    _check(byte_count, "bytes", "max_download_bytes", options.max_download_bytes)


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
            "%s: %d frames of %dx%d exceed total_pixels, because min_pixels comes first; "
            "lower min_pixels or the number of frames",
            *(source, frames, size.width, size.height),
        )
