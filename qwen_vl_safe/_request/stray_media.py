"""Finds an image or video in a place where no chat template would give it a slot."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from PIL import Image

_DATA_URIS = ("data:image/", "data:video/")
_MIME_KEYS = ("mime_type", "mimeType", "media_type")
# What a model wrote, or may write. An image's name in there is text.
_TEXT_KEYS = ("text", "thinking", "input", "arguments", "parameters", "function")
_AUDIO_TYPES = ("audio", "audio_url", "input_audio")


def holds_media(part: object, media_keys: Collection[str]) -> bool:
    """For a part that is not itself an image or video part. It looks to any depth."""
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
            elif _is_media_part(value, media_keys):
                return True
            elif _text(value.get("type")) not in _AUDIO_TYPES:
                waiting += (inner for key, inner in value.items() if key not in _TEXT_KEYS)
    return False


def _is_media_part(value: Mapping[str, Any], media_keys: Collection[str]) -> bool:
    declared = _text(value.get("type"))
    return (
        any(value.get(key) is not None for key in (*media_keys, "image_embeds"))
        or declared in (*media_keys, "input_image", "input_video")
        or any(_text(value.get(key)).startswith(("image/", "video/")) for key in _MIME_KEYS)
    )


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""
