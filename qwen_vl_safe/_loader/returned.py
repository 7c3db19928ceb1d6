"""The times of the frames that callers hold, for a processor that is given the frames alone.

A tensor is known by its identity, for as long as it lives. Meanwhile a copy is known by its shape
and a grid of each frame's pixels, in whatever order its frames come: Video-R1 rewards a model for
doing better on a video than on its shuffled copy, so both must be laid on the same times. Anything
else that is made from it, such as a slice, has times that nobody knows.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, NamedTuple

from qwen_vl_safe._runtime.tensors import is_tensor
from qwen_vl_safe._runtime.threads import serial_torch
from qwen_vl_safe._video.clip import Clip

if TYPE_CHECKING:
    import torch

_GRID_SIDE = 16
_Look = tuple[tuple[int, ...], list[int]]  # a shape, and the sorted hashes of the frames' grids


class Times(NamedTuple):
    source: str
    fps: float
    indices: tuple[float, ...]
    total_num_frames: float
    sample_fps: float

    def metadata(self) -> dict[str, object]:
        indices = list(self.indices)
        return {
            "fps": self.fps,
            "frames_indices": indices,
            "total_num_frames": self.total_num_frames,
        }


class _Returned(NamedTuple):
    times: Times
    look: _Look


_returned: dict[int, _Returned] = {}  # by the tensor's id


def remember(clip: Clip, source: str) -> None:
    fps, total = clip.metadata["fps"], clip.metadata["total_num_frames"]
    times = Times(source, fps, tuple(clip.timed_indices), total, clip.sample_fps)
    weakref.finalize(clip.frames, _returned.pop, id(clip.frames), None)
    _returned[id(clip.frames)] = _Returned(times, _look_of(clip.frames))


def times_of(video: object) -> Times | None:
    if not is_tensor(video) or video.ndim != 4:
        return None
    own = _returned.get(id(video))
    if own is not None:
        return own.times if len(video) == len(own.times.indices) else None
    look = _look_of(video)
    originals = [each.times for each in _returned.copy().values() if each.look == look]
    timings = {times._replace(source="") for times in originals}
    return originals[0] if len(timings) == 1 else None


def _look_of(video: torch.Tensor) -> _Look:
    row_step, column_step = (side // _GRID_SIDE + 1 for side in video.shape[2:])
    with serial_torch():
        grids = video.detach()[..., ::row_step, ::column_step].cpu().float().numpy()
    return tuple(video.shape), sorted(hash(grid.tobytes()) for grid in grids)
