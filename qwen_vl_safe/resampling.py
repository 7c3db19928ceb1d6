"""Bicubic, antialiased resizing, frame by frame: the exact kind and the 8-bit kind."""

from __future__ import annotations

import threading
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


def _interpolate_into(images: NDArray[Any], out: NDArray[Any]) -> None:
    """Both are CHW. This is the operation behind ``interpolate``, in its form that takes ``out``."""
    source, target = torch.from_numpy(images)[None], torch.from_numpy(out)[None]
    torch.ops.aten._upsample_bicubic2d_aa.out(source, out.shape[1:], False, out=target)


def resize_floats(frames: torch.Tensor, size: Size) -> torch.Tensor:
    with serial_torch():
        return frames if tuple(frames.shape[2:]) == size else interpolate(frames, size)


class Resizer(threading.local):
    """Keeps each thread's working arrays from frame to frame.

    Fresh ones would be handed back to the kernel each time, and faulting them in again costs more
    than the arithmetic.
    """

    def __init__(self) -> None:
        self._arrays: dict[str, NDArray[Any]] = {}

    def _array(self, name: str, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
        if name not in self._arrays or self._arrays[name].shape != shape:
            self._arrays[name] = np.empty(shape, dtype)
        return self._arrays[name]

    def resize_8bit(self, pixels: Pixels, size: Size) -> Pixels:
        """The result is valid until this thread's next call."""
        if pixels.shape[:2] == size:
            return pixels
        out = self._array("resized", (*size, 3), np.uint8)
        with serial_torch():
            _interpolate_into(self._packed(pixels).transpose(2, 0, 1), out.transpose(2, 0, 1))
        return out

    def resize_into(self, pixels: Pixels, out: NDArray[Any], exact: bool) -> None:
        """Write a frame into ``out`` (3 x height x width), as whole numbers."""
        size = Size(*out.shape[1:])
        if not exact or pixels.shape[:2] == size:
            np.copyto(out, self.resize_8bit(pixels, size).transpose(2, 0, 1))
            return
        # Plane by plane and pass by pass gives torch's bits, and stays in the processor's cache.
        pixels, (height, width) = self._packed(pixels), pixels.shape[:2]
        with serial_torch():
            for channel in range(3):
                plane = self._array("source", (1, height, width), np.float32)
                np.copyto(plane[0], pixels[..., channel])
                for name, shape in (("across", (height, size.width)), ("down", size)):
                    if plane.shape[1:] != shape:
                        source, plane = plane, self._array(name, (1, *shape), np.float32)
                        _interpolate_into(source, plane)
                np.rint(plane[0].clip(0, 255, out=plane[0]), out=out[channel], casting="unsafe")

    def _packed(self, pixels: Pixels) -> Pixels:
        if pixels.flags.c_contiguous and pixels.flags.writeable:
            return pixels
        packed = self._array("packed", pixels.shape, np.uint8)
        if pixels.strides[2] == 1 and pixels.strides[1] != 3:  # turned: move whole pixels
            np.copyto(packed.view("V3"), pixels.view("V3"))
        else:
            np.copyto(packed, pixels)
        return packed
