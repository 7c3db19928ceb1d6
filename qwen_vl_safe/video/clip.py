"""A loaded video, and the buffer that its frames are resized into."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from qwen_vl_safe import geometry
from qwen_vl_safe.errors import LimitError
from qwen_vl_safe.geometry import Element, Size
from qwen_vl_safe.job import Job
from qwen_vl_safe.limits import check_output
from qwen_vl_safe.orientation import Pixels
from qwen_vl_safe.resampling.resizer import resize_into
from qwen_vl_safe.resampling.scratch import Scratch
from qwen_vl_safe.video.paging import Pager

_logger = logging.getLogger("qwen_vl_safe")


@dataclass(frozen=True)
class Clip:
    frames: torch.Tensor
    metadata: dict[str, Any]  # only the keys that transformers accepts
    sample_fps: float
    seconds: list[float]  # when each frame is really shown
    evenly_timed: bool = True  # index / fps is close enough to that
    repaired_slots: frozenset[int] = frozenset()


class Shape(NamedTuple):
    """What loading a video would give, found without loading it."""

    frames: int
    size: Size
    duration: float


def video_target(element: Element, source: Size, frames: int, job: Job) -> Size:
    size = geometry.video_size(job.rules, element, source, job.factor, frames)
    check_output(frames, size, np.dtype(job.options.dtype).itemsize, job.options)
    return size


def warn_of_overrun(element: Element, clip: Clip, source: str, job: Job) -> None:
    frames, _, height, width = clip.frames.shape
    if geometry.overruns_total(job.rules, element, Size(height, width), job.factor, frames):
        _logger.warning(
            "%s: %d frames of %dx%d pass total_pixels, because min_pixels outranks it; "
            "lower min_pixels or the number of frames",
            *(source, frames, width, height),
        )


class Canvas:
    def __init__(self, frames: int, size: Size, dtype: str, job: Job) -> None:
        check_output(frames, size, np.dtype(dtype).itemsize, job.options)
        try:
            self.array = np.empty((frames, 3, *size), dtype)
        except MemoryError as error:
            raise LimitError(f"there is not enough memory for the output: {error}") from error
        self._pager, self._scratch = Pager(self.array), Scratch()
        self._exact = job.options.resize == "exact"

    def paint(self, slots: list[int], pixels: Pixels) -> None:
        for slot in slots:
            self._pager.fault_in(slot)
        resize_into(pixels, self.array[slots[0]], self._exact, self._scratch)
        for slot in slots[1:]:
            self.array[slot] = self.array[slots[0]]

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.array)
