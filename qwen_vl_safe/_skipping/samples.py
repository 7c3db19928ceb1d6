"""What can be seen of the media in a sample whose layout is not known."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

Colour = frozenset[float]  # normalising gives each channel a value of its own

_CHANNELS, _VALUES_GLANCED_AT = 3, 1000


def count_media(value: object) -> int:
    """How many images and videos a sample can be seen to hold."""
    if isinstance(value, Mapping):
        grids = [grid for key, grid in value.items() if str(key).endswith("_grid_thw")]
        in_grids = sum(len(grid) for grid in grids if grid is not None)
        return in_grids or sum(map(count_media, value.values()))
    if isinstance(value, (list, tuple)):
        return sum(map(count_media, value))
    return int(isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 3)


def flat_colours(value: object) -> set[Colour]:
    """Those of its images and videos that have one colour all over, as a placeholder has."""
    colours = map(_flat_colour, _pixels_in(value))
    # Masks and black frames hold 0 or 1, and a placeholder is grey.
    return {colour for colour in colours if colour and not colour & {0, 1}}


def _pixels_in(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            is_patches = str(key).startswith("pixel_values") and getattr(each, "ndim", 0) == 2
            yield from [each] if is_patches else _pixels_in(each)
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from _pixels_in(each)
    elif isinstance(value, Image.Image):
        yield np.asarray(value)
    elif isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim >= 3:
        yield value


def _flat_colour(pixels: Any) -> Colour | None:
    values = pixels.reshape(-1)
    glance = values[:: len(values) // _VALUES_GLANCED_AT + 1]
    if len(set(glance.tolist())) > _CHANNELS:
        return None
    distinct = np.unique(values) if isinstance(values, np.ndarray) else values.unique()
    colour = frozenset(distinct.tolist())
    return colour if len(colour) <= _CHANNELS else None
