"""Working arrays that each thread keeps from frame to frame.

Fresh ones would be handed back to the kernel each time, and faulting them in again costs more
than the arithmetic.
"""

from __future__ import annotations

import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._request.orientation import Pixels


class Scratch(threading.local):
    def __init__(self) -> None:
        self._arrays: dict[str, NDArray[Any]] = {}

    def array(self, name: str, shape: tuple[int, ...], dtype: type = np.float32) -> NDArray[Any]:
        count = math.prod(shape)
        if name not in self._arrays or self._arrays[name].size < count:
            self._arrays[name] = np.empty(count, dtype)
        return self._arrays[name][:count].reshape(shape)

    def plane(self, pixels: Pixels, channel: int) -> NDArray[np.float32]:
        plane = self.array("source", pixels.shape[:2])
        np.copyto(plane, pixels[..., channel])
        return plane

    def packed(self, pixels: Pixels) -> Pixels:
        """In the plain layout, which torch's 8-bit kernel needs."""
        if pixels.flags.c_contiguous and pixels.flags.writeable:
            return pixels
        packed = self.array("packed", pixels.shape, np.uint8)
        if is_turned(pixels):  # moving whole pixels is three times as fast
            np.copyto(packed.view("V3"), pixels.view("V3"))
        else:
            np.copyto(packed, pixels)
        return packed


def is_turned(pixels: Pixels) -> bool:
    return pixels.strides[2] == 1 and pixels.strides[1] != 3
