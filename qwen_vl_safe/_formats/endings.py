"""Whether a file with sound ends where its container says that it does."""

from __future__ import annotations

import re
from typing import NamedTuple

from qwen_vl_safe._formats import Readable, matroska
from qwen_vl_safe._formats.mp4 import mp4_boxes

_HEAD_BYTES = 512
# A program that writes to a pipe cannot know the size, and puts one of about 2 or 4 GB.
_UNKNOWN_SIZES = (range(0x7FFF0000, 0x80010000), range(0xFFFF0000, 1 << 32))
_MISCOUNTED_BYTES = 64  # some writers count the header twice
_OGG_PAGE, _OGG_HEADER_BYTES, _LONGEST_OGG_PAGE, _LAST_OGG_PAGE = b"OggS\0", 27, 65307, 0x04
_TS_PACKET_SIZES = (188, 192, 204)
_MP3_LENGTH_TAG = re.compile(rb"Xing|Info|VBRI")
_MP4_MEDIA = (b"mdat", b"moof")


class Ending(NamedTuple):
    is_cut: bool = False
    share_left: float = 1.0  # of the declared bytes, where FFmpeg's duration is only of those left
    states_duration: bool = False  # so exactly that a shorter sound proves a cut
    is_chained: bool = False  # it is several Ogg files in one, each with a clock of its own


def ending_of(blob: Readable, container: str) -> Ending:
    """``container`` is FFmpeg's first name for the format."""
    head = blob.read(0, _HEAD_BYTES)
    if head.startswith((b"RIFF", b"FORM")):
        size = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
        is_known = not any(size in unknown for unknown in _UNKNOWN_SIZES)
        is_cut = is_known and size > blob.size + _MISCOUNTED_BYTES
        return Ending(is_cut, blob.size / size if is_cut else 1.0)
    if container == "mov":
        boxes = mp4_boxes(blob, 0, blob.size)
        return Ending(any(box.kind in _MP4_MEDIA and box.end > blob.size for box in boxes))
    if container == "matroska":
        return Ending(matroska.declared_bytes(blob) > blob.size)
    if container == "mpegts":
        return Ending(all(blob.size % size for size in _TS_PACKET_SIZES))
    if container == "ogg":
        return _ogg_ending(blob, head)
    has_tag = container == "mp3" and _MP3_LENGTH_TAG.search(blob.read(_id3_bytes(head), 64))
    return Ending(states_duration=container == "flac" or bool(has_tag))


def _ogg_ending(blob: Readable, head: bytes) -> Ending:
    tail = blob.read(max(0, blob.size - _LONGEST_OGG_PAGE))
    page = tail[max(0, tail.rfind(_OGG_PAGE)) :]
    if len(page) < _OGG_HEADER_BYTES or not page.startswith(_OGG_PAGE):
        return Ending(is_cut=True)
    sizes = page[_OGG_HEADER_BYTES : _OGG_HEADER_BYTES + page[26]]
    is_whole = len(page) >= _OGG_HEADER_BYTES + page[26] + sum(sizes)
    has_other_serial = page[14:18] != head[14:18]
    return Ending(not (is_whole and page[5] & _LAST_OGG_PAGE), is_chained=has_other_serial)


def _id3_bytes(head: bytes) -> int:
    if not head.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(head[6:10]))
