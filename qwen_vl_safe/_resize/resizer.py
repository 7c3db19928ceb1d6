"""Resizes one frame at a time, straight into its place in the output."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._resize import like_torch
from qwen_vl_safe._resize.kernel import interpolate_into
from qwen_vl_safe._resize.scratch import Scratch, is_turned
from qwen_vl_safe._runtime.threads import serial_torch


def resize_image_8bit(image: Image.Image, size: Size, scratch: Scratch) -> Pixels:
    """As ``resize_8bit``, but the result may have a fourth channel, which means nothing."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return resize_8bit(np.asarray(image), size, scratch)
    # Pillow stores four bytes a pixel and this kernel wants four, so nothing need be repacked.
    padded = scratch.array("padded", (image.height, image.width, 4), np.uint8)
    mapped = Image.frombuffer("RGBX", image.size, padded, "raw", "RGBX", 0, 1)
    mapped.im.paste(image.im, (0, 0, *image.size))
    return resize_8bit(padded, size, scratch)


def resize_8bit(pixels: Pixels, size: Size, scratch: Scratch) -> Pixels:
    """The result is valid until this thread's next call with the same scratch."""
    if pixels.shape[:2] == size:
        return pixels
    out = scratch.array("8-bit", (*size, pixels.shape[2]), np.uint8)
    with serial_torch():
        interpolate_into(scratch.packed(pixels).transpose(2, 0, 1), out.transpose(2, 0, 1))
    return out


def resize_into(pixels: Pixels, out: NDArray[Any], exact: bool, scratch: Scratch) -> None:
    """Write a frame into ``out`` (3 x height x width), as whole numbers."""
    size = Size(*out.shape[1:])
    if not exact or pixels.shape[:2] == size:
        np.copyto(out, resize_8bit(pixels, size, scratch).transpose(2, 0, 1)[:3])
        return
    pixels = scratch.packed(pixels) if is_turned(pixels) else pixels
    with serial_torch():
        if like_torch.holds_here() and like_torch.resize_into(pixels, out, scratch):
            return
        resized = scratch.array("rounded", size)
        for channel in range(3):
            interpolate_into(scratch.plane(pixels, channel)[None], resized[None])
            np.rint(resized.clip(0, 255, out=resized), out=out[channel], casting="unsafe")
