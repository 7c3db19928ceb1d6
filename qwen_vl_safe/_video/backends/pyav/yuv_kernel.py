"""8-bit 4:2:0 to RGB by the compiled kernel, and the self-test that it gives swscale's pixels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import av
import numpy as np

from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._resize.extension import why_unavailable

_FORMATS = ("yuv420p", "yuvj420p")
_WIDTHS = range(16, 1 << 16, 2)
_TRIAL_ROWS = 16
_ONE = 1 << 13
_RED_AND_BLUE_IN_LUMA = ((0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593))  # BT.601, 709, 2020


class Kind(NamedTuple):
    """All that decides how swscale converts a frame."""

    format: str
    width: int
    has_even_height: bool
    is_interlaced: bool
    colorspace: int
    color_range: int


class YuvKernel(NamedTuple):
    factors: tuple[int, ...]

    def pixels(self, frame: av.VideoFrame) -> Pixels | None:
        """Planar in memory, as the output is. None on a processor that it does not serve."""
        from qwen_vl_safe._resize import _kernels

        rgb = np.empty((3, frame.height, frame.width), np.uint8).transpose(1, 2, 0)
        y, u, v = map(_samples, frame.planes)
        return rgb if _kernels.yuv_to_rgb(y, u, v, self.factors, rgb) else None


def kind_of(frame: av.VideoFrame) -> Kind:
    shape = (frame.width, frame.height % 2 == 0, bool(frame.interlaced_frame))
    return Kind(frame.format.name, *shape, frame.colorspace, frame.color_range)


def matching_kernel(kind: Kind, convert: Callable[[av.VideoFrame], Pixels]) -> YuvKernel | None:
    """The matrix and range that give ``convert``'s pixels on noise, which hides no difference."""
    is_plain = kind.format in _FORMATS and kind.has_even_height and not kind.is_interlaced
    if why_unavailable() or not is_plain or kind.width not in _WIDTHS:
        return None
    noise, chance = av.VideoFrame(kind.width, _TRIAL_ROWS, kind.format), np.random.default_rng(0)
    noise.colorspace, noise.color_range = kind.colorspace, kind.color_range
    for plane in noise.planes:
        plane.update(chance.bytes(plane.buffer_size))
    right = convert(noise)
    for full_range in (False, True):
        for red, blue in _RED_AND_BLUE_IN_LUMA:
            kernel = _kernel_for(red, blue, full_range)
            if (ours := kernel.pixels(noise)) is not None and np.array_equal(ours, right):
                return kernel
    return None


def _kernel_for(red: float, blue: float, full_range: bool) -> YuvKernel:
    black, luma, chroma = (0, 1.0, 1.0) if full_range else (16, 255 / 219, 255 / 224)
    v_to_red, u_to_blue, green = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma, 1 - red - blue
    factors = (luma, v_to_red, -u_to_blue * blue / green, -v_to_red * red / green, u_to_blue)
    return YuvKernel((black, *(round(_ONE * factor) for factor in factors)))


def _samples(plane: Any) -> Pixels:
    return np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))
