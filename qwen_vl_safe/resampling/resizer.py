"""Resizes one frame at a time, straight into its place in the output."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe.geometry import Size
from qwen_vl_safe.orientation import Pixels
from qwen_vl_safe.resampling import banded
from qwen_vl_safe.resampling.kernel import Floats, interpolate_into
from qwen_vl_safe.threads import serial_torch

_MOST_DOUBTFUL_SHARE = 0.01  # exact halves abound in some drawings, at some scales


class Resizer(threading.local):
    """Keeps each thread's working arrays from frame to frame.

    Fresh ones would be handed back to the kernel each time, and faulting them in again costs more
    than the arithmetic.
    """

    def __init__(self) -> None:
        self._arrays: dict[str, NDArray[Any]] = {}

    def resize_8bit(self, pixels: Pixels, size: Size) -> Pixels:
        """The result is valid until this thread's next call."""
        if pixels.shape[:2] == size:
            return pixels
        out = self._array("resized", (*size, 3), np.uint8)
        with serial_torch():
            interpolate_into(self._packed(pixels).transpose(2, 0, 1), out.transpose(2, 0, 1))
        return out

    def resize_into(self, pixels: Pixels, out: NDArray[Any], exact: bool) -> None:
        """Write a frame into ``out`` (3 x height x width), as whole numbers."""
        size = Size(*out.shape[1:])
        if not exact or pixels.shape[:2] == size:
            np.copyto(out, self.resize_8bit(pixels, size).transpose(2, 0, 1))
            return
        if pixels.strides[1] != 3:
            pixels = self._packed(pixels)
        with serial_torch():
            if not (banded.holds_here() and self._by_products(pixels, out)):
                self._by_torch(pixels, out)

    def _by_products(self, pixels: Pixels, out: NDArray[Any]) -> bool:
        (height, width), size = pixels.shape[:2], out.shape[1:]
        down, across = banded.axis(height, size[0]), banded.axis(width, size[1])
        # The pass along rows is the dearer one, so it is given the fewer rows.
        passes = [(banded.resize_rows, down, 0), (banded.resize_columns, across, 1)]
        passes = passes if size[0] < height else passes[::-1]
        rounded, near_half = self._array("rounded", size), self._array("near half", size, bool)
        doubtful, threshold = [], 0.5 - banded.error_bound(down, across)
        for channel in range(3):
            plane = self._plane(pixels, channel)
            for resize, along, dimension in passes:
                if along.inputs != along.outputs:
                    shape = (size[0], plane.shape[1]) if dimension == 0 else (len(plane), size[1])
                    source, plane = plane, self._array(f"pass {dimension}", shape)
                    resize(source, along, plane)
            np.subtract(plane, np.rint(plane, out=rounded), out=plane)
            np.greater(np.abs(plane, out=plane), threshold, out=near_half)
            doubtful.append(np.flatnonzero(near_half) + channel * plane.size)
            np.clip(rounded, 0, 255, out=out[channel], casting="unsafe")
        where = np.unravel_index(np.concatenate(doubtful), out.shape)
        if not len(where[0]):
            return True
        few = len(where[0]) <= _MOST_DOUBTFUL_SHARE * out.size
        values = banded.recompute(pixels, down, across, where) if few else None
        if values is not None:
            out[where] = np.rint(values.clip(0, 255))
        return values is not None

    def _by_torch(self, pixels: Pixels, out: NDArray[Any]) -> None:
        resized = self._array("rounded", out.shape[1:])
        for channel in range(3):
            interpolate_into(self._plane(pixels, channel)[None], resized[None])
            np.rint(resized.clip(0, 255, out=resized), out=out[channel], casting="unsafe")

    def _array(self, name: str, shape: tuple[int, ...], dtype: type = np.float32) -> NDArray[Any]:
        if name not in self._arrays or self._arrays[name].shape != shape:
            self._arrays[name] = np.empty(shape, dtype)
        return self._arrays[name]

    def _plane(self, pixels: Pixels, channel: int) -> Floats:
        plane = self._array("source", pixels.shape[:2])
        np.copyto(plane, pixels[..., channel])
        return plane

    def _packed(self, pixels: Pixels) -> Pixels:
        if pixels.flags.c_contiguous and pixels.flags.writeable:
            return pixels
        packed = self._array("packed", pixels.shape, np.uint8)
        if pixels.strides[2] == 1 and pixels.strides[1] != 3:  # turned: move whole pixels
            np.copyto(packed.view("V3"), pixels.view("V3"))
        else:
            np.copyto(packed, pixels)
        return packed
