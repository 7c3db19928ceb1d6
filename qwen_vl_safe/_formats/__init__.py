"""Parsers of bytes. They decode no pixels, and know nothing of FFmpeg or Pillow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from qwen_vl_safe._runtime.deadline import Deadline

# In any container, a step in time of this many usual steps is a gap: at least one frame would fit.
GAP_STEPS = 1.5

_FIRST_PIECE_BYTES, _LARGEST_PIECE_BYTES = 1 << 14, 1 << 20


class Readable(Protocol):
    """All that a parser needs of a file. Every ``Blob`` is one."""

    size: int

    def read(self, offset: int = 0, count: int | None = None, /) -> bytes: ...


def occurrences(blob: Readable, pattern: bytes, start: int, deadline: Deadline) -> Iterator[int]:
    """Each position from ``start`` on at which the file holds the pattern."""
    step = _FIRST_PIECE_BYTES
    while start < blob.size:
        deadline.check("reading the video")
        piece, found = blob.read(start, step + len(pattern) - 1), -1
        while (found := piece.find(pattern, found + 1)) >= 0:
            yield start + found
        start, step = start + step, min(2 * step, _LARGEST_PIECE_BYTES)
