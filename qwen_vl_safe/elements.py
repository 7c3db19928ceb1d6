"""Conversations and content parts, in all the forms that people write them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from qwen_vl_safe.errors import InvalidElementError, RequestError

Kind = Literal["image", "video"]

_MEDIA_KEYS: dict[str, Kind] = {
    "image": "image",
    "image_url": "image",
    "video": "video",
    "video_url": "video",
}
_GENERIC_SOURCE_KEYS = ("path", "url", "base64", "bytes")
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


class Place(NamedTuple):
    conversation: int
    message: int
    part: int

    def __str__(self) -> str:
        return f"conversation {self.conversation}, message {self.message}, part {self.part}"


@dataclass(frozen=True)
class Request:
    """A part's source, and its other keys with None removed and numbers parsed."""

    kind: Kind
    source: Any
    element: dict[str, Any]


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OUS" and value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(
        value, (str, bytes, bytearray, memoryview)
    )


def as_batch(conversations: Any) -> tuple[list[Any], bool]:
    """A list of conversations, and whether only a single one was given."""
    if not is_sequence(conversations):
        raise RequestError(
            "conversations must be a list of messages or a list of such lists, "
            f"not {type(conversations).__name__}"
        )
    single = not any(is_sequence(entry) for entry in conversations)
    return ([conversations] if single else list(conversations)), single


def parts_of(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content")
    if isinstance(content, Mapping):
        return [content]
    return list(content) if content is not None and is_sequence(content) else []


def vision_parts(conversations: Any) -> Iterator[tuple[Place, Any]]:
    for number, conversation in enumerate(as_batch(conversations)[0]):
        if not is_sequence(conversation):
            raise InvalidElementError(f"conversation {number} is not a list of messages")
        for position, message in enumerate(conversation):
            if not isinstance(message, Mapping):
                raise InvalidElementError(
                    f"conversation {number}, message {position} is "
                    f"{type(message).__name__}, not a dict"
                )
            for index, part in enumerate(parts_of(message)):
                if kind_of(part):
                    yield Place(number, position, index), part


def kind_of(part: object) -> Kind | None:
    if not isinstance(part, Mapping):
        return None
    for key, kind in _MEDIA_KEYS.items():
        if part.get(key) is not None:
            return kind
    declared = part.get("type")
    return _MEDIA_KEYS.get(declared) if isinstance(declared, str) else None


def source_in(part: object, kind: Kind) -> Any:
    """The part's image or video as the caller gave it, or None."""
    if not isinstance(part, Mapping):
        return None
    keys = (kind, f"{kind}_url", *_GENERIC_SOURCE_KEYS)
    if part.get("bytes") is not None and all(part.get(key) is None for key in keys[:2]):
        return {"bytes": part["bytes"], "path": part.get("path")}
    return next((part[key] for key in keys if part.get(key) is not None), None)


def parse(part: object, kind: Kind) -> Request:
    if not isinstance(part, Mapping):
        raise RequestError(f"expected a dict such as {{{kind!r}: ...}}, not {type(part).__name__}")
    source = source_in(part, kind)
    if source is None:
        raise InvalidElementError(f"the part has no {kind}; its keys are {list(part)}")
    return Request(kind, source, {**settings_in(part, kind), kind: source})


def settings_in(part: Mapping[str, Any], kind: Kind) -> dict[str, Any]:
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


def frames_in(source: Any) -> Sequence[Any] | None:
    """A video source's frames, if it is a list, array or tensor of them rather than a file."""
    if is_sequence(source) or getattr(source, "ndim", None) == 4:
        frames: Sequence[Any] = source
        return frames
    return None
