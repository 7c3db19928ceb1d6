"""Finds the items of one call that ask for the same, so that it is loaded once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import PurePath

import numpy as np
from PIL import Image

from qwen_vl_safe._loader.cache.copies import copy_of
from qwen_vl_safe._loader.cache.lookup import hint_of
from qwen_vl_safe._loader.handlers import Item, Loaded, Media
from qwen_vl_safe._request.parts import source_in
from qwen_vl_safe._runtime.tensors import is_tensor

_VALUES = (str, bytes, int, float, PurePath, type(None))
_DECODED = (Image.Image, np.ndarray)
_DEEPEST = 4  # a part, its list of frames, a frame's dict, and a value in that


def first_equals(items: Sequence[Item]) -> dict[int, int]:
    """The position of the first equal item, by the position of each later one."""
    if len(items) < 2:
        return {}
    alike: dict[Hashable, list[int]] = defaultdict(list)
    equal_to = {}
    for position, item in enumerate(items):
        earlier = alike[item.kind, _hint(source_in(item.part, item.kind))]
        first = next((at for at in earlier if _are_equal(items[at].part, item.part)), None)
        if first is None:
            earlier.append(position)
        else:
            equal_to[position] = first
    return equal_to


def copy_of_result(first: Loaded[Media]) -> Media | None:
    """None after any repair, whose cause may have gone. The caches have the rules for that."""
    if first.repairs or first.value is None:
        return None
    media: Media = copy_of(first.value)
    return media


def _hint(source: object) -> Hashable:
    if isinstance(source, (list, tuple)) and source:
        source = source[0]
    return hint_of(source) or id(source)


def _are_equal(one: object, other: object, depth: int = _DEEPEST) -> bool:
    """A stream is equal to nothing, not even to itself."""
    if type(one) is not type(other) or not depth:
        return False
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        has_same_keys = one.keys() == other.keys()
        return has_same_keys and all(_are_equal(one[key], other[key], depth - 1) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(_are_equal(*pair, depth - 1) for pair in pairs)
    if isinstance(one, _DECODED) or is_tensor(one):
        return one is other
    return isinstance(one, _VALUES) and one == other
