"""An RGB image's pixels as RGBX arrays, without a copy where Pillow allows it.

From 11.3 on Pillow lends an image's memory through the Arrow interface, if that memory is one
block. By default a block holds four megapixels, so ``new_image`` asks for one of the full size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np
import PIL
from PIL import Image

from qwen_vl_safe._kernels import _native
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels

_CORE = Image.core  # type: ignore[attr-defined]
_FIRST_LENDER = (11, 3)  # 11.2 has the interface, and leaks memory through it
_LARGEST_BLOCK_BYTES = 1 << 31
_BAND_PIXELS = 1 << 19  # where a copy cannot be avoided, this much at a time stays in the cache


def new_image(size: Size) -> Image.Image:
    """An RGB image, not yet filled, whose memory can be shared if any image's can."""
    if _lends_correctly() and size.height * size.width * 4 < _LARGEST_BLOCK_BYTES:
        return _in_one_block(size)
    return Image.new("RGB", (size.width, size.height), None)


def filled_image(size: Size, fill: Callable[[Pixels], bool]) -> Image.Image | None:
    """A new image whose RGBX pixels ``fill`` writes. None if that returns False."""
    image = new_image(size)
    if (pixels := shared_pixels(image)) is not None:
        return image if fill(pixels) else None
    if not fill(pixels := np.empty((*size, 4), np.uint8)):
        return None
    image.frombytes(pixels.data, "raw", "RGBX")
    return image


def _in_one_block(size: Size) -> Image.Image:
    return Image.Image()._new(_CORE.new_block("RGB", (size.width, size.height)))


def pixels_of(image: Image.Image) -> Pixels:
    """The image's RGBX pixels. They may be its own memory, so they must not be written to."""
    if (shared := shared_pixels(image)) is not None:
        return shared
    if _lends_correctly():  # one copy, where going through bytes makes two
        (copy := new_image(Size(image.height, image.width))).paste(image)
        shared = shared_pixels(copy)
    return _copied(image) if shared is None else shared


def bands(rows: int, pixels_per_row: float, unit: int) -> Iterator[tuple[int, int]]:
    """The top and height of each band to copy, in multiples of ``unit`` rows."""
    height = unit * max(1, int(_BAND_PIXELS / pixels_per_row / unit))
    return ((top, min(height, rows - top)) for top in range(0, rows, height))


def shared_pixels(image: Image.Image) -> Pixels | None:
    """The image's own memory, or None. Write only to an image that no one else has seen yet."""
    image.load()
    # A read-only image has borrowed its memory, and Pillow cannot lend that on.
    return _borrowed(image) if _lends_correctly() and not image.readonly else None


def _copied(image: Image.Image) -> Pixels:
    data = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8)
    return data.reshape(image.height, image.width, 4)


def _borrowed(image: Image.Image) -> Pixels | None:
    try:
        capsules = image.__arrow_c_array__()
        address, count = _native.arrow_pixels(*capsules)
    except ValueError:  # several blocks, or not four bytes a pixel
        return None
    if count != image.height * image.width:
        return None
    return np.asarray(_Loan(capsules, address, (image.height, image.width, 4)))


class _Loan:
    """The base of an array. Its capsules keep the memory alive, even if the image is closed."""

    def __init__(self, capsules: object, address: int, shape: tuple[int, ...]) -> None:
        self._capsules = capsules
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": shape,
            "data": (address, False),
        }


@functools.cache
def _lends_correctly() -> bool:
    """Whether the loan is the image itself, with no gaps between rows (see PILLOW_ALIGNMENT)."""
    if tuple(map(int, PIL.__version__.split(".")[:2])) < _FIRST_LENDER:
        return False
    if not hasattr(_CORE, "new_block"):  # it is not a public function
        return False
    return all(map(_lends_itself, (Image.new("RGB", (7, 5)), _in_one_block(Size(5, 7)))))


def _lends_itself(image: Image.Image) -> bool:
    loan = _borrowed(image)
    if loan is None:
        return False
    loan[...] = written = np.arange(loan.size, dtype=np.uint8).reshape(loan.shape)
    return np.array_equal(np.asarray(image), written[..., :3])
