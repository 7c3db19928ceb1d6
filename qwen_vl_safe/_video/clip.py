"""A loaded video, and the buffer that its frames are resized into."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import check_output
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._resize.resizer import resize_into
from qwen_vl_safe._resize.scratch import Scratch
from qwen_vl_safe._video.metadata import VideoMetadata
from qwen_vl_safe._video.paging import Pager


@dataclass(frozen=True)
class Clip:
    frames: torch.Tensor
    metadata: VideoMetadata
    sample_fps: float
    seconds: list[float]  # when each frame is really shown
    evenly_timed: bool = True  # index / fps is close enough to that
    repaired_slots: frozenset[int] = frozenset()

    @property
    def size(self) -> Size:
        return Size(*self.frames.shape[2:])


class Canvas:
    def __init__(self, frames: int, size: Size, dtype: str, job: Job) -> None:
        check_output(frames, size, np.dtype(dtype).itemsize, job.options)
        self.array = np.empty((frames, 3, *size), dtype)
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
