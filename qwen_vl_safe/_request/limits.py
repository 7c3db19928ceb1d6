"""The size limits, each checked before the work that it bounds."""

from __future__ import annotations

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe.errors import DecodeError, LimitError
from qwen_vl_safe.options import DEFAULT_MAX_PIXELS, Options

_MOST_BYTES_A_PIXEL = 6


def _check(amount: float, unit: str, option: str, limit: int) -> None:
    if amount > limit:
        raise LimitError(f"{amount:,.0f} {unit} is above {option} ({limit:,})")


def check_source_size(size: Size, options: Options) -> None:
    if min(size) <= 0:
        raise DecodeError(f"its header gives a size of {size.width}x{size.height}")
    unit = f"pixels ({size.width}x{size.height})"
    _check(size.height * size.width, unit, "max_source_pixels", options.max_source_pixels)


def check_image_file(byte_count: int, options: Options) -> None:
    """Most formats are read into memory whole."""
    limit = _MOST_BYTES_A_PIXEL * _most_pixels(options)
    _check(byte_count, "bytes", "what an image within max_source_pixels can need", limit)


def _most_pixels(options: Options) -> int:
    """Lowering the option refuses large sources. It does not stop a small one from growing."""
    return max(options.max_source_pixels, DEFAULT_MAX_PIXELS)


def check_output(frames: int, size: Size, value_bytes: int, options: Options) -> None:
    amount = frames * 3 * size.height * size.width * value_bytes
    unit = f"bytes ({frames} x {size.width}x{size.height})"
    _check(amount, unit, "max_output_bytes", options.max_output_bytes)
    unit = f"pixels of output ({size.width}x{size.height})"
    _check(size.height * size.width, unit, "max_source_pixels", _most_pixels(options))


def check_list_length(frames: int, options: Options) -> None:
    _check(frames, "frames", "max_list_frames", options.max_list_frames)


def check_download(byte_count: int, options: Options) -> None:
    _check(byte_count, "bytes", "max_download_bytes", options.max_download_bytes)
