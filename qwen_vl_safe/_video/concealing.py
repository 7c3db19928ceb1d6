"""The repair of a frame list, for loading, for frameworks and for repaired copies alike.

frames   good  cut        missing  good
become   0     1, then 0  3        3          a cut frame lends to none while any is intact
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from qwen_vl_safe._image.decode import Picture, decode_image
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.orientation import UPRIGHT, from_exif
from qwen_vl_safe._video.timeline import nearest_in

_SMEARED_ROWS = 2  # a JPEG's last good rows take some of their colour from the lost ones


def donors(count: int, unreadable: Collection[int], cut: Collection[int]) -> dict[int, int]:
    """For each damaged frame, the nearest intact one. If all are cut, each is its own."""
    readable = [position for position in range(count) if position not in unreadable]
    intact = [position for position in readable if position not in cut]
    lenders, damaged = np.array(intact or readable), np.array(sorted({*unreadable, *cut}), int)
    nearest = lenders[nearest_in(lenders, damaged)]
    return dict(zip(damaged.tolist(), nearest.tolist(), strict=True))


def completed(cut: Picture, donor: Picture) -> Picture:
    """The cut picture, with the rows that it has lost taken from the donor."""
    if cut.salvage is None or not cut.salvage.lost_rows:
        return cut
    pixels, lent = np.array(cut.image), np.asarray(donor.image.resize(cut.image.size))
    stored_rows = cut.orientation.undo(pixels)
    kept = max(0, round(len(stored_rows) * (1 - cut.salvage.lost_rows)) - _SMEARED_ROWS)
    stored_rows[kept:] = cut.orientation.undo(lent)[kept:]
    return replace(cut, image=Image.fromarray(pixels))


def upright_picture(source: Any, job: Job) -> Picture:
    """At the source's size, and turned by its EXIF tag whatever the options say."""
    options = replace(job.options, exif_orientation=True, resize="exact")
    return decode_image(source, replace(job, options=options), lambda size: size)


def as_stored(picture: Picture) -> Image.Image:
    """Turned back and tagged again, so that any loader turns it as it would the original."""
    image = Image.fromarray(picture.orientation.undo(np.asarray(picture.image)))
    if picture.orientation != UPRIGHT:
        exif = Image.Exif()
        tags = (tag for tag in range(2, 9) if from_exif(tag) == picture.orientation)
        exif[ExifTags.Base.Orientation] = next(tags)
        image.info["exif"] = exif.tobytes()
    return image
