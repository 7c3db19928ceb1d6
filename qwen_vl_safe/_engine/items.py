"""One image or video of a call, before and after it is loaded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from qwen_vl_safe._request.parts import Kind, Place, kind_of, source_in, vision_parts
from qwen_vl_safe._sources.describe import describe
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe._video.mean_rate import warn_of_false_labels
from qwen_vl_safe.repairs import Repair

_Value = TypeVar("_Value")


class Item(NamedTuple):
    kind: Kind
    part: Any  # as the caller gave it
    place: Place | None = None

    @property
    def source(self) -> str:
        """A short name for messages, without secrets."""
        return describe(source_in(self.part, self.kind))


@dataclass(frozen=True)
class Loaded(Generic[_Value]):
    item: Item
    value: _Value | None  # None if the item was dropped
    repairs: list[Repair]


def items_in(conversations: Any) -> list[Item]:
    found = vision_parts(conversations)
    return [Item(kind_of(part) or "image", part, place) for place, part in found]


def warn_of_false_times(loaded: Iterable[Loaded[Any]]) -> None:
    """For a call that hands on indices and rates. ``prepare_inputs`` passes the real times."""
    for each in loaded:
        if isinstance(each.value, Clip) and not each.value.evenly_timed:
            warn_of_false_labels(each.value, each.item.source)
