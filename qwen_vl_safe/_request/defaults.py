"""Lays defaults under a content part's own keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

NAMED_SIZE = ("resized_height", "resized_width")
BOUNDS = (("min_pixels", "max_pixels"), ("min_frames", "max_frames"))
# A default is left out if the part has one of the keys that it would clash with or outrank.
_YIELDS_TO = {
    "fps": ("nframes",),
    "nframes": ("fps",),
    **dict.fromkeys(NAMED_SIZE, ("min_pixels", "max_pixels", "total_pixels", *NAMED_SIZE)),
}


def with_defaults(part: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The part's own keys win, also over a default that would contradict them."""
    own = {key: value for key, value in part.items() if value is not None}
    kept = {
        key: value
        for key, value in defaults.items()
        if not any(rival in own for rival in _YIELDS_TO.get(key, ()))
    }
    for low, high in BOUNDS:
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
