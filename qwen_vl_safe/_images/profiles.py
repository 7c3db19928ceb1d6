"""An image's ICC profile, applied as a browser applies it."""

from __future__ import annotations

import functools
import io
import logging
from itertools import product

import numpy as np
from PIL import Image, ImageCms

_MODES = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}
_UNNOTICEABLE_LEVELS = 2
_logger = logging.getLogger("qwen_vl_safe")


def changes_colours(image: Image.Image) -> bool:
    return _transform_for(image) is not None


def in_srgb(image: Image.Image) -> Image.Image:
    """Any transparency is kept, as alpha."""
    if (transform := _transform_for(image)) is None:
        return image
    converted = transform.apply(image.convert(transform.input_mode))
    converted.info = {
        k: v for k, v in image.info.items() if k not in ("icc_profile", "transparency")
    }
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


def _transform_for(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes) or image.mode.startswith(("I", "F")):
        return None
    mode = {"CMYK": "CMYK", "1": "L", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    return _transform(profile, mode)


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB already, or that a browser would pass over."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _MODES.get(source.profile.xcolor_space) != mode:
            return None
        # Without its cache of one pixel, a transform can be shared between threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError) as error:
        _logger.info("an unreadable ICC profile is passed over, as in a browser: %s", error)
        return None
    colours = bytes(np.array(list(product(range(0, 256, 51), repeat=len(mode))), np.uint8))
    chart = Image.frombytes(mode, (len(colours) // len(mode), 1), colours)
    change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).max() > _UNNOTICEABLE_LEVELS else None
