"""A JPEG's segments and scans. A scan is one pass of coded data over the picture's blocks.

|SOI|EXIF|tables|frame|SOS|coded data|EOI|                               sequential: one scan
|SOI|EXIF|tables|frame|SOS|coded data|tables|SOS|coded data|...|EOI|     progressive
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

SIGNATURE, END = b"\xff\xd8\xff", b"\xff\xd9"
HUFFMAN_TABLES, QUANTISATION_TABLES, RESTART_INTERVAL = 0xC4, 0xDB, 0xDD
START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
SEQUENTIAL_HUFFMAN, _PROGRESSIVE_HUFFMAN = (0xC0, 0xC1), 0xC2
_EXIF = 0xE1
METADATA = frozenset((*range(0xE0, 0xF0), 0xFE))
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LOSSLESS_FRAMES = (0xC3, 0xC7, 0xCB, 0xCF)
_PROGRESSIVE_FRAMES = (0xC2, 0xC6, 0xCA, 0xCE)
AC_TABLE, _END_OF_BLOCK = 0x10, b"\0"
# Inside a scan, FF is followed only by 00 or a restart marker.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
# Its payload: one to four components of two bytes each, and three bytes on the coefficients.
_SCAN_HEADER = re.compile(rb"\xff\xda..(\x01.{5}|\x02.{7}|\x03.{9}|\x04.{11})", re.DOTALL)

# What a long run of zeros can stand for in a valid scan.
Zeros = Literal["nothing", "flat", "pattern", "anything"]


class JpegScan(NamedTuple):
    start: int  # of its coded data
    end: int
    finished: int  # in a progressive file, the coefficients that get their last bit; a block has 64
    zeros: Zeros
    intervals: int  # how many its restart markers should divide it into; 0 if not Huffman-coded


class Structure(NamedTuple):
    scans: list[JpegScan]
    progressive: bool
    is_complete: bool  # it reaches its end marker


Segment = tuple[int, int, int, int]  # its marker, where that is, and its payload's start and end


def header(data: bytes) -> list[Segment]:
    """The segments up to the first scan's own, which is the last. Empty if there is no scan."""
    segments = []
    for segment in _segments(data):
        segments.append(segment)
        if segment[0] == START_OF_SCAN:
            return segments
    return []


def first_scan_start(data: bytes) -> int:
    segments = header(data)
    return segments[-1][3] if segments else 0


def is_lossless(data: bytes) -> bool:
    return any(marker in _LOSSLESS_FRAMES for marker, *_ in header(data))


def refines_detail(data: bytes) -> bool:
    """Whether it is progressive, with a scan that adds a bit to the blocks' detail."""
    for marker, _, _, end in header(data):
        if marker == _PROGRESSIVE_HUFFMAN:
            # Every load asks this, and ``walk`` takes five times as long as this search.
            scans = (found[1] for found in _SCAN_HEADER.finditer(data, end))
            return any(scan[-3] and scan[-1] >> 4 for scan in scans)
    return False


def exif_of(data: bytes) -> bytes:
    """The EXIF block, and whatever else shares its marker."""
    return b"".join(data[start:end] for marker, _, start, end in header(data) if marker == _EXIF)


def huffman_tables(payload: bytes) -> Iterator[tuple[int, bytes]]:
    """Each table's number, and its 16 counts of codes with their symbols after them."""
    start = 0
    while start < len(payload):
        end = start + 17 + sum(payload[start + 1 : start + 17])
        yield payload[start], payload[start + 1 : end]
        start = end


def walk(data: bytes) -> Structure:
    scans: list[JpegScan] = []
    first_symbols: dict[int, bytes] = {}  # of each Huffman table: its code is all zeros
    frame, frame_payload, restart_interval, in_scan = 0, b"", 0, False
    for marker, position, start, end in _segments(data):
        if in_scan:
            scans[-1], in_scan = scans[-1]._replace(end=position), False
        if marker == _END_OF_IMAGE:
            return Structure(scans, frame in _PROGRESSIVE_FRAMES, is_complete=True)
        if end > len(data):
            break
        if marker in _FRAMES:
            frame, frame_payload = marker, data[start:end]
        elif marker == RESTART_INTERVAL:
            restart_interval = int.from_bytes(data[start:end][:2], "big")
        elif marker == HUFFMAN_TABLES:
            first_symbols |= {n: table[16:17] for n, table in huffman_tables(data[start:end])}
        elif marker == START_OF_SCAN and end - start >= 4:
            payload, in_scan = data[start:end], True
            zeros = _meaning_of_zeros(frame, payload, first_symbols)
            intervals = 0
            if frame in (*SEQUENTIAL_HUFFMAN, _PROGRESSIVE_HUFFMAN):
                mcus = _count_mcus(frame_payload, payload)
                intervals = math.ceil(mcus / restart_interval) if restart_interval else 1
            scans.append(
                JpegScan(end, len(data), _finished_coefficients(payload), zeros, intervals)
            )
    return Structure(scans, frame in _PROGRESSIVE_FRAMES, is_complete=False)


def _segments(data: bytes) -> Iterator[Segment]:
    end = 2
    while found := _MARKER.search(data, end):
        after = found.end()
        end = after + max(2, int.from_bytes(data[after : after + 2], "big"))
        yield data[after - 1], after - 2, after + 2, end


def _finished_coefficients(scan: bytes) -> int:
    components, (first, last, bits) = scan[0], scan[-3:]
    return 0 if bits & 15 else components * (last - first + 1)


def _count_mcus(frame: bytes, scan: bytes) -> int:
    """An MCU is the blocks that cover one spot. In a scan of one component, it is a single block.

    frame   |bits|height|width|components|, and then |name|sampling|table| for each component
    scan    |components|, and then |name|tables| for each
    """
    height, width = int.from_bytes(frame[1:3], "big"), int.from_bytes(frame[3:5], "big")
    samplings = [divmod(sampling, 16) for sampling in frame[7::3]]
    if not samplings or not all(map(all, samplings)):
        return 0
    most_across, most_down = (max(each[axis] for each in samplings) for axis in (0, 1))
    by_name = dict(zip(frame[6::3], samplings, strict=False))
    across, down = by_name.get(scan[1], (1, 1)) if scan[0] == 1 else (1, 1)
    return math.ceil(width * across / (8 * most_across)) * math.ceil(
        height * down / (8 * most_down)
    )


def _meaning_of_zeros(frame: int, payload: bytes, first_symbols: dict[int, bytes]) -> Zeros:
    if frame in SEQUENTIAL_HUFFMAN:
        ac_table = AC_TABLE | payload[2] & 15
        return "flat" if first_symbols.get(ac_table) == _END_OF_BLOCK else "nothing"
    if frame != _PROGRESSIVE_HUFFMAN:
        return "anything"
    first_coefficient, is_refinement = payload[-3], payload[-1] >> 4
    if first_coefficient:
        return "pattern"
    return "anything" if is_refinement else "flat"  # refining the means takes raw bits
