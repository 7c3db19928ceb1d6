"""The size limits, each checked before the work that it bounds."""

from __future__ import annotations

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe.errors import DecodeError, LimitError
from qwen_vl_safe.options import Options


def _check(amount: float, unit: str, option: str, limit: int) -> None:
    if amount > limit:
        raise LimitError(f"{amount:,.0f} {unit} is above {option} ({limit:,})")


def check_source_size(size: Size, options: Options) -> None:
    if min(size) <= 0:
        raise DecodeError(f"its header gives a size of {size.width}x{size.height}")
    unit = f"pixels ({size.width}x{size.height})"
    _check(size.height * size.width, unit, "max_source_pixels", options.max_source_pixels)


def check_output(frames: int, size: Size, value_bytes: int, options: Options) -> None:
    amount = frames * 3 * size.height * size.width * value_bytes
    unit = f"bytes ({frames} x {size.width}x{size.height})"
    _check(amount, unit, "max_output_bytes", options.max_output_bytes)


def check_list_length(frames: int, options: Options) -> None:
    _check(frames, "frames", "max_list_frames", options.max_list_frames)


def check_download(byte_count: int, options: Options) -> None:
    _check(byte_count, "bytes", "max_download_bytes", options.max_download_bytes)
