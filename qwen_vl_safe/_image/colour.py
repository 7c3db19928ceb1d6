"""Any Pillow mode to 8-bit RGB, and ICC profiles applied as a browser applies them."""

from __future__ import annotations

import functools
import io
import logging
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from qwen_vl_safe._image.levels import WhiteFinder, find_white, to_8_bits
from qwen_vl_safe._pickling import public
from qwen_vl_safe._request.orientation import Pixels

_WHITE = (255, 255, 255)
_TIFF_BITS_PER_SAMPLE = 258
_MODE_OF_COLOUR_SPACE = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}
_UNNOTICEABLE_LEVELS = 2
# An RGBA pixel as one number, whose top byte is its alpha.
_PIXEL = np.dtype("<u4")
_LEAST_VISIBLE, _LEAST_OPAQUE, _OPAQUE_WHITE = 0x01000000, 0xFF000000, 0xFFFFFFFF
_BAND_ROWS = 64
_logger = logging.getLogger("qwen_vl_safe")


@public
def to_rgb(pil_image: Image.Image) -> Image.Image:
    """An RGB image, with transparency laid on white and wide grey scaled to 8 bits.

    Args:
        pil_image: In any mode. If it is plain RGB already, it is returned as it is.

    Raises:
        InvalidElementError: Its floats lie neither in 0 to 255 nor in 0.0 to 1.0.
    """
    image = narrow_grey(pil_image)
    if image.mode == "La":
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, _WHITE)
    canvas.paste(image, mask=image.getchannel("A"))
    return canvas


def is_opaque(pixels: Pixels) -> bool:
    """Of RGB or RGBA pixels. Most screenshots have an alpha channel that says nothing."""
    return pixels.shape[2] == 3 or bool(pixels.view(_PIXEL).min() >= _LEAST_OPAQUE)


def lay_on_white(pixels: Pixels) -> None:
    """What ``to_rgb`` does, in place. Only the few pixels that are partly clear need blending."""
    for top in range(0, len(pixels), _BAND_ROWS):
        band = pixels[top : top + _BAND_ROWS]
        if is_opaque(band):
            continue
        values = band.view(_PIXEL)[..., 0]
        np.copyto(values, np.uint32(_OPAQUE_WHITE), where=values < _LEAST_VISIBLE)
        is_partly_clear = values < _LEAST_OPAQUE
        chosen = values[is_partly_clear]
        if len(chosen):
            blended = to_rgb(Image.frombytes("RGBA", (len(chosen), 1), chosen.data))
            values[is_partly_clear] = np.frombuffer(blended.tobytes("raw", "RGBX"), _PIXEL)


def grey_as_rgb(grey: Pixels) -> Pixels:
    """A read-only view, in which the one channel stands for all three."""
    return np.broadcast_to(grey, (*grey.shape[:2], 3))


def narrow_grey(image: Image.Image, white_of: WhiteFinder = find_white) -> Image.Image:
    """Grey with wide samples, scaled to 8-bit levels. Any other image is returned as it is."""
    if not (image.mode.startswith("I") or image.mode == "F"):
        return image
    values = np.asarray(image)
    if image.mode == "F":
        white = white_of(values, None)
        # Pillow's own conversion truncates, and so gives upstream's bits.
        return image.convert("L") if white == 255 else Image.fromarray(to_8_bits(values, white))
    bits = getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE, (16,))[0]
    grey = to_8_bits(values, white_of(values, (1 << bits) - 1 if 8 < bits < 16 else 65535))
    clear = image.info.get("transparency")
    if isinstance(clear, int):
        grey[values == clear] = 255
    return Image.fromarray(grey)


def changes_colours(image: Image.Image) -> bool:
    return _transform_for(image) is not None


def in_srgb(image: Image.Image) -> Image.Image:
    """The image converted from its ICC profile to sRGB. Any transparency is kept, as alpha."""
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
    """The conversion to sRGB. None if the profile is sRGB already, or a browser would ignore it."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _MODE_OF_COLOUR_SPACE.get(source.profile.xcolor_space) != mode:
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
