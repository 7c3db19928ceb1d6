"""Notices a damaged JPEG and recovers its good part, whatever Pillow's globals say.

``salvage`` finds what the bytes alone show: a cut, a run of zeros or a restarted download. It is
cheap enough for every load. ``verify`` takes decodes, and is for a file that a decoder objects to:
it tells damage from a harmless oddity, and finds where the damage starts.
"""

from __future__ import annotations

import io
import re

import numpy as np
from PIL import Image

from qwen_vl_safe._formats.jpeg import END, JpegScan, first_scan_start, walk
from qwen_vl_safe._image.jpeg_scans import has_bad_codes, scan_faults
from qwen_vl_safe._image.salvage import DETAIL_WEIGHT, NEUTRAL_GREY, Salvage
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe.errors import DecodeError

_FILLER = bytes(range(37, 251, 3)) * 8
_BLOCK_ROWS = 16
_HEAD_BYTES, _MOST_RESTARTS = 256, 16
_ZEROS, _ZEROS_IF_FLAT = bytes(32), bytes(512)
_NOT_ZERO = re.compile(rb"[^\0]")
_ANY_MARKER = re.compile(rb"\xff[^\0]")
_BAD_CODE = re.compile("bad (Huffman|arithmetic) code")
_LAST_BYTES = 64
_MOST_SCANS_EXAMINED = 32  # each can cost a few decodes
_MAY_BE_SHIFTED = "if bytes were lost before its end, some of the other rows are wrong too"


def salvage(data: bytes) -> Salvage | None:
    """What can be saved of a JPEG whose bytes show damage. None if they show none."""
    size = len(data)
    for _ in range(_MOST_RESTARTS):
        if not (restart := _restart(data)):
            break
        data = data[restart:]
    return _salvage(data) or (Salvage(data, 0.0, 0.0) if len(data) < size else None)


def verify(data: bytes, deadline: Deadline, libjpegs_warning: str) -> Salvage | None:
    """Finds damage by decoding a file that ``salvage`` has passed. None if it finds none.

    Bytes that were dropped or repeated show only at the end of their interval, which without
    restart markers is the whole scan. So what lies before that interval can be trusted, and an
    interval that is short at the very end looks the same as a cut.
    """
    scans, first = walk(data).scans, None
    for fault in scan_faults(data, scans, deadline):
        first = first or fault
        if fault.kind == "left over":  # the picture may still be right, so that alone cuts nothing
            continue
        if fault is first and fault.ends_picture:
            return _cut(data[: fault.end], "the JPEG's scan ends early", _MAY_BE_SHIFTED)
        if first.start > scans[0].start:
            return _cut(data[: first.start], "a scan of the JPEG is corrupt")
        return _unlocated(data, "lacks bytes, or has wrong ones", _grey_share(data))
    if first is not None:
        return _unlocated(data, "has bytes left over")
    if _BAD_CODE.search(libjpegs_warning) or has_bad_codes(data, scans):
        return _unlocated(data, "has bad codes")
    return None


def _cut(data: bytes, finding: str, caveat: str = "") -> Salvage | None:
    cut = _salvage(data)
    return cut and cut._replace(finding=finding, caveat=caveat)


def _unlocated(data: bytes, fault: str, lost: float = 0.0) -> Salvage:
    return Salvage(data, 0.0, lost, finding=f"the JPEG's scan {fault}", is_located=False)


def _grey_share(data: bytes) -> float:
    """libjpeg makes the blocks grey that a scan does not reach, which in CMYK is one level less."""
    image = _decode(data, scale=8)
    blocks = np.asarray(image).reshape(-1, len(image.getbands()))
    return float(np.isin(blocks, (NEUTRAL_GREY - 1, NEUTRAL_GREY)).all(axis=1).mean())


def _salvage(data: bytes) -> Salvage | None:
    has_zeroed_scan = _ZEROS in data and data.find(_ZEROS, first_scan_start(data)) >= 0
    if data.endswith(END) and not has_zeroed_scan:
        return None
    data = data.rstrip(b"\0")  # what a pre-allocated download leaves
    structure = walk(data)
    for count in range(1, min(len(structure.scans), _MOST_SCANS_EXAMINED) + 1):
        if (zeroed := _zeroed_from(data, structure.scans[:count])) is not None:
            data = data[:zeroed]
            structure = walk(data)
            break
    if structure.is_complete:
        return None
    if not structure.scans:
        raise DecodeError("the JPEG is cut off inside its header, before any pixels")
    # A cut between scans leaves half a table behind, which would fail the whole decode.
    usable = data[: structure.scans[-1].end].rstrip(b"\xff")
    image = _decode(usable + END)
    unfinished = _unfinished_rows(image, usable) if structure.scans[-1].end == len(data) else 0.0
    if not structure.progressive:
        return Salvage(usable + END, unfinished, unfinished)
    lost_rows = unfinished if len(structure.scans) == 1 else 0.0
    refined = [scan.finished for scan in structure.scans]
    detail = 1 - (sum(refined) - refined[-1] * unfinished) / (64 * len(image.getbands()))
    lost = lost_rows + (1 - lost_rows) * DETAIL_WEIGHT * min(max(detail, 0.0), 1.0)
    return Salvage(usable + END, lost_rows, lost)


def _restart(data: bytes) -> int:
    """Where the file starts again, if a download was appended to its own first part; else 0."""
    again = data.find(data[:_HEAD_BYTES], _HEAD_BYTES, len(data) // 2 + _HEAD_BYTES)
    if again < 0 or data.endswith(END, 0, again):
        return 0
    return again if data.startswith(data[:again], again) else 0


def _zeroed_from(data: bytes, scans: list[JpegScan]) -> int | None:
    """Where the last of these scans is overwritten with zeros, which decode like any other bits.

    Zeros spell the first code of a Huffman table over and over. With most tables, no picture does
    that. With one that was fitted to a flat picture they mean "the same block again", and then
    only the count of blocks can tell, or in a progressive file the codes that follow.
    """
    scan = scans[-1]
    if scan.zeros == "anything":
        return None
    run = _ZEROS_IF_FLAT if scan.zeros == "flat" else _ZEROS
    end = scan.start
    while (start := data.find(run, end, scan.end)) >= 0:
        after = _NOT_ZERO.search(data, start)
        end = after.start() if after else len(data)
        if not _ANY_MARKER.match(data, end):  # before a marker, they are padding
            is_wrong = scan.zeros == "nothing" or _miscounts_blocks(data, scan)
            if not is_wrong and scan.zeros == "pattern" and scan.end < len(data):
                is_wrong = has_bad_codes(data, scans)
            return start if is_wrong else None
    return None


def _miscounts_blocks(data: bytes, scan: JpegScan) -> bool:
    """Whether the scan's bytes and the picture's blocks fail to end together.

    bytes    |--------------|          noise in place of the last bytes changes the picture,
    blocks   |--------------|          and noise after them does not
    blocks   |---------|               the last bytes are never reached
    blocks   |-------------------|     noise after the last bytes is decoded
    """
    coded = data[: scan.end]
    noisy_end = coded[: max(scan.start, len(coded.rstrip(b"\0")) - _LAST_BYTES)].rstrip(b"\xff")
    if scan.zeros == "flat":  # nothing codes in fewer bits, so there can only be too many blocks
        return all(_look_alike(coded, noisy_end + _FILLER, scale) for scale in (8, 1))
    runs_out = scan.end < len(data) and not _look_alike(coded, coded + _FILLER)
    return runs_out or _look_alike(coded, noisy_end + _FILLER)


def _look_alike(one: bytes, other: bytes, scale: int = 1) -> bool:
    return _decode(one + END, scale).tobytes() == _decode(other + END, scale).tobytes()


def _decode(data: bytes, scale: int = 1) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    if scale > 1:
        image.draft(None, (max(1, image.width // scale), max(1, image.height // scale)))
    image.load()
    return image


def _unfinished_rows(image: Image.Image, usable: bytes) -> float:
    """The share of rows that the last scan did not reach.

    Decoded again with noise in place of the missing bytes, those rows come out differently.
    """
    rows = np.asarray(image).reshape(image.height, -1)
    noisy = np.asarray(_decode(usable + _FILLER + END)).reshape(image.height, -1)
    reached = (rows == noisy).all(axis=1)
    if reached.all():  # also so when the cut falls just before a restart marker
        filled = np.flatnonzero((rows[:, -len(image.getbands()) :] != NEUTRAL_GREY).any(axis=1))
        first_lost = int(filled[-1]) + 1 if len(filled) else 0
        if first_lost == image.height:
            return 0.0
    else:
        first_lost = int(reached.argmin()) + 1  # chroma smoothing reaches one row up
    return 1 - first_lost // _BLOCK_ROWS * _BLOCK_ROWS / image.height
