"""Where a Matroska file's structure breaks. The demuxer skips to the next cluster and says nothing.

The file is a tree of elements, each an ID, a size and a payload. After dropped or inserted bytes, a
block still has its stated size, so it is delivered, and only what should follow it is wrong:

    |Cluster|block|block|blo~~~~~|??????????|Cluster|block|
                            ^ damage
                                 ^ break
"""

from __future__ import annotations

from typing import NamedTuple

from qwen_vl_safe._formats import Readable, occurrences
from qwen_vl_safe._runtime.deadline import Deadline

_EBML_HEADER, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675
_VOID_AND_CRC = (0xEC, 0xBF)
# SeekHead, Info, Tracks, Cues, Attachments, Chapters and Tags.
_OTHERS_IN_SEGMENT = (
    0x114D9B74,
    0x1549A966,
    0x1654AE6B,
    0x1C53BB6B,
    0x1941A469,
    0x1043A770,
    0x1254C367,
)
_BLOCKS = (0xA3, 0xA0, 0xAF)  # SimpleBlock, BlockGroup and EncryptedBlock
# Timestamp, SilentTracks, Position and PrevSize.
_IN_CLUSTER = frozenset((0xE7, 0x5854, 0xA7, 0xAB, *_BLOCKS, *_VOID_AND_CRC))
_OUTSIDE_CLUSTERS = frozenset(
    (_EBML_HEADER, _SEGMENT, _CLUSTER, *_OTHERS_IN_SEGMENT, *_VOID_AND_CRC)
)
CUES_ID = bytes.fromhex("1c53bb6b")
_LONGEST_HEADER = 12


class _Element(NamedTuple):
    id: int
    start: int  # of the payload
    end: int | None  # None if the size is left open, as by a live recording


class Structure(NamedTuple):
    breaks: list[int]  # the positions at which no valid element starts, though one should
    blocks: list[tuple[int, int]]  # where each element that holds a packet starts and ends


def declared_bytes(blob: Readable) -> int:
    """The file's size, going by its first segment; 0 if it does not say."""
    segment = _element_at(blob, _element_at(blob, 0).end or 0)
    return (segment.end or 0) if segment.id == _SEGMENT else 0


def walk(blob: Readable, end_byte: int, declared: int, deadline: Deadline) -> Structure:
    """``end_byte`` is about where the last packet ends, and ``declared`` is ``declared_bytes``."""
    breaks, blocks = [], []
    position, cluster = 0, None
    while position + _LONGEST_HEADER <= blob.size:
        if position >= end_byte and position == declared:  # anything may follow the segment
            break
        if cluster is not None and position == cluster.end:
            cluster = None
        element = _element_at(blob, position)
        if element.id in (_SEGMENT, _CLUSTER) and _fits(element, cluster):
            deadline.check("reading the video")
            position, cluster = element.start, element if element.id == _CLUSTER else None
        elif element.end is not None and _fits(element, cluster):
            if element.id in _BLOCKS:
                blocks.append((position, element.end))
            position = element.end
        else:
            if (
                cluster is None
                and position >= end_byte
                and not _follows_a_packet(position, end_byte)
            ):
                break  # in the index or the tags, which no frame depends on
            breaks.append(position)
            found = occurrences(blob, _CLUSTER.to_bytes(4, "big"), position + 1, deadline)
            position, cluster = next(found, blob.size), None
    return Structure(breaks, blocks)


def _follows_a_packet(position: int, end_byte: int) -> bool:
    return position < end_byte + _LONGEST_HEADER


def _fits(element: _Element, cluster: _Element | None) -> bool:
    if cluster is None:
        return element.id in _OUTSIDE_CLUSTERS
    if cluster.end is None:
        return element.id in _IN_CLUSTER or element.id in _OUTSIDE_CLUSTERS
    return element.id in _IN_CLUSTER and element.end is not None and element.end <= cluster.end


def _element_at(blob: Readable, position: int) -> _Element:
    """Reads an element's ID and size. The leading zero bits of each tell how long it is."""
    header = blob.read(position, _LONGEST_HEADER).ljust(2 * _LONGEST_HEADER, b"\0")
    id_end = 9 - header[0].bit_length()
    width = 9 - header[id_end].bit_length()
    if width > 8:
        return _Element(0, position, None)
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(header[id_end : id_end + width], "big") & unknown
    start = position + id_end + width
    return _Element(
        int.from_bytes(header[:id_end], "big"), start, None if size == unknown else start + size
    )
