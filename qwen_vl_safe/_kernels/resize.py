"""Resizing by the compiled kernels, and the self-tests that they give the libraries' bits.

Upstream resizes images with Pillow and video frames with torch. The two differ slightly, so each
has a kernel of its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qwen_vl_safe._kernels import _native
from qwen_vl_safe._kernels.pillow_memory import bands, new_image, pixels_of, shared_pixels
from qwen_vl_safe._kernels.reference import PillowImages, Still, TorchFrames, unrounded
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels

# Pillow rounds after each pass, so their order shows. This says, from the source's size and the
# target's, whether the vertical pass comes first.
PassOrder = Callable[[Size, Size], bool]

_LEAST_BAND_ROWS = 64  # neighbouring bands read some of the same rows
_CUBIC_REACH = 2  # input pixels to each side of an output, before shrinking stretches it

# How compilers have split torch's sums, or may: see csrc/kernels.h. With AVX2 it is 4.
_UNFUSED_BLOCKS = (4, 1, 8, 0, 2, 16)
_FRAME_TRIALS = ((Size(37, 90), Size(29, 11)), (Size(90, 21), Size(11, 34)))
_TRIAL_LINES = 8


@functools.cache
def fastest_instruction_set() -> str:
    return _native.instruction_sets()[0]


def copy_pixels(source: Pixels, target: NDArray[Any]) -> None:
    """Copies pixels from any layout to RGBX or planes.

    NumPy is several times slower on a turned view.
    """
    band = (0, len(source), 0, len(target))
    _native.resize_as_pillow(fastest_instruction_set(), source, target, band, False)


def _never_down_first(source: Size, target: Size) -> bool:
    """The rule of Pillow 12.1 and earlier."""
    return False


def _down_first_if_very_tall(source: Size, target: Size) -> bool:
    """The rule of Pillow 12.2 and 12.3."""
    return source.height > 100 * source.width and target.height < source.height


def _down_first_if_height_shrinks_most(source: Size, target: Size) -> bool:
    """The rule of Pillow 13."""
    return source.height - target.height > max(0, 2 * (source.width - target.width))


_PASS_ORDERS = (_down_first_if_height_shrinks_most, _down_first_if_very_tall, _never_down_first)
# Each side of each order's thresholds, then enlarging, strong shrinking and single passes.
_IMAGE_TRIALS = (
    (Size(50, 40), Size(29, 30)),
    (Size(50, 40), Size(30, 30)),
    (Size(40, 30), Size(39, 37)),
    (Size(40, 30), Size(41, 37)),
    (Size(701, 7), Size(700, 5)),
    (Size(700, 7), Size(699, 5)),
    (Size(701, 7), Size(90, 5)),
    (Size(701, 7), Size(702, 9)),
    (Size(9, 11), Size(35, 43)),
    (Size(70, 90), Size(6, 5)),
    (Size(31, 33), Size(31, 28)),
    (Size(31, 33), Size(28, 33)),
    (Size(1, 5), Size(3, 1)),
)


@functools.cache
def matching_image_kernel(instruction_set: str) -> ImageKernel | None:
    """The variant that gives this Pillow's bits on noise, which hides no difference."""
    chance, pillow = np.random.default_rng(0), PillowImages()
    images = [Image.fromarray(chance.integers(0, 256, (*s, 3), np.uint8)) for s, _ in _IMAGE_TRIALS]
    trials = [
        (image, size, pillow.resize(image, size).tobytes())
        for image, (_, size) in zip(images, _IMAGE_TRIALS, strict=True)
    ]
    for order in _PASS_ORDERS:
        kernel = ImageKernel(instruction_set, order)
        if all(kernel.resize(image, size).tobytes() == right for image, size, right in trials):
            return kernel
    return None


@dataclass(frozen=True)
class ImageKernel:
    instruction_set: str
    down_first: PassOrder
    longest_side = _native.LONGEST_SIDE

    def resize(self, still: Still, size: Size) -> Image.Image:
        only_copies = isinstance(still, Image.Image) and _size_of(still) == size
        if only_copies or _too_long(still, size):
            return PillowImages().resize(still, size)
        resized = new_image(size)
        if (pixels := shared_pixels(resized)) is not None:
            self._fill(pixels, 0, still, size)
            return resized
        for top, height in bands(size.height, size.width, _LEAST_BAND_ROWS):
            pixels = np.empty((height, size.width, 4), np.uint8)
            self._fill(pixels, top, still, size)
            band = Image.frombytes("RGB", (size.width, height), pixels.data, "raw", "RGBX")
            resized.paste(band, (0, top))
        return resized

    def resize_to_pixels(self, still: Still, size: Size) -> Pixels:
        if _size_of(still) == size:
            return pixels_of(still) if isinstance(still, Image.Image) else still
        if _too_long(still, size):
            return PillowImages().resize_to_pixels(still, size)
        pixels = np.empty((*size, 4), np.uint8)
        self._fill(pixels, 0, still, size)
        return pixels

    def _fill(self, out: Pixels, top: int, still: Still, size: Size) -> None:
        """Write the rows of the resized image from ``top`` on."""
        height, width = source_size = _size_of(still)
        down_first = self.down_first(source_size, size)

        def run(source: Pixels, source_top: int, start: int, count: int) -> None:
            band = (source_top, height, top + start, size.height)
            target = out[start : start + count]
            _native.resize_as_pillow(self.instruction_set, source, target, band, down_first)

        if not isinstance(still, Image.Image):
            run(still, 0, 0, len(out))
        elif (whole := shared_pixels(still)) is not None:
            run(whole, 0, 0, len(out))
        else:
            scale = height / size.height
            margin = _CUBIC_REACH * max(scale, 1) + 1
            for start, count in bands(len(out), width * scale, _LEAST_BAND_ROWS):
                first = max(0, math.floor((top + start) * scale - margin))
                end = min(height, math.ceil((top + start + count) * scale + margin))
                run(pixels_of(still.crop((0, first, width, end))), first, start, count)


def _size_of(still: Still) -> Size:
    if isinstance(still, Image.Image):
        return Size(still.height, still.width)
    return Size(*still.shape[:2])


def _too_long(still: Still, size: Size) -> bool:
    return max(*_size_of(still), *size) > _native.LONGEST_SIDE


@functools.cache
def matching_frame_kernel(instruction_set: str) -> FrameKernel | None:
    for block in _UNFUSED_BLOCKS:
        kernel = FrameKernel(instruction_set, block)
        if all(_matches_torch(kernel, source, target) for source, target in _FRAME_TRIALS):
            return kernel
    return None


@functools.lru_cache(maxsize=1024)
def _matches_torch(kernel: FrameKernel, source: Size, target: Size) -> bool:
    """Compares floats before rounding, where another order of operations shows in most values."""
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
        if source == target and max(source) <= _native.LONGEST_SIDE:
            copy_pixels(pixels, out.transpose(1, 2, 0))  # without a detour through floats
        elif self.serves(source, target):
            self.run(pixels, out, rounded=True)
        else:
            TorchFrames().resize_into(pixels, out)

    def run(self, pixels: Pixels, out: NDArray[Any], rounded: bool) -> None:
        planar = out.transpose(1, 2, 0)
        _native.resize_as_torch(self.instruction_set, pixels, planar, self.unfused_block, rounded)

    def serves(self, source: Size, target: Size) -> bool:
        """Whether the kernel matches torch at these sizes, tried on a few lines.

        torch's loops vary with the width of the filter.
        """
        sides = (*source, *target)
        # A side of one pixel drops out of torch's loops, which then take another path.
        if min(sides) == 1 or max(sides) > _native.LONGEST_SIDE:
            return False
        across = Size(_TRIAL_LINES, source.width), Size(_TRIAL_LINES, target.width)
        down = Size(source.height, _TRIAL_LINES), Size(target.height, _TRIAL_LINES)
        return all(old == new or _matches_torch(self, old, new) for old, new in (across, down))
