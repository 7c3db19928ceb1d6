"""Bicubic, antialiased resizing of one frame: the exact kind and the 8-bit kind."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qwen_vl_safe.geometry import Size
from qwen_vl_safe.orientation import Pixels
from qwen_vl_safe.threads import serial_torch


def interpolate(images: torch.Tensor, size: Size) -> torch.Tensor:
    resized: torch.Tensor = torch.nn.functional.interpolate(
        images, size=tuple(size), mode="bicubic", align_corners=False, antialias=True
    )
    return resized


def resize_floats(frames: torch.Tensor, size: Size) -> torch.Tensor:
    with serial_torch():
        return frames if tuple(frames.shape[2:]) == size else interpolate(frames, size)


def resize_8bit(pixels: Pixels, size: Size) -> Pixels:
    if pixels.shape[:2] == size:
        return pixels
    packed = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
    with serial_torch():
        return interpolate(packed[None].permute(0, 3, 1, 2), size)[0].permute(1, 2, 0).numpy()


def resize_into(pixels: Pixels, out: NDArray[Any], exact: bool) -> None:
    """Write a frame into ``out`` (3 x height x width), as whole numbers."""
    size = Size(*out.shape[1:])
    if not exact or pixels.shape[:2] == size:
        np.copyto(out, resize_8bit(pixels, size).transpose(2, 0, 1))
        return
    # Planes give the same bits as packed pixels, in little more than half the time.
    planes = torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32, order="C"))
    with serial_torch():
        np.copyto(out, interpolate(planes[None], size)[0].clamp_(0, 255).round_().numpy(), "unsafe")
