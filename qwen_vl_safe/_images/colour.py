"""Any Pillow mode to 8-bit RGB, as a viewer shows it."""

from __future__ import annotations

import numpy as np
from PIL import Image

_WHITE = (255, 255, 255)


def to_rgb(pil_image: Image.Image) -> Image.Image:
    """An RGB image, with transparency laid on white and 16-bit grey scaled to 8 bits."""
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
    values = np.asarray(image)
    # Modes I and F say nothing of their range, and often hold plain 8-bit values.
    declared = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
    if image.mode == "F" or not (declared or values.max() > 255):
        return image
    grey = ((values.clip(0, 65535).astype(np.uint32) + 128) // 257).astype(np.uint8)
    clear = image.info.get("transparency")
    if isinstance(clear, int):
        grey[values == clear] = 255
    return Image.fromarray(grey)
