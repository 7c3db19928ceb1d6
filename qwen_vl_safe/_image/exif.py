"""Which way up an image is meant to be, by its EXIF.

A program that turns the pixels should remove the orientation tag, but Pillow's ``rotate`` and many
editors leave it. EXIF also records the picture's width and height. If the pixels now have those the
other way round, they have had their quarter turn, and the tag is stale.
"""

from __future__ import annotations

import logging
from typing import NamedTuple

from PIL import ExifTags, Image, ImageFile

from qwen_vl_safe._request.orientation import UPRIGHT, Orientation, from_exif
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe.errors import is_machine_fault, summary_of
from qwen_vl_safe.options import Options

_logger = logging.getLogger("qwen_vl_safe")

_CARRIERS = ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif")
_SIZE_TAGS = (
    (ExifTags.Base.ExifImageWidth, ExifTags.Base.ExifImageHeight),
    (ExifTags.Base.ImageWidth, ExifTags.Base.ImageLength),
)
_MOST_CHANGE_OF_SHAPE = 0.1  # a resize rounds the sides, and a small crop keeps the shape too


class _Tags(NamedTuple):
    orientation: Orientation = UPRIGHT
    aspect: float | None = None  # width over height, as recorded; read only for a quarter turn


def orientation_of(image: Image.Image) -> Orientation:
    tags = _read_tags(image)
    if not _is_stale(tags, image):
        return tags.orientation
    warn_once(
        "an image's EXIF tag asks for a turn, but the size in its EXIF shows that it has been "
        "turned already, so it is left as it is"
    )
    return UPRIGHT


def warn_of_turning(image: Image.Image, applied: Orientation, options: Options) -> None:
    if applied != UPRIGHT and options.exif_orientation is None:
        warn_once(
            "an image was turned upright by its EXIF tag, so boxes drawn on its stored pixels "
            "will not fit; exif_orientation=False (QWEN_VL_SAFE_EXIF_ORIENTATION=0) keeps images "
            "as stored"
        )
        if not isinstance(image, ImageFile.ImageFile) and _read_tags(image).aspect in (None, 1):
            warn_once(
                "an edited Pillow image was turned by its EXIF tag, and nothing shows whether it "
                "had been turned already; ImageOps.exif_transpose, used first, removes the tag"
            )


def drop_orientation(image: Image.Image) -> None:
    """Keep later code from turning an image whose orientation has been settled."""
    if _read_tags(image).orientation != UPRIGHT:
        for key in _CARRIERS:
            image.info.pop(key, None)


def _is_stale(tags: _Tags, image: Image.Image) -> bool:
    if tags.aspect is None or not image.height:
        return False
    aspect = image.width / image.height
    is_flipped = (aspect - 1) * (tags.aspect - 1) < 0
    return is_flipped and abs(aspect * tags.aspect - 1) <= _MOST_CHANGE_OF_SHAPE


def _read_tags(image: Image.Image) -> _Tags:
    if image.format == "TIFF" or not any(key in image.info for key in _CARRIERS):
        return _Tags()  # Pillow turns a TIFF itself
    # Asking the image itself would decode a PNG, and leave a cached answer on it.
    carrier, tags = Image.Image(), _Tags()
    carrier.info = image.info
    try:
        exif = carrier.getexif()
        tags = _Tags(from_exif(exif.get(ExifTags.Base.Orientation)))
        return tags._replace(aspect=_recorded_aspect(exif)) if tags.orientation.transpose else tags
    except Exception as error:  # Pillow raises most builtin types on a bad block
        if is_machine_fault(error):
            raise
        _logger.info("unreadable EXIF is passed over, as in a viewer: %s", summary_of(error))
        return tags


def _recorded_aspect(exif: Image.Exif) -> float | None:
    for directory, size_tags in zip(
        (exif.get_ifd(ExifTags.IFD.Exif), exif), _SIZE_TAGS, strict=True
    ):
        width, height = map(directory.get, size_tags)
        if isinstance(width, int) and isinstance(height, int) and min(width, height) > 0:
            return width / height
    return None
