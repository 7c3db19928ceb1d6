"""A content part, parsed once into a typed request. Nothing below reads the caller's dict."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qwen_vl_safe._request.kinds import KINDS, Kind
from qwen_vl_safe._request.parts import (
    frames_in,
    is_given,
    is_pair,
    is_timed_frames,
    kind_of,
    source_in,
    unwrap,
)
from qwen_vl_safe.errors import EmptyVideoError, InvalidElementError, RequestError
from qwen_vl_safe.repairs import Repair

# A part with None removed and numbers parsed: what a replaced upstream function is called with.
Element = Mapping[str, Any]

DEFAULT_LIST_FPS = 2.0

_NAMED_SIZE_KEYS = ("resized_height", "resized_width")
_COUNT_KEYS = ("fps", "nframes", "min_frames", "max_frames")
_VIDEO_RANGE, _AUDIO_RANGE = ("video_start", "video_end"), ("audio_start", "audio_end")
_TIME_KEYS = (*_VIDEO_RANGE, *_AUDIO_RANGE)
_RATE_KEYS = ("sample_fps", "raw_fps")
_POSITIVE_KEYS = ("max_pixels", "resized_height", "resized_width", *_RATE_KEYS)
# Upstream takes any number below 0 here, such as -1 for "unset", as the least there can be.
_MAY_BE_NEGATIVE = ("min_pixels", "total_pixels", "fps", "min_frames", *_TIME_KEYS)
# Infinity is a natural way to say "no bound"; elsewhere it would overflow the arithmetic.
_MAY_BE_INFINITE = ("max_pixels", "total_pixels", "fps", *_TIME_KEYS)
_LARGEST, _SMALLEST = 1e15, 1e-9


@dataclass(frozen=True)
class Sizing:
    """How large the output may be. None leaves a bound to the defaults."""

    min_pixels: float | None = None
    max_pixels: float | None = None
    total_pixels: float | None = None
    resized_height: float | None = None
    resized_width: float | None = None

    @property
    def named_size(self) -> tuple[float, float] | None:
        """The height and width, which count only if both are given."""
        if self.resized_height is None or self.resized_width is None:
            return None
        return self.resized_height, self.resized_width


@dataclass(frozen=True)
class Sampling:
    """Which frames of a video file or a folder to take. Times are seconds from its first frame."""

    fps: float | None = None
    nframes: float | None = None
    min_frames: float | None = None
    max_frames: float | None = None
    video_start: float | None = None
    video_end: float | None = None


@dataclass(frozen=True)
class ImageRequest:
    source: Any
    sizing: Sizing = Sizing()


@dataclass(frozen=True)
class VideoFileRequest:
    source: Any
    sizing: Sizing = Sizing()
    sampling: Sampling = Sampling()
    element: Element = field(default_factory=dict)


@dataclass(frozen=True)
class FolderSample:
    """Which of a folder's frames a list holds."""

    positions: tuple[int, ...]
    total: int  # frames in the time range
    sample_fps: float
    repairs: tuple[Repair, ...]


@dataclass(frozen=True)
class FrameListRequest:
    frames: Sequence[Any]
    sizing: Sizing = Sizing()
    sample_fps: float = DEFAULT_LIST_FPS  # the list's own rate
    raw_fps: float = DEFAULT_LIST_FPS  # that of the video that it came from
    element: Element = field(default_factory=dict)
    sample: FolderSample | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class DecodedVideoRequest(FrameListRequest):
    """A ``(video, metadata)`` pair, whose frames are one array and whose metadata has the times."""

    metadata: Mapping[str, Any] = field(default_factory=dict)
    is_sized: bool = True  # False if the frames are at source size, and no budget has been applied


@dataclass(frozen=True)
class AudioRequest:
    source: Any
    start_s: float = 0.0
    end_s: float | None = None
    picture: VideoFileRequest | FrameListRequest | None = None  # if it is the sound of a video


Request = ImageRequest | VideoFileRequest | FrameListRequest


def parse(part: object, kind: Kind) -> Request:
    """The one place that tells an image, a video file and a frame list apart."""
    if not isinstance(part, Mapping):
        raise RequestError(f"expected a dict such as {{{kind!r}: ...}}, not {type(part).__name__}")
    source = source_in(part, kind)
    if source is None:
        raise InvalidElementError(f"the part has no {kind}; its keys are {list(part)}")
    if kind == "image" and is_given(part.get("video")):
        raise InvalidElementError("the part has both an image and a video; give each its own part")
    element = {key: value for key, value in part.items() if value is not None} | {kind: source}
    sizing = _sizing(element, kind)
    if kind == "image":
        return ImageRequest(source, sizing)
    if is_pair(pair := unwrap(source)):
        return _decoded_video_request(pair[0], pair[1], sizing, element)
    if is_timed_frames(timed := unwrap(source)):
        request = _decoded_video_request(timed.data, _metadata_of(timed), sizing, element)
        return replace(request, is_sized=False)
    if (frames := frames_in(unwrap(source))) is not None:
        return frame_list_request(frames, sizing, element)
    sampling = Sampling(**_numbers(element, [*_count_keys(element), *_VIDEO_RANGE]))
    return VideoFileRequest(source, sizing, sampling, _with_numbers(element, sizing, sampling))


def parse_audio(part: object) -> AudioRequest:
    """An audio part, or a video part whose sound is wanted."""
    if not isinstance(part, Mapping):
        raise RequestError(f"expected a dict such as {{'audio': ...}}, not {type(part).__name__}")
    picture = parse(part, "video") if kind_of(part) == "video" else None
    assert not isinstance(picture, ImageRequest)
    if (source := source_in(part, "audio")) is None:
        raise InvalidElementError(f"the part has no audio; its keys are {list(part)}")
    start, end = map(_numbers(part, keys := _VIDEO_RANGE if picture else _AUDIO_RANGE).get, keys)
    start = max(0.0, start or 0.0)
    if end is not None and end <= start:
        raise EmptyVideoError(f"there is no sound from {start:g} s to {end:g} s")
    return AudioRequest(source, start, end, picture)


def frame_list_request(frames: Sequence[Any], sizing: Sizing, element: Element) -> FrameListRequest:
    rates = _numbers(element, _RATE_KEYS)
    sample_fps = rates.get("sample_fps", DEFAULT_LIST_FPS)
    raw_fps = rates.get("raw_fps", sample_fps)
    return FrameListRequest(frames, sizing, sample_fps, raw_fps, _with_numbers(element, sizing))


def _decoded_video_request(
    frames: Sequence[Any], given: Mapping[str, Any], sizing: Sizing, element: Element
) -> DecodedVideoRequest:
    try:
        fps, total = float(given["fps"]), float(given["total_num_frames"])
        indices = [
            each if isinstance(each, int) else float(each) for each in given["frames_indices"]
        ]
    except (KeyError, TypeError, ValueError):
        fps, total, indices = math.nan, math.nan, []
    if not (0 < fps < math.inf and 0 < total < math.inf and all(map(math.isfinite, indices))):
        raise InvalidElementError(
            "a pair's metadata needs fps, frames_indices and total_num_frames, as fetch_video gives"
        )
    if len(indices) != len(frames):
        raise InvalidElementError(
            f"the video has {len(frames)} frames, and its metadata has {len(indices)} indices"
        )
    metadata = {**given, "fps": fps, "frames_indices": indices}
    sample_fps, element = len(frames) / total * fps, _with_numbers(element, sizing)
    return DecodedVideoRequest(frames, sizing, sample_fps, fps, element, metadata)


def _metadata_of(frames: Any) -> dict[str, Any]:
    """Metadata from which a processor works out these frames' times, and their mean rate."""
    try:
        seconds = [float(each) for each in frames.seconds]
    except (TypeError, ValueError):
        seconds = [math.nan]
    if len(seconds) != len(frames.data) or not all(map(math.isfinite, seconds)):
        raise InvalidElementError("Frames needs a finite time in seconds for each of its frames")
    span_s = max(seconds, default=0) - min(seconds, default=0)
    fps = (len(seconds) - 1) / span_s if span_s else DEFAULT_LIST_FPS
    indices = [time * fps for time in seconds]
    return {"fps": fps, "frames_indices": indices, "total_num_frames": len(seconds) or 1}


def blank_request(part: Mapping[str, Any], kind: Kind) -> Request:
    """A request of this kind that has the part's sizes, and no media."""
    sizing = _sizing(part, kind)
    return ImageRequest(None, sizing) if kind == "image" else FrameListRequest((), sizing)


def parse_count(part: Mapping[str, Any]) -> Sampling:
    return Sampling(**_numbers(part, _count_keys(part)))


def parse_time_range(part: Mapping[str, Any]) -> Sampling:
    return Sampling(**_numbers(part, _VIDEO_RANGE))


def _sizing(part: Mapping[str, Any], kind: Kind) -> Sizing:
    """The part's size keys. Like upstream, it ignores unused ones, even if their values are bad."""
    if all(part.get(key) is not None for key in _NAMED_SIZE_KEYS):
        return Sizing(**_numbers(part, _NAMED_SIZE_KEYS))
    return Sizing(**_numbers(part, KINDS[kind].budget_keys))


def _count_keys(part: Mapping[str, Any]) -> Sequence[str]:
    return _COUNT_KEYS if part.get("nframes") is None else ("fps", "nframes")


def _with_numbers(element: Element, *groups: Sizing | Sampling) -> Element:
    parsed = {key: value for group in groups for key, value in vars(group).items()}
    return {**element, **{key: value for key, value in parsed.items() if value is not None}}


def _numbers(part: Mapping[str, Any], keys: Sequence[str]) -> dict[str, float]:
    return {key: _number(key, part[key]) for key in keys if part.get(key) is not None}


def _number(key: str, value: Any) -> float:
    try:
        number = value if type(value) is int else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last: a longer tensor
        number = math.nan
    lowest, wanted = 0.0, "a number, 0 or more"
    if key in _POSITIVE_KEYS:
        lowest, wanted = _SMALLEST, "a number above 0"
    elif key in _MAY_BE_NEGATIVE:
        lowest, wanted = -_LARGEST, "a number"
    highest = math.inf if key in _MAY_BE_INFINITE and isinstance(number, float) else _LARGEST
    if isinstance(value, bool) or not lowest <= number <= highest:
        raise InvalidElementError(f"{key} must be {wanted}, not {_shown(value)}")
    return number if key in _TIME_KEYS else max(number, 0)


def _shown(value: object) -> str:
    too_long = isinstance(value, int) and abs(value) > _LARGEST  # Python may refuse to print it
    return "one so large" if too_long else reprlib.repr(value)
