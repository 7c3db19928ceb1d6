"""A content part, parsed once into a typed request. Nothing below reads the caller's dict."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from qwen_vl_safe._request.parts import Kind, frames_in, source_in, unwrap
from qwen_vl_safe.errors import InvalidElementError, RequestError

# A part with None removed and numbers parsed: what a replaced upstream function is called with.
Element = Mapping[str, Any]

DEFAULT_LIST_FPS = 2.0

_POSITIVE_KEYS = ("max_pixels", "resized_height", "resized_width")
_SIZE_KEYS = ("min_pixels", *_POSITIVE_KEYS)
_RATE_KEYS = ("sample_fps", "raw_fps")
_TIME_KEYS = ("video_start", "video_end")
_BUDGET_KEYS = ("total_pixels", "fps", "nframes", "min_frames", "max_frames")
_NUMBER_KEYS: dict[Kind, tuple[str, ...]] = {
    "image": _SIZE_KEYS,
    "video": _SIZE_KEYS + _RATE_KEYS + _TIME_KEYS + _BUDGET_KEYS,
}
# Infinity is a natural way to say "no bound"; elsewhere it would overflow the arithmetic.
_UNBOUNDED_KEYS = ("max_pixels", "total_pixels", *_TIME_KEYS)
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
    """Which frames of a video file to take. Times are seconds from its first frame."""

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
class FrameListRequest:
    frames: Sequence[Any]
    sizing: Sizing = Sizing()
    sample_fps: float = DEFAULT_LIST_FPS  # the list's own rate
    raw_fps: float = DEFAULT_LIST_FPS  # that of the video that it came from
    element: Element = field(default_factory=dict)


Request = ImageRequest | VideoFileRequest | FrameListRequest
_Settings = TypeVar("_Settings", Sizing, Sampling)


def parse(part: object, kind: Kind) -> Request:
    """The one place that tells an image, a video file and a frame list apart."""
    if not isinstance(part, Mapping):
        raise RequestError(f"expected a dict such as {{{kind!r}: ...}}, not {type(part).__name__}")
    source = source_in(part, kind)
    if source is None:
        raise InvalidElementError(f"the part has no {kind}; its keys are {list(part)}")
    element = {**_cleaned(part, kind), kind: source}
    sizing = _settings(Sizing, element, kind)
    if kind == "image":
        return ImageRequest(source, sizing)
    frames = frames_in(unwrap(source))
    if frames is None:
        return VideoFileRequest(source, sizing, _settings(Sampling, element, kind), element)
    sample_fps = element.get("sample_fps", DEFAULT_LIST_FPS)
    return FrameListRequest(frames, sizing, sample_fps, element.get("raw_fps", sample_fps), element)


def blank_request(part: Mapping[str, Any], kind: Kind) -> Request:
    """A request of this kind that has the part's sizes, and no media."""
    sizing = _settings(Sizing, _cleaned(part, kind), kind)
    return ImageRequest(None, sizing) if kind == "image" else FrameListRequest((), sizing)


def parse_sampling(part: Mapping[str, Any]) -> Sampling:
    return _settings(Sampling, _cleaned(part, "video"), "video")


def _settings(group: type[_Settings], element: Element, kind: Kind) -> _Settings:
    names = [each.name for each in fields(group) if each.name in _NUMBER_KEYS[kind]]
    return group(**{name: element.get(name) for name in names})


def _cleaned(part: Mapping[str, Any], kind: Kind) -> Element:
    element = {key: value for key, value in part.items() if value is not None}
    for key in _NUMBER_KEYS[kind]:
        if key in element:
            element[key] = _number(key, element[key])
    return element


def _number(key: str, value: Any) -> float:
    try:
        number = value if type(value) is int else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last: a longer tensor
        number = math.nan
    lowest = 0.0
    if key in _POSITIVE_KEYS + _RATE_KEYS:
        lowest = _SMALLEST
    elif key in _TIME_KEYS:
        lowest = -_LARGEST
    highest = math.inf if key in _UNBOUNDED_KEYS and isinstance(number, float) else _LARGEST
    if isinstance(value, bool) or not lowest <= number <= highest:
        wanted = {0.0: "a number, 0 or more", _SMALLEST: "a number above 0"}.get(lowest, "a number")
        raise InvalidElementError(f"{key} must be {wanted}, not {value!r:.60}")
    return number
