"""Decodes a JPEG at a half, quarter or eighth of its size, where the result hardly shows it."""

from __future__ import annotations

import numpy as np
from PIL import Image

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._sources.blob import Blob

# For each reduction: the pixels a side that must remain for each one of the output, and the mean
# error that a unit of fine detail causes. Fitted on photographs, rendered film, text and noise.
_REDUCTIONS = {8: (2.5, 0.09), 4: (2.5, 0.08), 2: (1.7, 0.066)}
_ROUNDING_AS_DETAIL = 4.0
_MOST_ERROR = 0.5
_MOST_COLOUR_DETAIL = 2.5  # sharp coloured edges suffer more, as chroma is no longer smoothed
_SAMPLED_ROWS = 48


def decode_reduced(blob: Blob, stored: Size, target: Size) -> Image.Image | None:
    """None if the picture has to be decoded in full to stay within fast mode's error."""
    for scale, (least_margin, error_per_detail) in _REDUCTIONS.items():
        margin = min(stored.height / target.height, stored.width / target.width) / scale
        # A partial last pixel would shift the picture when it is resized.
        if margin < least_margin or stored.height % scale or stored.width % scale:
            continue
        image = Image.open(blob.cursor())  # type: ignore[arg-type]
        image.draft(None, (stored.width // scale, stored.height // scale))
        image.load()
        detail, colour_detail = _fine_detail(image)
        error = error_per_detail * (detail + _ROUNDING_AS_DETAIL) / margin
        if error < _MOST_ERROR and colour_detail / margin < _MOST_COLOUR_DETAIL:
            return image
    return None


def _fine_detail(image: Image.Image) -> tuple[float, float]:
    """The mean size of second differences, in all channels and between them, on some rows."""
    tops = np.linspace(0, image.height - 3, _SAMPLED_ROWS).astype(int).tolist()
    crops = [image.crop((0, top, image.width, top + 3)).convert("RGB") for top in tops]
    strips = np.array([np.asarray(crop) for crop in crops], np.int16)
    both = [np.diff(strips, 2, axis=1), np.diff(strips[:, 1], 2, axis=1)]
    detail = sum(np.abs(each).mean() for each in both) / 2
    return float(detail), float(sum(np.abs(np.diff(each)).mean() for each in both) / 2)
