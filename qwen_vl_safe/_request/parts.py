"""Conversations and content parts, in all the forms that people write them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from qwen_vl_safe._request.kinds import KINDS, VISION_KINDS, Kind
from qwen_vl_safe.errors import InvalidElementError, RequestError

_MEDIA_KEYS = {key: kind for kind, facts in VISION_KINDS.items() for key in facts.part_keys}
_DEEPEST_WRAPPING = 32
_JPEG_SEQUENCE = "data:video/jpeg;base64,"  # vLLM's form: the frames follow, with commas between
_GENERIC_SOURCE_KEYS = ("path", "url", "base64", "bytes")
_DATA_URIS = ("data:image/", "data:video/")
_MIME_KEYS = ("mime_type", "mimeType", "media_type")
# What a model wrote, or may write. An image's name in there is text.
_TEXT_KEYS = ("text", "thinking", "input", "arguments", "parameters", "function")
_AUDIO_TYPES = KINDS["audio"].part_keys


class Place(NamedTuple):
    conversation: int
    message: int
    part: int

    def __str__(self) -> str:
        return f"conversation {self.conversation}, message {self.message}, part {self.part}"


def is_sequence(value: object) -> bool:
    if type(value) in (list, dict, str):  # asking an abstract class takes ten times as long
        return type(value) is list
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OUS" and value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(
        value, (str, bytes, bytearray, memoryview)
    )


def is_pair(value: object) -> bool:
    """Whether it is ``(video, metadata)``, as ``fetch_video`` gives."""
    if not (isinstance(value, (tuple, list)) and len(value) == 2):
        return False
    return getattr(value[0], "ndim", None) == 4 and isinstance(value[1], Mapping)


def is_timed_frames(value: object) -> bool:
    """Whether it is a ``Frames``, as ``fetch_frames`` and an open video give."""
    return hasattr(value, "seconds") and getattr(getattr(value, "data", None), "ndim", None) == 4


def is_given(source: Any) -> bool:
    """Whether a value names something. Tables fill an unused column with "" or an empty list."""
    is_empty = (isinstance(source, str) or is_sequence(source)) and len(source) == 0
    return source is not None and not is_empty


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
    for place, part in placed_parts(conversations):
        if kind_of(part):
            yield place, part
        elif holds_media(part):
            raise InvalidElementError(
                f"{place} holds an image or video where a chat template would not see it; "
                'give each its own part, such as {"type": "image", "image": ...}'
            )


def placed_parts(conversations: Any) -> Iterator[tuple[Place, Any]]:
    for number, conversation in enumerate(as_batch(conversations)[0]):
        if not is_sequence(conversation):
            raise InvalidElementError(f"conversation {number} is not a list of messages")
        for position, message in enumerate(conversation):
            if not isinstance(message, Mapping):
                raise InvalidElementError(
                    f"conversation {number}, message {position} is "
                    f"{type(message).__name__}, not a dict"
                )
            for index, part in enumerate(parts_of(message) or [message.get("content")]):
                yield Place(number, position, index), part


def kind_of(part: object) -> Kind | None:
    """Whether the part is an image or a video; None otherwise. Sound is loaded only on request."""
    if not isinstance(part, (dict, Mapping)):  # the former is far quicker to ask
        return None
    for key, kind in _MEDIA_KEYS.items():
        if part.get(key) is not None:
            return kind
    declared = part.get("type")
    return _MEDIA_KEYS.get(declared) if isinstance(declared, str) else None


def is_audio_part(part: object) -> bool:
    return isinstance(part, Mapping) and any(
        part.get(key) is not None or part.get("type") == key for key in _AUDIO_TYPES
    )


def source_in(part: object, kind: Kind) -> Any:
    """The part's source as the caller gave it, or None. A video is the source of its own sound."""
    if not isinstance(part, Mapping):
        return None
    if kind == "audio" and kind_of(part) == "video":
        return source_in(part, "video")
    if kind == "audio" and part.get("audio") is None:
        openais = part.get("input_audio")
        if isinstance(openais, Mapping) and isinstance(data := openais.get("data"), str):
            return data if ":" in data[:8] else f"data:audio/*;base64,{data}"
    own_keys = KINDS[kind].part_keys
    keys = (*own_keys, *_GENERIC_SOURCE_KEYS)
    if part.get("bytes") is not None and all(part.get(key) is None for key in own_keys):
        return {"bytes": part["bytes"], "path": part.get("path")}
    return next((part[key] for key in keys if part.get(key) is not None), None)


def unwrap(source: Any) -> Any:
    """The string, bytes or object inside a dict, a Path or a Hugging Face ``datasets`` video."""
    if type(source) is str:
        return source
    for _ in range(_DEEPEST_WRAPPING):  # what is left after that is refused as no source
        source = getattr(source, "_hf_encoded", source)
        if not isinstance(source, Mapping):
            break
        keys = ("bytes", "url", "path", "base64", "video", "image", "audio")
        if (inner := next((source[k] for k in keys if source.get(k) is not None), None)) is None:
            break
        source = inner
    return os.fsdecode(source) if isinstance(source, os.PathLike) else source


def frames_in(source: Any) -> Sequence[Any] | None:
    """A video source's frames, if it is a list, array or tensor of them rather than a file."""
    if isinstance(source, str) and source.startswith(_JPEG_SEQUENCE):
        payloads = source.removeprefix(_JPEG_SEQUENCE).split(",")
        return [f"data:image/jpeg;base64,{payload}" for payload in payloads if payload.strip()]
    if is_timed_frames(source):
        source = source.data
    if is_sequence(source) or getattr(source, "ndim", None) == 4:
        frames: Sequence[Any] = source[0] if is_pair(source) else source
        return frames
    return None


def holds_media(part: object) -> bool:
    """Whether media lies, at any depth, in a part to which no chat template would give a slot."""
    if type(part) is str or (type(part) is dict and _is_plain_text(part)):
        return False
    waiting, seen = [part], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            if value is not part and value.startswith(_DATA_URIS):
                return True
        elif isinstance(value, Image.Image) or getattr(value, "ndim", 0) in (3, 4):
            return True
        elif isinstance(value, (Mapping, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            if not isinstance(value, Mapping):
                waiting += value
            elif _is_media_part(value):
                return True
            elif _text(value.get("type")) not in _AUDIO_TYPES:
                waiting += (inner for key, inner in value.items() if key not in _TEXT_KEYS)
    return False


def _is_plain_text(part: dict[str, object]) -> bool:
    return len(part) == 2 and "text" in part and _text(part.get("type")) == "text"


def _is_media_part(value: Mapping[str, Any]) -> bool:
    declared = _text(value.get("type"))
    return (
        any(value.get(key) is not None for key in (*_MEDIA_KEYS, "image_embeds"))
        or declared in (*_MEDIA_KEYS, "input_image", "input_video")
        or any(_text(value.get(key)).startswith(("image/", "video/")) for key in _MIME_KEYS)
    )


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""
