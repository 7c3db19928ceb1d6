"""Any Pillow mode to 8-bit RGB, and ICC profiles applied as a browser applies them."""

from __future__ import annotations

import functools
import io
import logging
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from qwen_vl_safe._pickling import public

_WHITE = (255, 255, 255)
_TIFF_BITS_PER_SAMPLE = 258


_MODES = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}
_UNNOTICEABLE_LEVELS = 2
_logger = logging.getLogger("qwen_vl_safe")


@public
def to_rgb(pil_image: Image.Image) -> Image.Image:
    """An RGB image, with transparency laid on white and wide grey scaled to 8 bits.

    Args:
        pil_image: In any mode. If it is plain RGB already, it is returned as it is.
    """
    image = pil_image
    if image.mode.startswith("I") or image.mode == "F":
        image = _narrow_grey(image)
    if image.mode == "La":
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, _WHITE)
    canvas.paste(image, mask=image.getchannel("A"))
    return canvas


def _narrow_grey(image: Image.Image) -> Image.Image:
    """Wide samples often hold plain 8-bit values, so the largest one decides, with the header."""
    values = np.asarray(image)
    brightest = np.nanmax(values) if values.size else 0
    if image.mode == "F":
        if not brightest <= 1:
            return image
        return Image.fromarray(np.rint(np.nan_to_num(values).clip(0) * 255).astype(np.uint8))
    bits = getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE, (16,))[0]
    white = 255 if brightest <= 255 else (1 << bits) - 1 if 8 < bits < 16 else 65535
    grey = ((values.clip(0, white).astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
    clear = image.info.get("transparency")
    if isinstance(clear, int):
        grey[values == clear] = 255
    return Image.fromarray(grey)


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
