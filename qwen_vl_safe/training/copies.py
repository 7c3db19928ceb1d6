"""Copies of samples and records that share no pixels or tensors with the original."""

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


def duplicate_and_weigh(value: _Value) -> tuple[_Value, int]:
    """A copy, and about how many bytes it holds.

    ``deepcopy`` would copy the whole table that a tensor is a row of, and any processor or open
    file that a sample refers to. Here, what neither is an array nor holds data stays shared.
    """
    copier = _Copier()
    return copier.copy(value), copier.size


class _Copier:
    def __init__(self) -> None:
        self.size = 0
        self._copies: dict[int, Any] = {}  # by the original's id, so that a cycle ends

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        self.size += _size_of(value)
        if isinstance(value, torch.Tensor):
            return value.clone()
        if isinstance(value, Image.Image):
            return _copy_of_image(value)
        if isinstance(value, (np.ndarray, bytearray)):
            return value.copy()
        if isinstance(value, io.BytesIO) and not value.closed:
            return copy.copy(value)
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))([self.copy(each) for each in value])
        if isinstance(value, (dict, UserDict, list)):
            return self._copy_container(value)
        return self._copy_object(value) if _holds_data(value) else value

    def _copy_container(self, value: Any) -> Any:
        twin = self._copies[id(value)] = copy.copy(value)
        for key, each in enumerate(value) if isinstance(value, list) else value.items():
            twin[key] = self.copy(each)
        return twin

    def _copy_object(self, value: Any) -> Any:
        twin = self._copies[id(value)] = copy.copy(value)
        for name, each in _attributes(value).items():
            object.__setattr__(twin, name, self.copy(each))  # it may be frozen
        return twin


def _copy_of_image(image: Image.Image) -> Image.Image:
    """One that is not decoded yet stays shared: decoding may fail, and is the loader's job."""
    return image if getattr(image, "tile", None) else image.copy()


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    in_slots = {n: getattr(value, n) for n in slots if not n.startswith("__") and hasattr(value, n)}
    return {**in_slots, **getattr(value, "__dict__", {})}


def _holds_data(value: Any) -> bool:
    if value is None or isinstance(value, (str, bytes, int, float)) or callable(value):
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
