"""LeRobot 0.4 and later."""

from __future__ import annotations

import functools
import importlib
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._frameworks.access import Reads
from qwen_vl_safe._frameworks.hooks import Call, Hook, guard
from qwen_vl_safe._frameworks.sources import local_path
from qwen_vl_safe.errors import InvalidElementError
from qwen_vl_safe.options import Options

if TYPE_CHECKING:
    from qwen_vl_safe._loader.open_video import Frames
    from qwen_vl_safe._request.job import Job, Rendering
    from qwen_vl_safe.repairs import Repair

_MODULE = "lerobot.datasets.video_utils"
_NEEDED = ("video_path", "timestamps", "tolerance_s", "backend")
_VIDEO = Reads("video_path", "video", by_fsspec=True)
_TORCHCODEC_TURNS_FROM = (0, 11)
_FLOAT32_STEP_IN_ULPS = 2**29  # a Python float has 29 more bits
_DECODERS = ("torchcodec", "pyav", "video_reader")


def _decode_video_frames(call: Call) -> Any:
    path = local_path(call["video_path"])
    # A depth video holds 12-bit distances, not colours.
    if path is None or call["is_depth"] or call["backend"] not in (None, *_DECODERS):
        return call()
    if not call.sets_only(*_NEEDED, "return_uint8", "is_depth"):
        return call()
    times = [float(time) for time in call["timestamps"]]
    if not times:
        return call()
    # LeRobot stores times as float32, and 0.4 compares them so. From 1,024 s on, the step between
    # two such numbers is more than its default tolerance.
    tolerance_s = call["tolerance_s"] + math.ulp(max(0.0, *times)) * _FLOAT32_STEP_IN_ULPS
    frames = _frames_at(path, times, tolerance_s, call["backend"]).data
    if call["return_uint8"]:
        return frames
    import numpy as np
    import torch

    return torch.from_numpy(np.divide(frames.numpy(), 255, dtype=np.float32))  # in one pass


def _frames_at(path: str, times: list[float], tolerance_s: float, decoder: str | None) -> Frames:
    from qwen_vl_safe._frameworks.media import GreyVideo, load_item
    from qwen_vl_safe._loader.open_video import open_video, read_at_times

    def load(job: Job, repairs: list[Repair]) -> Frames:
        try:
            return read_at_times(path, times, tolerance_s, job, repairs)
        except InvalidElementError as error:
            raise _timestamp_error()(str(error)) from None

    def placeholder() -> Frames:
        """Grey frames of the video's size.

        A file that cannot be opened has no size, so it raises.
        """
        with open_video(path, options=Options(max_damage=1.0)) as video:
            return GreyVideo(video.height, video.width).read([0] * len(times))

    return load_item("video", path, load, placeholder, _rendering(decoder))


@functools.cache
def _rendering(decoder: str | None) -> Rendering:
    from qwen_vl_safe._frameworks.media import release_of, rendering_of

    decoder = decoder or ("torchcodec" if release_of("torchcodec") else "pyav")
    # A policy needs the shape that its dataset declares, so we turn frames only as LeRobot does.
    turns = decoder == "torchcodec" and not () < release_of("torchcodec") < _TORCHCODEC_TURNS_FROM
    return replace(rendering_of(decoder), upright=turns)


@functools.cache
def _timestamp_error() -> type[Exception]:
    """An error that is both ours and LeRobot's, so that code which catches either still works."""
    bases = (InvalidElementError, importlib.import_module(_MODULE).FrameTimestampError)
    return type("FrameTimestampError", bases, {"__module__": __name__})


def __getattr__(name: str) -> type[Exception]:
    """Finds the error's class by name, which is how a DataLoader worker sends it."""
    if name == "FrameTimestampError":
        return _timestamp_error()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


HOOKS = (
    Hook(
        _MODULE,
        "decode_video_frames",
        _NEEDED,
        _decode_video_frames,
        uses=("FrameTimestampError",),
        reads=_VIDEO,
    ),
    guard(_MODULE, "decode_video_frames_torchcodec", _VIDEO),  # a streaming dataset calls it
)
