"""Decodes a sound colour JPEG straight into the memory where its pixels are wanted.

Pillow's own images are cleared first, come in blocks that must be copied out again, and are turned
upright by another copy. For a camera's photo that is nearly as much work as the decoding.
"""

from __future__ import annotations

import functools
import io
import logging
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, JpegImagePlugin

from qwen_vl_safe._images.jpeg_kernel import PlainJpeg, matches_pillow, plain_jpeg
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels

if TYPE_CHECKING:
    from qwen_vl_safe._resize.image_kernel import ImageKernel

_logger = logging.getLogger("qwen_vl_safe")


def decode_to_array(image: Image.Image, data: bytes) -> Pixels | None:
    """RGBX pixels, as stored, of the ``image`` that was opened on ``data`` and not yet loaded.

    None for any other image, and after any trouble: loading it as usual then says what is wrong.
    """
    if not _is_pending_jpeg(image):
        return None
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    if (plain := plain_jpeg(data)) and plain.decode_into(pixels):
        return pixels
    return _decoded(image.size, data, pixels) if _decodes_in_place() else None


def decode_resized(
    image: Image.Image, data: bytes, size: Size, kernel: ImageKernel
) -> Image.Image | None:
    """As ``decode_to_array`` and then the ``kernel``, in one pass. None if that cannot be."""
    from qwen_vl_safe._resize.pillow_memory import shared_pixels

    plain = plain_jpeg(data) if _is_pending_jpeg(image) else None
    if (
        plain is None
        or plain.size != (image.height, image.width)
        or max(size) > kernel.longest_side
    ):
        return None
    resized = Image.new("RGB", (size.width, size.height), None)
    if (pixels := shared_pixels(resized)) is None:
        return None
    return resized if plain.resize_into(pixels, kernel.down_first(plain.size, size)) else None


def preload(image: Image.Image, plain: PlainJpeg) -> bool:
    """Load, by the kernel, an ``image`` that was just opened on that file. False if it is not."""
    if not (type(image) is JpegImagePlugin.JpegImageFile and matches_pillow()):
        return False
    from qwen_vl_safe._resize.pillow_memory import shared_pixels

    decoded = Image.new("RGB", image.size, None)
    if (pixels := shared_pixels(decoded)) is None or not plain.decode_into(pixels):
        return False
    image.im, image.tile, image.readonly = decoded.im, [], 0  # as any format's plugin leaves them
    return True


def _is_pending_jpeg(image: Image.Image) -> bool:
    return (
        isinstance(image, JpegImagePlugin.JpegImageFile)
        and image.mode == "RGB"
        and bool(image.tile)
    )


def _decoded(size: tuple[int, int], data: bytes, pixels: Pixels) -> Pixels | None:
    try:
        view = Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", 0, 1)
        view.frombytes(data, "jpeg", "RGB", "")
    except (ValueError, OSError) as error:
        _logger.debug("a JPEG is left to Pillow's usual way of loading: %s", error)
        return None
    return pixels


@functools.cache
def _decodes_in_place() -> bool:
    """Pillow does not promise to write into the buffer under an image, rather than a copy."""
    noise = np.random.default_rng(0).integers(0, 256, (11, 13, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    pixels = _decoded((13, 11), file.getvalue(), np.zeros((11, 13, 4), np.uint8))
    return pixels is not None and np.array_equal(pixels[..., :3], np.asarray(Image.open(file)))
