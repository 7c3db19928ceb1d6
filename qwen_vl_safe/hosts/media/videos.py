"""Opens a video so that its frames look as the host's own decoder would give them."""

from __future__ import annotations

import functools
import importlib.metadata
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

import av
import torch

from qwen_vl_safe._images.salvage import NEUTRAL_GREY
from qwen_vl_safe._request.job import Rendering
from qwen_vl_safe._video.backends.pyav.versions import LENIENT_TAGS
from qwen_vl_safe.errors import is_machine_fault
from qwen_vl_safe.hosts.media.items import PLACEHOLDER_SIDE, load_item
from qwen_vl_safe.training.frames import Frames, Video, open_video

_Value = TypeVar("_Value")

BARE_PYAV = Rendering(upright=False, pyavs_own_colours=True)
_TORCHCODEC_TURNS_FROM = (0, 11)


class GreyVideo(NamedTuple):
    """The placeholder for a video. It has frames enough for a host that asks for a fixed number."""

    height: int = PLACEHOLDER_SIDE
    width: int = PLACEHOLDER_SIDE
    num_frames: int = 64
    fps: float = 32.0
    duration_s: float = 2.0

    def read(self, indices: Sequence[int]) -> Frames:
        shape = (len(indices), 3, self.height, self.width)
        data = torch.full(shape, NEUTRAL_GREY, dtype=torch.uint8)
        return Frames(data, [index / self.fps for index in indices], list(indices))

    def close(self) -> None:
        pass


AnyVideo = Video | GreyVideo


class Header(NamedTuple):
    """The fields of a PyAV stream from which hosts work out their sampling."""

    frames: int  # 0 if the container does not say
    duration: int | Fraction | None  # in units of time_base
    time_base: Fraction
    average_rate: Fraction
    is_one_of_several: bool = False  # PyAV's users then take the first video stream; we, the best


def load_video(source: str, use: Callable[[AnyVideo], _Value], decoder: str) -> _Value:
    """What ``use`` makes of the open video. ``decoder`` is the one that the host would use."""

    def load(*_: object) -> _Value:
        with open_video(source) as video:
            return use(video)

    return load_item("video", source, load, lambda: use(GreyVideo()), rendering_of(decoder))


@functools.cache
def rendering_of(decoder: str) -> Rendering:
    if decoder in ("pyav", "torchvision", "video_reader"):
        return BARE_PYAV
    if decoder == "torchcodec" and (release := release_of("torchcodec")):
        return Rendering(upright=release >= _TORCHCODEC_TURNS_FROM)
    return Rendering()


@functools.cache
def release_of(distribution: str) -> tuple[int, ...]:
    """Its major and minor version, or nothing if it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version(distribution))[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def header_of(video: AnyVideo, path: str) -> Header:
    """What PyAV would tell the host, unless the frames that are really there contradict it."""
    claimed = _claimed_header(path) if isinstance(video, Video) else None
    if claimed is not None:
        agrees = claimed.frames == video.num_frames and claimed.duration
        if agrees or claimed.frames == 0 or claimed.is_one_of_several:
            return claimed
    return Header(video.num_frames, Fraction(video.duration_s), Fraction(1), Fraction(video.fps))


def _claimed_header(path: str) -> Header | None:
    try:
        with open(path, "rb") as file, av.open(file, "r", **LENIENT_TAGS) as container:
            rated = [stream for stream in container.streams.video if stream.average_rate]
            if rated:  # cover art has no rate
                first = rated[0]
                base, rate = Fraction(first.time_base or 1), Fraction(first.average_rate or 1)
                return Header(first.frames, first.duration, base, rate, len(rated) > 1)
    except (av.FFmpegError, OSError) as error:  # then another backend has opened the video
        if is_machine_fault(error):
            raise
    return None
