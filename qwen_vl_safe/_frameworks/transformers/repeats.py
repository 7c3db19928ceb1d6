"""Resizes a picture once, however often a processor is given it.

A processor gets decoded pixels, which its caller may have changed since they were loaded. So a
repeat is told by comparing them all with a copy, unless they are sealed.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from qwen_vl_safe._loader.cache.copies import is_sealed
from qwen_vl_safe._loader.cache.keys import Result
from qwen_vl_safe._loader.cache.memory import Visit
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe.options import Options

_SAMPLED_BYTES = 64


class _Picture:
    """A key. It looks at the caller's memory until ``detach`` gives it a copy."""

    def __init__(self, hint: object, memory: NDArray[np.uint8], sealed: bool) -> None:
        self._hint = hint
        self._data: bytes | memoryview = memory.data
        self._sealed_at = memory.ctypes.data if sealed else None  # ``_data`` keeps it in use

    def detach(self) -> None:
        if self._sealed_at is None:
            self._data = bytes(self._data)

    def __hash__(self) -> int:
        return hash(self._hint)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Picture) or self._hint != other._hint:
            return False
        if self._sealed_at is not None and self._sealed_at == other._sealed_at:
            return True
        one, another = self._data, other._data
        if isinstance(another, bytes):
            one, another = another, one
        return bytes(one).startswith(another)  # ``==`` on a memoryview goes byte by byte


def resized_once(
    item: torch.Tensor,
    size: Size,
    mode: str,
    resize: Callable[[torch.Tensor, Size, str], torch.Tensor],
    options: Options,
) -> torch.Tensor:
    memory = _memory_of(item)
    if not options.reuse_bytes or len(memory) > 2 * item.numel():  # a crop of something larger
        return resize(item, size, mode)
    sample = memory[:: max(1, len(memory) // _SAMPLED_BYTES) | 1].tobytes()
    hint = (item.shape, item.stride(), size, mode, sample)
    visit = Visit(hint, options.reuse_bytes, key_bytes=len(memory))
    if not visit.needs_a_key:
        return visit.load(lambda: (resize(item, size, mode), []))[0]
    key = _Picture(hint, memory, is_sealed(item))

    def load() -> Result[torch.Tensor]:
        key.detach()
        return resize(item, size, mode), []

    return visit.reuse(key, load, lambda: True, Deadline(options.timeout_s))[0]


def _memory_of(item: torch.Tensor) -> NDArray[np.uint8]:
    """The bytes from its first value to its last."""
    steps = zip(item.shape, item.stride(), strict=True)
    length = 1 + sum((count - 1) * stride for count, stride in steps)
    return item.as_strided((length,), (1,)).numpy()
