"""Size and sampling keywords of a call, which are defaults for its parts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from qwen_vl_safe._request.parts import Kind
from qwen_vl_safe._request.requests import Sampling, Sizing, parse
from qwen_vl_safe.errors import InvalidElementError, RequestError

Defaults = dict[Kind, dict[str, Any]]

GROUPS: dict[Kind, str] = {"image": "images_kwargs", "video": "videos_kwargs"}
CAP_KEYS = ("cap_pixels_per_frame", "max_video_tokens")  # for a processor that decides sizes

_NAMED_SIZE = ("resized_height", "resized_width")
_IMAGE_KEYS = ("min_pixels", "max_pixels", *_NAMED_SIZE, "size")
_VIDEO_KEYS = (
    *(each.name for each in (*fields(Sizing), *fields(Sampling))),
    *("sample_fps", "raw_fps", "size", "num_frames", *CAP_KEYS),
)
_KEYS: dict[Kind, tuple[str, ...]] = {"image": _IMAGE_KEYS, "video": _VIDEO_KEYS}
_BOUNDS = (("min_pixels", "max_pixels"), ("min_frames", "max_frames"))
# A default is left out if the part has one of the keys that it would clash with or outrank.
_YIELDS_TO = {
    "fps": ("nframes",),
    "nframes": ("fps",),
    **dict.fromkeys(_NAMED_SIZE, ("min_pixels", "max_pixels", "total_pixels", *_NAMED_SIZE)),
}


def split_defaults(keywords: Mapping[str, Any]) -> tuple[Defaults, dict[str, Any]]:
    """Each kind's defaults, and the other keywords. Those in a kind's group are for it alone."""
    defaults: Defaults = {}
    rest = _without(keywords, _VIDEO_KEYS)
    for kind, group in GROUPS.items():
        grouped = keywords.get(group) or {}
        given = {
            "nframes" if key == "num_frames" else key: value  # transformers' name for it
            for key, value in (*keywords.items(), *grouped.items())
            if key in _KEYS[kind] and value is not None and (value is not False or key in CAP_KEYS)
        }
        defaults[kind], rest[group] = given, _without(grouped, _KEYS[kind])
    return defaults, rest


def checked(given: Mapping[str, Any], kind: Kind) -> dict[str, Any]:
    """A wrong default is the call's fault, and must not get every record skipped."""
    if not given:
        return {}
    try:
        parse({**given, kind: "any"}, kind)
    except InvalidElementError as error:
        raise RequestError(str(error)) from error
    if "fps" in given and "nframes" in given:
        raise RequestError("give either fps or nframes, not both")
    for low, high in _BOUNDS:
        if low in given and high in given and float(given[low]) > float(given[high]):
            raise RequestError(f"{low} ({given[low]}) is above {high} ({given[high]})")
    return dict(given)


def with_defaults(part: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The part's own keys win, also over a default that would contradict them."""
    own = {key: value for key, value in part.items() if value is not None}
    kept = {
        key: value
        for key, value in defaults.items()
        if not any(rival in own for rival in _YIELDS_TO.get(key, ()))
    }
    for low, high in _BOUNDS:
        for key in kept.keys() & {low, high, *(["nframes"] if low == "min_frames" else [])}:
            if _is_above(own.get(low), kept[key]):
                kept[key] = own[low]
            if _is_above(kept[key], own.get(high)):
                kept[key] = own[high]
    return kept | own


def _is_above(first: Any, second: Any) -> bool:
    try:
        return float(first) > float(second)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False  # unset, or so wrong that parsing the part will say so


def _without(keywords: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in names}
