"""Short cuts for decoding a sound JPEG.

A colour file can be decoded straight into the memory where its pixels are wanted. Pillow's own
images are cleared first, come in blocks that must be copied out again, and are turned upright by
another copy. For a camera's photo that is nearly as much work as the decoding.

With ``resize="fast"``, a file can also be decoded at a half, quarter or eighth of its size.
"""

from __future__ import annotations

import functools
import io
import logging
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, JpegImagePlugin

from qwen_vl_safe._kernels.jpeg import BaselineJpeg
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._sources.blob import Blob

if TYPE_CHECKING:
    from qwen_vl_safe._kernels.resize import ImageKernel

_logger = logging.getLogger("qwen_vl_safe")


def decode_by_kernel(
    baseline: BaselineJpeg, size: Size | None, kernel: ImageKernel
) -> Image.Image | Pixels | None:
    """An image of that ``size`` if one pass can make it, or else RGBX pixels as they are stored.

    None if the kernel declines the file.
    """
    from qwen_vl_safe._kernels.pillow_memory import new_image, shared_pixels

    if size is not None and max(size) <= kernel.longest_side:
        resized = new_image(size)
        if (shared := shared_pixels(resized)) is not None:
            down_first = kernel.down_first(baseline.size, size)
            return resized if baseline.resize_into(shared, down_first) else None
    pixels = np.empty((*baseline.size, 4), np.uint8)
    return pixels if baseline.decode_into(pixels) else None


def decode_to_array(image: Image.Image, data: bytes) -> Pixels | None:
    """RGBX pixels, by Pillow, of the ``image`` that was opened on ``data`` and not yet loaded.

    None for any other image, and after any trouble: loading it as usual then says what is wrong.
    """
    if not (_is_pending_jpeg(image) and _decodes_in_place()):
        return None
    return _decoded(image.size, data, np.empty((image.height, image.width, 4), np.uint8))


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


class _Reduction(NamedTuple):
    """A size at which a JPEG can be decoded, with a model of the error that it causes.

    The numbers were fitted on photographs, rendered film, text and noise.
    """

    scale: int
    least_margin: float  # the pixels a side that must remain for each one of the output
    error_per_detail: float  # the mean error that a unit of fine detail causes
    detail_per_density: float  # a high guess at that detail, from the file's size

    def error(self, detail: float, margin: float) -> float:
        return self.error_per_detail * (detail + _ROUNDING_AS_DETAIL) / margin


_REDUCTIONS = (
    _Reduction(8, 2.5, 0.09, 3.3),
    _Reduction(4, 2.5, 0.08, 3),
    _Reduction(2, 1.7, 0.066, 2.3),
)
_ROUNDING_AS_DETAIL = 4.0
_MOST_ERROR = 0.5
_MOST_COLOUR_DETAIL = 2.5  # sharp coloured edges suffer more, as chroma is no longer smoothed
_MOST_DENSITY = 10  # photographs have about 6; past this, unpacking the bits is most of the work
_SAMPLED_ROWS = 48


def decode_reduced(blob: Blob, stored: Size, target: Size) -> Image.Image | None:
    """The picture at a reduced size, or None if that would exceed fast mode's error.

    A reduced decode that proves too coarse wastes more time than a good one saves. So one is begun
    only if the file's size says that it will pass.
    """
    shrink = min(stored.height / target.height, stored.width / target.width)
    # A partial last pixel would shift the picture when it is resized.
    possible = [
        each
        for each in _REDUCTIONS
        if shrink / each.scale >= each.least_margin and math.gcd(*stored) % each.scale == 0
    ]
    if not possible:
        return None
    image = Image.open(blob.cursor())  # type: ignore[arg-type]
    density = _density(image, blob.size)
    if density > _MOST_DENSITY:
        return None
    for reduction in possible:
        margin = shrink / reduction.scale
        if reduction.error(reduction.detail_per_density * density, margin) < _MOST_ERROR:
            image.draft(None, (stored.width // reduction.scale, stored.height // reduction.scale))
            image.load()
            detail, colour_detail = _fine_detail(image)
            passes = reduction.error(detail, margin) < _MOST_ERROR
            return image if passes and colour_detail / margin < _MOST_COLOUR_DETAIL else None
    return None


def _density(image: Image.Image, file_bytes: int) -> float:
    """Bits a pixel, scaled so that a picture gives about the same at any JPEG quality."""
    steps = getattr(image, "quantization", {}).get(0) or [255]
    return 8 * file_bytes / (image.width * image.height) * math.sqrt(sum(steps) / len(steps))


def _fine_detail(image: Image.Image) -> tuple[float, float]:
    """The mean size of second differences, in all channels and between them, on some rows."""
    tops = np.linspace(0, image.height - 3, _SAMPLED_ROWS).astype(int).tolist()
    crops = [image.crop((0, top, image.width, top + 3)).convert("RGB") for top in tops]
    strips = np.array([np.asarray(crop) for crop in crops], np.int16)
    both = [np.diff(strips, 2, axis=1), np.diff(strips[:, 1], 2, axis=1)]
    detail = sum(np.abs(each).mean() for each in both) / 2
    return float(detail), float(sum(np.abs(np.diff(each)).mean() for each in both) / 2)
