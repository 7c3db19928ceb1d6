"""The eight ways in which stored pixels can differ from what a viewer shows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._request.geometry import Size

Pixels = NDArray[np.uint8]  # height x width x RGB


class Orientation(NamedTuple):
    """What stands a picture upright: first the transposition, then the flips."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @property
    def mirrors(self) -> bool:
        return sum(self) % 2 == 1

    def size(self, stored: Size) -> Size:
        return Size(stored.width, stored.height) if self.transpose else stored

    def apply(self, pixels: Pixels) -> Pixels:
        """A view, not a copy."""
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]

    def undo(self, upright: Pixels) -> Pixels:
        """The pixels as they were stored, as a view."""
        flipped = self._replace(transpose=False).apply(upright)
        return flipped.swapaxes(0, 1) if self.transpose else flipped


UPRIGHT = Orientation()
_EXIF = {
    2: Orientation(flip_columns=True),
    3: Orientation(flip_rows=True, flip_columns=True),
    4: Orientation(flip_rows=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_columns=True),
    7: Orientation(transpose=True, flip_rows=True, flip_columns=True),
    8: Orientation(transpose=True, flip_rows=True),
}


def from_exif(tag: object) -> Orientation:
    return _EXIF.get(tag, UPRIGHT) if isinstance(tag, int) else UPRIGHT


def from_display_matrix(a: int, b: int, c: int, d: int) -> Orientation:
    """The stored point (x, y) is shown at (a x + c y, b x + d y), to the nearest quarter turn."""
    if abs(b) + abs(c) > abs(a) + abs(d):
        return Orientation(transpose=True, flip_rows=b < 0, flip_columns=c < 0)
    return Orientation(flip_rows=d < 0, flip_columns=a < 0)
