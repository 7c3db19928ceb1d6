"""Whether two libraries' conversions of a frame show the same picture in the same colours.

Honest conversions differ at coloured edges, by how they place chroma samples. A wrong matrix or
range shifts flat areas too, though often too few of them to move the mean.
"""

from __future__ import annotations

import numpy as np

from qwen_vl_safe._request.orientation import Pixels

# Of 255. Honest conversions of 10-bit video differ by up to 3 in the mean, and 6 in a flat block.
_MOST_MEAN_ERROR, _MOST_BLOCK_ERROR = 4.0, 6.0
_BLOCK, _FLAT_RANGE, _MOST_SHIFTED_SHARE = 8, 24, 0.005


def look_alike(pixels: Pixels, expected: Pixels) -> bool:
    if pixels.shape != expected.shape:
        return False
    if np.abs(pixels[::4, ::4].astype(np.int16) - expected[::4, ::4]).mean() > _MOST_MEAN_ERROR:
        return False
    given, right = _blocks(pixels), _blocks(expected)
    is_flat = np.ptp(right, axis=0).max(axis=1) <= _FLAT_RANGE
    is_shifted = np.abs(given.mean(axis=0) - right.mean(axis=0)).max(axis=1) > _MOST_BLOCK_ERROR
    return bool((is_flat & is_shifted).sum() <= _MOST_SHIFTED_SHARE * len(is_flat))


def _blocks(pixels: Pixels) -> Pixels:
    """Pixels of a block x blocks x channels."""
    rows, columns = pixels.shape[0] // _BLOCK, pixels.shape[1] // _BLOCK
    whole = pixels[: rows * _BLOCK, : columns * _BLOCK].reshape(rows, _BLOCK, columns, _BLOCK, 3)
    return whole.transpose(1, 3, 0, 2, 4).reshape(_BLOCK * _BLOCK, rows * columns, 3)
