"""A loaded video, and the buffer that its frames are resized into."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qwen_vl_safe._image.resize import frame_resizer
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import check_output
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._video.metadata import VideoMetadata

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Timing:
    """When a video's sampled frames are shown. It is known before any of them is decoded."""

    metadata: VideoMetadata
    sample_fps: float
    seconds: list[float]  # when each frame is really shown
    evenly_timed: bool = True  # index / fps is close enough to that

    @classmethod
    def from_metadata(cls, metadata: VideoMetadata, sample_fps: float) -> Timing:
        seconds = [index / metadata["fps"] for index in metadata["frames_indices"]]
        return cls(metadata, sample_fps, seconds)

    @property
    def timed_indices(self) -> list[float]:
        """A processor's time is index / fps, so a fractional index can carry a real time."""
        if self.evenly_timed:
            return list(self.metadata["frames_indices"])
        return [time * self.metadata["fps"] for time in self.seconds]

    @property
    def times(self) -> tuple[float, ...]:
        """The seconds that a processor works out from ``timed_indices``, to the last bit."""
        return tuple(index / self.metadata["fps"] for index in self.timed_indices)

    def shape(self, size: Size, source_size: Size | None) -> Shape:
        frames = len(self.seconds)
        duration_s = frames / self.sample_fps
        return Shape(size, frames, duration_s, source_size, self.times, self.sample_fps)

    def clip(
        self,
        frames: torch.Tensor,
        source_size: Size | None,
        repaired_slots: frozenset[int] = frozenset(),
    ) -> Clip:
        return Clip(
            *(self.metadata, self.sample_fps, self.seconds, self.evenly_timed),
            frames=frames,
            source_size=source_size,
            repaired_slots=repaired_slots,
        )


@dataclass(frozen=True, kw_only=True)
class Clip(Timing):
    frames: torch.Tensor
    source_size: Size | None  # upright, before any resize; a placeholder has none
    repaired_slots: frozenset[int]

    @property
    def size(self) -> Size:
        return Size(*self.frames.shape[2:])


class Canvas:
    """The output, as frames x 3 x height x width. A slot is a frame's place in it."""

    def __init__(self, frames: int, size: Size, dtype: str, job: Job) -> None:
        check_output(frames, size, np.dtype(dtype).itemsize, job.options)
        self.array = np.empty((frames, 3, *size), dtype)
        self._options = job.options

    def paint(self, slots: list[int], pixels: Pixels) -> None:
        """Threads may paint different slots at once."""
        frame_resizer(self._options).resize_into(pixels, self.array[slots[0]])
        for slot in slots[1:]:
            self.array[slot] = self.array[slots[0]]

    def take(self, slots: list[int], pixels: Pixels) -> None:
        """Paints pixels that the caller gives up. A lone frame may be kept without a copy."""
        whole = pixels.transpose(2, 0, 1)[None]
        is_alike = (whole.shape, whole.dtype) == (self.array.shape, self.array.dtype)
        if is_alike and whole.flags.carray:
            self.array = whole
        else:
            self.paint(slots, pixels)

    def tensor(self) -> torch.Tensor:
        import torch

        return torch.from_numpy(self.array)
