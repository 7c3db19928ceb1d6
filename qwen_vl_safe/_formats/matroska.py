"""Where a Matroska file's structure breaks. The demuxer skips to the next cluster and says nothing.

The file is a tree of elements, each an ID, a size and a payload. After dropped or inserted bytes, a
block still has its stated size, so it is delivered, and only what should follow it is wrong:

    |Cluster|block|block|blo~~~~~|??????????|Cluster|block|
                            ^ damage
                                 ^ break
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from qwen_vl_safe._formats import Readable, occurrences
from qwen_vl_safe._runtime.deadline import Deadline

_EBML_HEADER, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675
_VOID_AND_CRC = (0xEC, 0xBF)
_INFO, _TRACKS, _TRACK, _TRACK_TYPE = 0x1549A966, 0x1654AE6B, 0xAE, 0x83
_VIDEO_TYPE = b"\x01"
_POSE = re.compile(rb"\x76[\x73-\x75]")  # the IDs of its yaw, pitch and roll
_TIMESTAMP_SCALE = 0x2AD7B1
_CODING = (0xD7, 0x86, 0x63A2)  # TrackNumber, CodecID and CodecPrivate
# SeekHead, Info, Tracks, Cues, Attachments, Chapters and Tags.
_OTHERS_IN_SEGMENT = (
    0x114D9B74,
    _INFO,
    _TRACKS,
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
_LONGEST_HEADER, _SEGMENT_ID_BYTES, _WIDEST_SIZE = 12, 4, 8


class _Element(NamedTuple):
    id: int
    start: int  # of the payload
    end: int | None  # None if the size is left open, as by a live recording


class Structure(NamedTuple):
    breaks: list[int]  # the positions at which no valid element starts, though one should
    blocks: list[tuple[int, int]]  # where each element that holds a packet starts and ends


class Recording(NamedTuple):
    """One of the files that were joined: a header and its segment."""

    start: int
    size_field: range  # the bytes that hold its segment's size
    first_cluster: int
    end: int | None  # None if it does not say, and nothing after it can then be found
    coding: list[bytes]  # what its video packets and their times cannot be read without


def may_be_turned(blob: Readable, deadline: Deadline) -> bool:
    """Whether it is a Matroska file whose tracks hold anything like a projection's pose."""
    if (segment := _segment_of(blob, 0)) is None:
        return False
    for element in _children(blob, segment, deadline):
        if element.id == _TRACKS and element.end is not None:
            return bool(_POSE.search(blob.read(element.start, element.end - element.start)))
    return True


def is_joined(blob: Readable) -> bool:
    """Whether a second file starts just where the first says that it ends."""
    end = declared_bytes(blob)
    return 0 < end < blob.size and _segment_of(blob, end) is not None


def next_file(blob: Readable, position: int, deadline: Deadline) -> int | None:
    """Where another file starts after that position. A live recording does not say."""
    found = occurrences(blob, _EBML_HEADER.to_bytes(4, "big"), position, deadline)
    return next((start for start in found if _segment_of(blob, start) is not None), None)


def recordings(blob: Readable, deadline: Deadline) -> Iterator[Recording]:
    start: int | None = 0
    while start is not None and (segment := _segment_of(blob, start)) is not None:
        first_cluster, coding = segment.start, []
        for element in _children(blob, segment, deadline):
            if element.id == _CLUSTER or element.end is None:
                break
            first_cluster = element.end
            coding += _coding_in(blob, element, deadline)
        segment_id = _element_at(blob, start).end or 0
        size_field = range(segment_id + _SEGMENT_ID_BYTES, segment.start)
        yield Recording(start, size_field, first_cluster, segment.end, coding)
        start = segment.end


def as_one_segment(joined: list[Recording]) -> dict[int, bytes]:
    """The bytes to overwrite, by position, so that all their clusters lie in the first segment."""
    field, end = joined[0].size_field, joined[-1].end
    edits = {field.start: _size_bytes(None if end is None else end - field.stop, len(field))}
    for each in joined[1:]:
        hidden = each.first_cluster - each.start - 1 - _WIDEST_SIZE
        edits[each.start] = bytes(_VOID_AND_CRC[:1]) + _size_bytes(hidden, _WIDEST_SIZE)
    return edits


def _size_bytes(size: int | None, width: int) -> bytes:
    """A size that does not fit is left open."""
    marker = 1 << 7 * width
    stated = marker - 1 if size is None else min(size, marker - 1)
    return (marker | stated).to_bytes(width, "big")


def _segment_of(blob: Readable, position: int) -> _Element | None:
    """The segment of the file whose header is at that position."""
    header = _element_at(blob, position)
    if header.id != _EBML_HEADER or header.end is None:
        return None
    segment = _element_at(blob, header.end)
    return segment if segment.id == _SEGMENT else None


def _children(blob: Readable, parent: _Element, deadline: Deadline) -> Iterator[_Element]:
    position: int | None = parent.start
    while position is not None and position < min(parent.end or blob.size, blob.size):
        deadline.check("reading the video")
        yield (element := _element_at(blob, position))
        position = element.end


def _coding_in(blob: Readable, element: _Element, deadline: Deadline) -> list[bytes]:
    def values(parent: _Element, *ids: int) -> list[bytes]:
        found = (each for each in _children(blob, parent, deadline) if each.id in ids)
        return [blob.read(each.start, (each.end or each.start) - each.start) for each in found]

    if element.id == _INFO:
        return values(element, _TIMESTAMP_SCALE)
    coding = []
    if element.id == _TRACKS:
        for track in _children(blob, element, deadline):
            if track.id == _TRACK and values(track, _TRACK_TYPE) == [_VIDEO_TYPE]:
                coding += values(track, *_CODING)
    return coding


def declared_bytes(blob: Readable) -> int:
    """The file's size, going by its first segment; 0 if it does not say."""
    segment = _segment_of(blob, 0)
    return 0 if segment is None else segment.end or 0


def walk(blob: Readable, end_byte: int, declared: int, deadline: Deadline) -> Structure:
    """``end_byte`` is about where the last packet ends, and ``declared`` is ``declared_bytes``."""
    breaks, blocks = [], []
    position, cluster = 0, None
    last_start = None  # of the element that was just passed over
    while position + _LONGEST_HEADER <= blob.size:
        if position >= end_byte and position == declared:  # anything may follow the segment
            break
        if cluster is not None and position == cluster.end:
            cluster = None
        element = _element_at(blob, position)
        if element.id in (_SEGMENT, _CLUSTER) and _fits(element, cluster):
            deadline.check("reading the video")
            position, cluster = element.start, element if element.id == _CLUSTER else None
            last_start = None
        elif element.end is not None and _fits(element, cluster):
            if element.id in _BLOCKS:
                blocks.append((position, element.end))
            last_start, position = position, element.end
        else:
            if (
                cluster is None
                and position >= end_byte
                and not _follows_a_packet(position, end_byte)
            ):
                break  # in the index or the tags, which no frame depends on
            # An element that has lost bytes reaches into the clusters after it.
            search_from = (last_start or position) + 1
            found = occurrences(blob, _CLUSTER.to_bytes(4, "big"), search_from, deadline)
            next_cluster = next(found, blob.size)
            breaks.append(min(position, next_cluster))
            position, cluster, last_start = next_cluster, None, None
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
