"""Any Pillow mode to 8-bit RGB, as a viewer shows it."""

from __future__ import annotations

import numpy as np
from PIL import Image

_WHITE = (255, 255, 255)
_TIFF_BITS_PER_SAMPLE = 258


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
