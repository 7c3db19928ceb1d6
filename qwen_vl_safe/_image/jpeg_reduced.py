"""With ``resize="fast"``, a JPEG can be decoded at a half, quarter or eighth of its size."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from qwen_vl_safe._image.jpeg import Jpeg
from qwen_vl_safe._request.geometry import Size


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


def decode_reduced(jpeg: Jpeg, header: Image.Image, target: Size) -> Image.Image | None:
    """The picture at a reduced size, or None if that would exceed fast mode's error.

    A reduced decode that proves too coarse wastes more time than a good one saves. So one is begun
    only if the file's size says that it will pass.
    """
    stored = Size(header.height, header.width)
    shrink = min(stored.height / target.height, stored.width / target.width)
    # A partial last pixel would shift the picture when it is resized.
    possible = [
        each
        for each in _REDUCTIONS
        if shrink / each.scale >= each.least_margin and math.gcd(*stored) % each.scale == 0
    ]
    if not possible:
        return None
    density = _density(header, len(jpeg.data))
    if density > _MOST_DENSITY:
        return None
    for reduction in possible:
        margin = shrink / reduction.scale
        if reduction.error(reduction.detail_per_density * density, margin) < _MOST_ERROR:
            size = Size(stored.height // reduction.scale, stored.width // reduction.scale)
            image = jpeg.reduced(header.mode, stored, size)
            if image is None:
                return None
            image.info = header.info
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
