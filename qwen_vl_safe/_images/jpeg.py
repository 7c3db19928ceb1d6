"""Notices a cut JPEG and recovers what is left of it, whatever Pillow's globals say."""

from __future__ import annotations

import io
import re
from typing import NamedTuple

import numpy as np
from PIL import Image

from qwen_vl_safe._images.salvage import DETAIL_WEIGHT, Salvage
from qwen_vl_safe.errors import DecodeError

_END = b"\xff\xd9"
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
_PROGRESSIVE_FRAMES = (0xC2, 0xC6, 0xCA, 0xCE)
# Inside a scan, FF is followed only by 00 or a restart marker.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_FILLER = bytes(range(37, 251, 3)) * 8
_BLOCK_ROWS = 16


class _Scan(NamedTuple):
    components: int
    coefficients: int
    is_last_bit: bool


class _Structure(NamedTuple):
    scans: list[_Scan]
    progressive: bool
    usable_bytes: int
    ends_inside_scan: bool


def salvage(data: bytes) -> Salvage | None:
    """None if the file reaches its end marker."""
    if data.endswith(_END):
        return None
    data = data.rstrip(b"\0")  # what a pre-allocated download leaves
    structure = _walk(data)
    if structure is None:
        return None
    if not structure.scans:
        raise DecodeError("the JPEG is cut off inside its header, before any pixels")
    usable = data[: structure.usable_bytes].rstrip(b"\xff")
    image = _decode(usable + _END)
    unfinished = _unfinished_rows(image, usable) if structure.ends_inside_scan else 0.0
    if not structure.progressive:
        return Salvage(usable + _END, unfinished, unfinished)
    lost_rows = unfinished if len(structure.scans) == 1 else 0.0
    refined = [scan.components * scan.coefficients * scan.is_last_bit for scan in structure.scans]
    detail = 1 - (sum(refined) - refined[-1] * unfinished) / (64 * len(image.getbands()))
    lost = lost_rows + (1 - lost_rows) * DETAIL_WEIGHT * min(max(detail, 0.0), 1.0)
    return Salvage(usable + _END, lost_rows, lost)


def _walk(data: bytes) -> _Structure | None:
    scans: list[_Scan] = []
    progressive, in_scan, position, scan_end = False, False, 2, 0
    while found := _MARKER.search(data, position):
        marker, start = data[found.start() + 1], found.end()
        if marker == _END_OF_IMAGE:
            return None
        if in_scan:
            in_scan, scan_end = False, found.start()
        position = start + max(2, int.from_bytes(data[start : start + 2], "big"))
        if position > len(data):
            break
        progressive |= marker in _PROGRESSIVE_FRAMES
        if marker == _START_OF_SCAN and position - start >= 6:
            first, last, bits = data[position - 3 : position]
            scans.append(_Scan(data[start + 2], last - first + 1, bits & 0x0F == 0))
            in_scan = True
    # A cut between scans leaves half a table behind, which would fail the whole decode.
    return _Structure(scans, progressive, len(data) if in_scan else scan_end, in_scan)


def _decode(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    image.load()
    return image


def _unfinished_rows(image: Image.Image, usable: bytes) -> float:
    """The share of rows that the last scan did not reach.

    Decoded again with noise in place of the missing bytes, those rows come out differently.
    """
    rows = np.asarray(image).reshape(image.height, -1)
    noisy = np.asarray(_decode(usable + _FILLER + _END)).reshape(image.height, -1)
    reached = (rows == noisy).all(axis=1)
    if reached.all():  # also so when the cut falls just before a restart marker
        filled = np.flatnonzero((rows[:, -len(image.getbands()) :] != 128).any(axis=1))
        first_lost = int(filled[-1]) + 1 if len(filled) else 0
        if first_lost == image.height:
            return 0.0
    else:
        first_lost = int(reached.argmin()) + 1  # chroma smoothing reaches one row up
    return 1 - first_lost // _BLOCK_ROWS * _BLOCK_ROWS / image.height
