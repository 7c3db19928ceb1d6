"""Frames by time, as robot-learning datasets ask for them."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from qwen_vl_safe import vision_process
from qwen_vl_safe.errors import InvalidElementError, RequestError
from qwen_vl_safe.job import Job
from qwen_vl_safe.loader import Item
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import Repair
from qwen_vl_safe.scope import OnRepair
from qwen_vl_safe.video import files
from qwen_vl_safe.video.clip import Clip


@dataclass(frozen=True)
class Frames:
    data: torch.Tensor  # uint8 TCHW at source size, in the order asked
    seconds: list[float]  # when each is really shown, counted from the video's first frame


def fetch_frames(
    video: Any,
    timestamps: Any,
    tolerance_s: float | None = None,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
) -> Frames:
    """The frame nearest to each time. One further off than ``tolerance_s`` is an error."""
    if tolerance_s is not None and not (isinstance(tolerance_s, Real) and float(tolerance_s) >= 0):
        raise RequestError(f"tolerance_s must be None or a number, 0 or more, not {tolerance_s!r}")
    times = _seconds(timestamps)

    def work(_: Item, job: Job) -> tuple[Clip, list[Repair]]:
        if not np.isfinite(times).all():
            raise InvalidElementError("a timestamp is not a finite number")
        return files.load_at_times(video, times, tolerance_s, job)

    loader = vision_process._loader(options=options, on_repair=on_repair)
    clip = loader.run_one(Item("video", {"video": video}), work)
    return Frames(clip.frames, clip.seconds)


def _seconds(timestamps: Any) -> list[float]:
    try:
        times = [float(time) for time in timestamps]
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"timestamps must be a sequence of seconds: {error}") from error
    if not times or isinstance(timestamps, str):
        raise RequestError("timestamps must be a sequence of seconds, with at least one in it")
    return times
