"""Good samples that are kept to stand in for a stream's bad records."""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

from qwen_vl_safe.training.copies import duplicate, duplicate_and_weigh

_Sample = TypeVar("_Sample")

_FEWEST, _MOST, _MOST_BYTES = 4, 64, 128 * 2**20
_BYTES_COPIED_PER_SAMPLE, _LONGEST_PAUSE = 2 * 2**20, 31


class Spares(Generic[_Sample]):
    """They are copies, since whoever gets a sample may edit it in place."""

    def __init__(self) -> None:
        self._kept: deque[tuple[_Sample, int]] = deque()  # newest first, each with its bytes
        self._bytes = self._pause = self._turn = 0

    def __bool__(self) -> bool:
        return bool(self._kept)

    def offer(self, sample: _Sample) -> None:
        if self._pause and len(self._kept) >= _FEWEST:
            self._pause -= 1
            return
        twin, size = duplicate_and_weigh(sample)
        # Copying every large sample would slow a stream in which nothing fails.
        self._pause = min(size // _BYTES_COPIED_PER_SAMPLE, _LONGEST_PAUSE)
        self._kept.appendleft((twin, size))
        self._bytes, self._turn = self._bytes + size, 0
        while len(self._kept) > (_FEWEST if self._bytes > _MOST_BYTES else _MOST):
            self._bytes -= self._kept.pop()[1]

    def take(self) -> _Sample:
        """The newest, then the one before it, and so on round."""
        sample, _ = self._kept[self._turn % len(self._kept)]
        self._turn += 1
        return duplicate(sample)
