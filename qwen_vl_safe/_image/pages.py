"""Image files that hold more than one picture: a TIFF's pages, or the frames of an animation."""

from __future__ import annotations

import logging

from PIL import Image, TiffImagePlugin

from qwen_vl_safe._image import opening
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe.errors import DecodeError, summary_of

_TIFF_SIGNATURES = tuple(TiffImagePlugin.PREFIXES)
_SUBFILE_TYPE, _THUMBNAILS_AND_MASKS = 254, (1, 4, 5)
_WITHOUT_PAGES = ("JPEG", "MPO", "PSD")  # their other pictures are previews, depth maps and layers

_logger = logging.getLogger("qwen_vl_safe")


def has_more_pages(image: Image.Image, blob: Blob, deadline: Deadline) -> bool:
    """Whether there is a second page, even a broken one. ``image`` was just opened on ``blob``."""
    if image.format in _WITHOUT_PAGES:
        return False
    if image.format not in ("TIFF", "GIF"):
        return bool(getattr(image, "is_animated", False))
    # These two must be searched, which would move the image off its first page.
    copy = opening.open_blob(blob, deadline)
    try:
        return getattr(copy, "is_animated", False) and _has_second_page(copy)
    except Exception as error:
        if not opening.is_pillows_verdict(error):
            raise
        _logger.info("a later page of the %s is unreadable: %s", image.format, summary_of(error))
        return True


def _has_second_page(image: Image.Image) -> bool:
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return True
    for page in range(1, image.n_frames):
        image.seek(page)
        if image.tag_v2.get(_SUBFILE_TYPE, 0) not in _THUMBNAILS_AND_MASKS:
            return True
    return False


def refuse_paged_tiff(blob: Blob, deadline: Deadline) -> None:
    """Refuses a TIFF of several pages as a video.

    FFmpeg would read the first page alone, and pages have no frame rate.
    """
    if not blob.read(0, 4).startswith(_TIFF_SIGNATURES):
        return
    with opening.translating():
        image = opening.open_blob(blob, deadline)
    if has_more_pages(image, blob, deadline):
        raise DecodeError(
            "it is a TIFF of several pages, not a video; give its pages as a list of frames"
        )
