"""Which way is up, as far as a video's header tells it without a frame being decoded."""

from __future__ import annotations

import struct

from qwen_vl_safe._formats import Readable, matroska, sniffing
from qwen_vl_safe._formats.mp4 import Box, boxes_at
from qwen_vl_safe._request.orientation import UPRIGHT, Orientation, from_display_matrix
from qwen_vl_safe._runtime.deadline import Deadline

_HEAD_BYTES = 16
# Where the matrix lies in each kind of box. Version 1 has longer times before it.
_MATRIX_AT = {b"mvhd": 36, b"tkhd": 40}
_LONGER_TIMES_BYTES = 12


def stated_orientation(blob: Readable, deadline: Deadline) -> Orientation | None:
    """None if only a frame can tell. A turn that the codec's own messages ask for is not seen."""
    head = blob.read(0, _HEAD_BYTES)
    if sniffing.is_mp4(head):
        return _of_mp4(blob)
    if sniffing.is_image(head) or matroska.may_be_turned(blob, deadline):
        return None
    return UPRIGHT


def _of_mp4(blob: Readable) -> Orientation | None:
    found = set()
    for movie in boxes_at(blob, None, b"moov"):
        if any(_matrix_in(blob, box) != UPRIGHT for box in boxes_at(blob, movie, b"mvhd")):
            return None
        for track in boxes_at(blob, movie, b"trak"):
            handlers = boxes_at(blob, track, b"mdia", b"hdlr")
            if any(blob.read(box.start + 8, 4) == b"vide" for box in handlers):
                found |= {_matrix_in(blob, box) for box in boxes_at(blob, track, b"tkhd")}
    return found.pop() if len(found) == 1 else None


def _matrix_in(blob: Readable, box: Box) -> Orientation:
    start = box.start + _MATRIX_AT[box.kind]
    if blob.read(box.start, 1) == b"\1":
        start += _LONGER_TIMES_BYTES
    a, b, _, c, d = struct.unpack(">5i", blob.read(start, 20).ljust(20, b"\0"))
    return from_display_matrix(a, b, c, d)
