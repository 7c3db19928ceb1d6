"""Fills a frame list's lost frames and rows from their nearest intact neighbours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qwen_vl_safe._images.decode import Picture
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.orientation import Orientation
from qwen_vl_safe._sources.describe import describe
from qwen_vl_safe._video.clip import Canvas
from qwen_vl_safe._video.timeline import nearest_in
from qwen_vl_safe.errors import (
    DecodeError,
    MediaError,
    cause_of,
)
from qwen_vl_safe.repairs import Repair, refuse_past

_FILTER_REACH = 4  # source rows over which two bicubic resizes smear the edge of a loss


@dataclass(frozen=True)
class Cut:
    orientation: Orientation
    lost_rows: float
    lost: float
    damage: str


def cut_of(picture: Picture, output: Size) -> Cut:
    salvage = picture.salvage
    assert salvage is not None
    rows = picture.orientation.size(Size(picture.image.height, picture.image.width)).height
    margin = _FILTER_REACH / min(rows, *output) if salvage.lost_rows else 0.0
    lost_rows = min(1.0, salvage.lost_rows + margin)
    return Cut(picture.orientation, lost_rows, salvage.lost, picture.damage)


def _failure_text(frames: Sequence[Any], failures: dict[int, MediaError]) -> str:
    first = min(failures)
    return (
        f"{len(failures)} of {len(frames)} frames are missing or unreadable "
        f"(frame {first}, {describe(frames[first])}: {cause_of(failures[first])})"
    )


def refuse_if_too_few(frames: Sequence[Any], failures: dict[int, MediaError], job: Job) -> None:
    if failures:
        try:
            share = len(failures) / len(frames)
            refuse_past(job.options.max_damage, share, _failure_text(frames, failures))
        except DecodeError as error:
            raise error from failures[min(failures)]


def replacement_repairs(frames: Sequence[Any], failures: dict[int, MediaError]) -> list[Repair]:
    if not failures:
        return []
    detail = f"{_failure_text(frames, failures)}; their nearest good frames stand in"
    return [Repair("frames_replaced", describe(frames), detail, len(failures) / len(frames))]


def conceal(
    canvas: Canvas, frames: Sequence[Any], failures: dict[int, MediaError], cuts: dict[int, Cut]
) -> list[Repair]:
    decoded = [position for position in range(len(frames)) if position not in failures]
    intact = [position for position in decoded if position not in cuts]
    donors = np.array(intact or decoded)

    def nearest(position: int) -> int:
        return int(donors[nearest_in(donors, np.array(position))])

    repairs = []
    for position, cut in sorted(cuts.items()):
        detail = f"frame {position}: {cut.damage}"
        if intact and cut.lost_rows:
            region = _lost_region(cut, Size(*canvas.array.shape[2:]))
            canvas.array[position][region] = canvas.array[nearest(position)][region]
            detail += f"; they are taken from frame {nearest(position)}"
        repairs.append(Repair("truncated", describe(frames[position]), detail, cut.lost))
    for position in failures:
        canvas.array[position] = canvas.array[nearest(position)]
    return repairs + replacement_repairs(frames, failures)


def _lost_region(cut: Cut, size: Size) -> tuple[slice, ...]:
    """Where the last stored rows lie in the upright output."""
    transpose, flip_rows, flip_columns = cut.orientation
    length = math.ceil(cut.lost_rows * (size.width if transpose else size.height))
    band = slice(length) if (flip_columns if transpose else flip_rows) else slice(-length, None)
    return (slice(None), slice(None), band) if transpose else (slice(None), band)
