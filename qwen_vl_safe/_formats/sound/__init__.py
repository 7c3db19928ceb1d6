"""What the bytes of a file with sound say, and FFmpeg does not: its joins, holes and cuts."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from qwen_vl_safe._formats import Readable


class View:
    """Stretches of a file, and bytes that correct it, read as one file."""

    def __init__(self, file: Readable, *pieces: range | bytes) -> None:
        self._file, self._pieces = file, pieces
        self._starts = [0, *accumulate(map(len, pieces))]
        self.size = self._starts[-1]

    def read(self, offset: int = 0, count: int | None = None, /) -> bytes:
        end = self.size if count is None or count < 0 else min(self.size, offset + count)
        found = []
        index = bisect_right(self._starts, offset) - 1
        while 0 <= offset < end:
            start = self._starts[index]
            part = self._pieces[index][offset - start : end - start]
            if isinstance(part, range):
                part = self._file.read(part.start, len(part))
            found.append(part)
            index += 1
            offset = self._starts[index]
        return b"".join(found)


class Cut(NamedTuple):
    """The sound breaks off at this byte, and at least so many more should follow."""

    at: int
    missing_bytes: int = 0


class Hole(NamedTuple):
    """So much sound is lost before the frame at this byte."""

    at: int
    seconds: float


class Recording(NamedTuple):
    """What one run of an encoder wrote. A file that was joined with ``cat`` holds several."""

    file: Readable  # in a form that FFmpeg reads rightly
    cut: Cut | None = None
    holes: tuple[Hole, ...] = ()
    raw_format: str | None = None  # FFmpeg's name, if it is bare frames that we have counted
    last_page: int | None = None  # where that of an Ogg stream starts, if it is there
    changes_rate: bool = False
    is_big_endian: bool = False  # where FFmpeg would take its samples for little-endian


def id3_end(file: Readable, at: int = 0) -> int:
    """The position after any ID3v2 tags that start here."""
    while (head := file.read(at, 10)).startswith(b"ID3") and len(head) == 10:
        if max(head[6:]) > 0x7F:
            break
        at += 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(head[6:]))
    return at
