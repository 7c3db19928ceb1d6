"""Copies of samples and records that an edit of the original does not reach."""

from __future__ import annotations

import copy
import io
from collections import UserDict
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image

_Value = TypeVar("_Value")
_ARRAYS = (torch.Tensor, np.ndarray, Image.Image)


def duplicate(value: _Value) -> _Value:
    return duplicate_and_weigh(value)[0]


def snapshot(record: _Value) -> _Value:
    """A copy that still loads after the original's keys are popped or its bytes are read."""
    twin: _Value = _Copier(shares_arrays=True).copy(record)
    return twin


def duplicate_and_weigh(value: _Value) -> tuple[_Value, int]:
    """A copy, and about how many bytes it holds.

    ``deepcopy`` would copy the whole table that a tensor is a row of, and any processor or open
    file that a sample refers to. Here, what neither is an array nor holds data stays shared.
    """
    copier = _Copier()
    return copier.copy(value), copier.size


class _Copier:
    def __init__(self, shares_arrays: bool = False) -> None:
        self.size, self._shares_arrays = 0, shares_arrays
        self._copies: dict[int, Any] = {}  # by the original's id, so that a cycle ends

    def copy(self, value: Any) -> Any:
        if type(value) in (int, float):  # a list of tokens holds thousands
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        self.size += _size_of(value)
        if self._shares_arrays and isinstance(value, _ARRAYS):
            return value
        if isinstance(value, torch.Tensor):
            return value.clone()
        if isinstance(value, Image.Image):
            return _copy_of_image(value)
        if isinstance(value, (np.ndarray, bytearray)):
            return value.copy()
        if isinstance(value, io.BytesIO) and not value.closed:
            return copy.copy(value)
        if isinstance(value, tuple):
            return self._copy_tuple(value)
        if isinstance(value, (dict, UserDict, list)):
            return self._copy_container(value)
        return self._copy_object(value) if _holds_data(value) else value

    def _copy_tuple(self, value: tuple[Any, ...]) -> Any:
        items = [self.copy(each) for each in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)

    def _copy_container(self, value: Any) -> Any:
        twin = self._copies[id(value)] = copy.copy(value)
        for key, each in enumerate(value) if isinstance(value, list) else value.items():
            if (new := self.copy(each)) is not each:
                twin[key] = new
        return twin

    def _copy_object(self, value: Any) -> Any:
        twin = self._copies[id(value)] = copy.copy(value)
        for name, each in _attributes(value).items():
            object.__setattr__(twin, name, self.copy(each))  # it may be frozen
        return twin


def _copy_of_image(image: Image.Image) -> Image.Image:
    """A copy of a decoded image. An undecoded one is shared, since copying it might fail."""
    return image if getattr(image, "tile", None) else image.copy()


def _attributes(value: Any) -> dict[str, Any]:
    """The object's public attributes. A private tensor may be a handle, as in torchcodec."""
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    in_slots = {n: getattr(value, n) for n in slots if hasattr(value, n)}
    attributes = {**in_slots, **getattr(value, "__dict__", {})}
    return {name: each for name, each in attributes.items() if not name.startswith("_")}


def _holds_data(value: Any) -> bool:
    if value is None or isinstance(value, (str, bytes, int, float)) or callable(value):
        return False
    if hasattr(type(value), "__del__"):  # a copy would release what the original holds
        return False
    if is_dataclass(value) or isinstance(value, SimpleNamespace):
        return True
    return any(isinstance(each, _ARRAYS) for each in _attributes(value).values())


def _size_of(value: Any) -> int:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.nbytes if isinstance(value, np.ndarray) else value.numel() * value.itemsize
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    if isinstance(value, (str, bytes, bytearray)):
        return len(value)
    return 64 * len(value) if isinstance(value, (list, tuple)) else 0
