"""What is left of a damaged image file, and how its gaps are filled."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from PIL import Image

DETAIL_WEIGHT = 0.5  # a row that lacks only detail counts as at most half lost
NEUTRAL_GREY = 128


class Grid(NamedTuple):
    """From ``first_row`` on, only every ``down``-th row and ``across``-th column arrived."""

    first_row: int
    down: int
    across: int


class Salvage(NamedTuple):
    data: bytes  # a well-formed file
    lost_rows: float  # the share of stored rows, at the bottom, that hold no picture
    lost: float  # that share, plus an allowance for rows that lack detail
    grid: Grid | None = None
    finding: str = ""  # what is wrong, if more is known than that the file is cut off or corrupt
    caveat: str = ""
    is_located: bool = (
        True  # if not, ``data`` is the damaged file, and any of its rows may be wrong
    )

    def describe(self, image_format: str | None) -> str:
        finding = self.finding or f"the {image_format} is cut off or corrupt"
        if not self.is_located:
            return f"{finding}; where the damage starts is unknown, so its pixels are kept"
        text = f"{finding}; {self.lost_rows:.0%} of its rows are missing"
        text += ", and detail" if self.lost > self.lost_rows else ""
        return f"{text} ({self.caveat})" if self.caveat else text


def fill_gaps(image: Image.Image, salvage: Salvage) -> Image.Image:
    pixels = np.array(image)
    pixels[round(image.height * (1 - salvage.lost_rows)) :] = NEUTRAL_GREY
    if grid := salvage.grid:
        rows = np.arange(grid.first_row, image.height) // grid.down * grid.down
        columns = np.arange(image.width) // grid.across * grid.across
        pixels[grid.first_row :] = pixels[np.ix_(rows, columns)]
    return Image.fromarray(pixels)
