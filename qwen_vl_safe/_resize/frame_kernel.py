"""torch's float resize by the compiled kernel, and the self-tests that it is this torch's.

They compare floats before rounding, where a different order of operations shows in most values.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._resize import _kernels
from qwen_vl_safe._resize.plain import TorchFrames, unrounded

# How compilers have split torch's sums, or may: see csrc/kernels.h. With AVX2 it is 4.
_UNFUSED_BLOCKS = (4, 1, 8, 0, 2, 16)
_TRIALS = ((Size(37, 90), Size(29, 11)), (Size(90, 21), Size(11, 34)))
_TRIAL_LINES = 8


@functools.cache
def matching_kernel(instruction_set: str) -> FrameKernel | None:
    for block in _UNFUSED_BLOCKS:
        kernel = FrameKernel(instruction_set, block)
        if all(_matches_torch(kernel, source, target) for source, target in _TRIALS):
            return kernel
    return None


@functools.lru_cache(maxsize=1024)
def _matches_torch(kernel: FrameKernel, source: Size, target: Size) -> bool:
    noise = np.random.default_rng(0).integers(0, 256, (*source, 3), np.uint8)
    ours = np.empty((3, *target), np.float32)
    kernel.run(noise, ours, rounded=False)
    return np.array_equal(ours, unrounded(noise, target))


@dataclass(frozen=True)
class FrameKernel:
    instruction_set: str
    unfused_block: int

    def resize_into(self, pixels: Pixels, out: NDArray[Any]) -> None:
        if (planes := pixels.transpose(2, 0, 1)).shape == out.shape and planes.flags.c_contiguous:
            np.copyto(out, planes)
            return
        source, target = Size(*pixels.shape[:2]), Size(*out.shape[1:])
        if source == target and max(source) <= _kernels.LONGEST_SIDE:
            # The other kernel copies without a detour through floats.
            band = (0, source.height, 0, target.height)
            planar = out.transpose(1, 2, 0)
            _kernels.resize_as_pillow(self.instruction_set, pixels, planar, band, False)
        elif self.serves(source, target):
            self.run(pixels, out, rounded=True)
        else:
            TorchFrames().resize_into(pixels, out)

    def run(self, pixels: Pixels, out: NDArray[Any], rounded: bool) -> None:
        planar = out.transpose(1, 2, 0)
        _kernels.resize_as_torch(self.instruction_set, pixels, planar, self.unfused_block, rounded)

    def serves(self, source: Size, target: Size) -> bool:
        """Tries these very lengths on a few lines, since torch's loops vary with the window."""
        sides = (*source, *target)
        # A side of one pixel drops out of torch's loops, which then take another path.
        if min(sides) == 1 or max(sides) > _kernels.LONGEST_SIDE:
            return False
        across = Size(_TRIAL_LINES, source.width), Size(_TRIAL_LINES, target.width)
        down = Size(source.height, _TRIAL_LINES), Size(target.height, _TRIAL_LINES)
        return all(old == new or _matches_torch(self, old, new) for old, new in (across, down))
