"""The times of the frames that callers hold, for a processor that is given the frames alone.

A tensor is known by its identity, for as long as it lives. What is made from it, such as a slice,
is another tensor, whose times nobody knows.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

from qwen_vl_safe._runtime.tensors import is_tensor
from qwen_vl_safe._video.clip import Clip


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


_times: dict[int, Times] = {}  # by the tensor's id


def remember(clip: Clip, source: str) -> None:
    fps, total = clip.metadata["fps"], clip.metadata["total_num_frames"]
    weakref.finalize(clip.frames, _times.pop, id(clip.frames), None)
    _times[id(clip.frames)] = Times(source, fps, tuple(clip.timed_indices), total, clip.sample_fps)


def times_of(video: object) -> Times | None:
    if not is_tensor(video) or id(video) not in _times:
        return None
    times = _times[id(video)]
    return times if video.ndim == 4 and len(video) == len(times.indices) else None
