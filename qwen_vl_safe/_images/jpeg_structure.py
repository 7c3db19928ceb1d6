"""A JPEG's segments and scans. A scan is one pass of coded data over the picture's blocks.

|SOI|EXIF|tables|frame|SOS|coded data|EOI|                               sequential: one scan
|SOI|EXIF|tables|frame|SOS|coded data|tables|SOS|coded data|...|EOI|     progressive
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

END = b"\xff\xd9"
_HUFFMAN_TABLES, _START_OF_SCAN, _END_OF_IMAGE = 0xC4, 0xDA, 0xD9
_SEQUENTIAL_HUFFMAN, _PROGRESSIVE_HUFFMAN = (0xC0, 0xC1), 0xC2
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAMES = (0xC2, 0xC6, 0xCA, 0xCE)
_AC_TABLE, _END_OF_BLOCK = 0x10, b"\0"
# Inside a scan, FF is followed only by 00 or a restart marker.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")

# What a long run of zeros can stand for in a valid scan.
Zeros = Literal["nothing", "flat", "pattern", "anything"]


class Scan(NamedTuple):
    start: int  # of its coded data
    end: int
    components: int
    coefficients: int
    is_last_bit: bool
    zeros: Zeros


class Structure(NamedTuple):
    scans: list[Scan]
    progressive: bool
    is_complete: bool  # it reaches its end marker


class _Segment(NamedTuple):
    marker: int
    position: int
    start: int  # of the payload
    end: int


def first_scan_start(data: bytes) -> int:
    """Only the header is read for this."""
    return next((each.end for each in _segments(data) if each.marker == _START_OF_SCAN), 0)


def walk(data: bytes) -> Structure:
    scans: list[Scan] = []
    first_symbols: dict[int, bytes] = {}
    frame, in_scan = 0, False
    for marker, position, start, end in _segments(data):
        if in_scan:
            scans[-1], in_scan = scans[-1]._replace(end=position), False
        if marker == _END_OF_IMAGE:
            return Structure(scans, frame in _PROGRESSIVE_FRAMES, is_complete=True)
        if end > len(data):
            break
        if marker in _FRAMES:
            frame = marker
        elif marker == _HUFFMAN_TABLES:
            first_symbols.update(_first_symbols(data[start:end]))
        elif marker == _START_OF_SCAN and end - start >= 4:
            header, in_scan = data[start:end], True
            first, last, bits = header[-3:]
            zeros = _meaning_of_zeros(frame, header, first_symbols)
            scans.append(Scan(end, len(data), header[0], last - first + 1, bits & 15 == 0, zeros))
    return Structure(scans, frame in _PROGRESSIVE_FRAMES, is_complete=False)


def _segments(data: bytes) -> Iterator[_Segment]:
    end = 2
    while found := _MARKER.search(data, end):
        after = found.end()
        end = after + max(2, int.from_bytes(data[after : after + 2], "big"))
        yield _Segment(data[after - 1], found.start(), after + 2, end)


def _first_symbols(tables: bytes) -> Iterator[tuple[int, bytes]]:
    """Each table's number, and the symbol whose code is all zeros. 16 counts come between."""
    start = 0
    while start + 17 < len(tables):
        yield tables[start], tables[start + 17 : start + 18]
        start += 17 + sum(tables[start + 1 : start + 17])


def _meaning_of_zeros(frame: int, header: bytes, first_symbols: dict[int, bytes]) -> Zeros:
    if frame in _SEQUENTIAL_HUFFMAN:
        ac_table = _AC_TABLE | header[2] & 15
        return "flat" if first_symbols.get(ac_table) == _END_OF_BLOCK else "nothing"
    if frame != _PROGRESSIVE_HUFFMAN:
        return "anything"
    first_coefficient, is_refinement = header[-3], header[-1] >> 4
    if first_coefficient:
        return "pattern"
    return "anything" if is_refinement else "flat"  # refining the means takes raw bits
