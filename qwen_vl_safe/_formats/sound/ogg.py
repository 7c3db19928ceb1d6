"""The pages of an Ogg file. FFmpeg passes over a damaged one, and says nothing."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from qwen_vl_safe._formats import Readable, occurrences
from qwen_vl_safe._formats.sound import Cut, Recording, View
from qwen_vl_safe._runtime.deadline import Deadline

PAGE = b"OggS\0"
_FIRST_OF_STREAM, _LAST_OF_STREAM = 0x02, 0x04
_HEADER_BYTES, _BACKWARD_STEP_BYTES = 27, 1 << 14
_ALWAYS_SEARCHED_BYTES = 1 << 20
_PROBE_RATIO = 0.75  # so near that a second link cannot count up to the first one's page in between
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Page(NamedTuple):
    end: int
    is_intact: bool
    flags: int


def _page_at(file: Readable, at: int) -> _Page:
    header = file.read(at, _HEADER_BYTES).ljust(_HEADER_BYTES, b"\0")
    size = _HEADER_BYTES + header[26] + sum(file.read(at + _HEADER_BYTES, header[26]))
    page = file.read(at, size)
    is_intact = page.startswith(PAGE) and _checksum(page[:22] + bytes(4) + page[26:]) == page[22:26]
    return _Page(at + size, is_intact, header[5])


def _checksum(data: bytes) -> bytes:
    """Ogg's CRC is zlib's, with the bits in the other order and no inversion."""
    mirrored = zlib.crc32(data.translate(_BITS_REVERSED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return mirrored.to_bytes(4, "big").translate(_BITS_REVERSED)


def granule_at(file: Readable, page: int) -> int:
    """The number of samples up to the end of the last packet that ends on this page, or -1."""
    return int.from_bytes(file.read(page + 6, 8), "little", signed=True)


def joins(file: Readable, deadline: Deadline) -> Iterator[int]:
    """Where each later link of a chain starts. A link opens with a page for each of its streams."""
    if file.size > _ALWAYS_SEARCHED_BYTES and _counts_up(file, deadline):
        return
    end_of_opening = 0
    for at in occurrences(file, PAGE + bytes([_FIRST_OF_STREAM]), 0, deadline):
        if (page := _page_at(file, at)).is_intact:
            if at != end_of_opening:
                yield at
            end_of_opening = page.end


def _counts_up(file: Readable, deadline: Deadline) -> bool:
    """Whether probes all find one stream, further on each time."""
    probes = [_last_page(file, deadline)]
    while probes[-1] > _BACKWARD_STEP_BYTES:
        earlier = View(file, range(int(probes[-1] * _PROBE_RATIO)))
        probes.append(_last_page(earlier, deadline))
    pages = [struct.unpack("<II", file.read(at + 14, 8).ljust(8, b"\0")) for at in (*probes, 0)]
    serials, numbers = zip(*pages, strict=True)
    return len(set(serials)) == 1 and all(later > earlier for later, earlier in pairwise(numbers))


def recording_of(file: Readable, deadline: Deadline) -> Recording:
    """A stream ends with a page that says so. Anything may follow that."""
    start = _last_page(file, deadline)
    page = _page_at(file, start)
    if page.is_intact and page.flags & _LAST_OF_STREAM:
        return Recording(View(file, range(page.end)), last_page=start)
    at = page.end if page.is_intact else start
    return Recording(file, Cut(at, max(page.end, file.size) - at))


def _last_page(file: Readable, deadline: Deadline) -> int:
    for end in range(file.size, 0, -_BACKWARD_STEP_BYTES):
        deadline.check("reading the audio")
        start = max(0, end - _BACKWARD_STEP_BYTES)
        if (found := file.read(start, end - start + len(PAGE) - 1).rfind(PAGE)) >= 0:
            return start + found
    return 0


def is_damaged_before(file: Readable, end: int, deadline: Deadline) -> bool:
    """Whether a page before the one at ``end`` is broken."""
    at = 0
    while at < end:
        deadline.check("reading the audio")
        if not (page := _page_at(file, at)).is_intact:
            return True
        at = page.end
    return False
