"""Searches a file's bytes, a piece at a time."""

from __future__ import annotations

from collections.abc import Iterator

from qwen_vl_safe._video.backends.pyav.stream import OpenStream

_FIRST_PIECE_BYTES, _LARGEST_PIECE_BYTES = 1 << 14, 1 << 20


def occurrences(stream: OpenStream, pattern: bytes, start: int) -> Iterator[int]:
    """Each position from ``start`` on at which the file holds the pattern."""
    step = _FIRST_PIECE_BYTES
    while start < stream.blob.size:
        stream.settings.deadline.check("reading the video")
        piece, found = stream.blob.read(start, step + len(pattern) - 1), -1
        while (found := piece.find(pattern, found + 1)) >= 0:
            yield start + found
        start, step = start + step, min(2 * step, _LARGEST_PIECE_BYTES)
