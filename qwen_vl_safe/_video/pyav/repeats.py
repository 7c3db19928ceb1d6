"""Finds a stretch that a file holds twice in a row, so that it can be read without it.

A download that is resumed from too early, or restarted and appended to its own first part, leaves:

    in the file   A B C D E C D E F G        A B C A B C D E F G
    read as       A B       C D E F G              A B C D E F G

Nothing is lost, and only a comparison of the bytes decides. Two recordings that were joined
differ in theirs, even where their timestamps repeat. A whole recording that is joined to itself is
meant to play again. It is told apart by how it goes on: the second copy ends where the first did.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np

from qwen_vl_safe._formats import occurrences, sniffing
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.pyav.layout import MAX_REORDER, UNKNOWN, PacketTable
from qwen_vl_safe._video.pyav.stream import OpenStream

# A transport stream starts with tables that recur all through it, so more of it is compared.
_HEAD_BYTES, _UNINDEXED_HEAD_BYTES = 64, 1024
_MOST_CANDIDATES = 8
_PIECE_BYTES = 1 << 16


class Repeat(NamedTuple):
    """Bytes from ``start`` up to ``again``, where the same bytes come again."""

    start: int
    again: int


class BlobWithoutRepeat(Blob):
    """Another blob, less one stretch. It does not own that blob."""

    def __init__(self, whole: Blob, repeat: Repeat) -> None:
        self._whole, self._start, self._length = whole, repeat.start, repeat.again - repeat.start
        self.size = whole.size - self._length

    def _read(self, offset: int, count: int) -> bytes:
        before = min(count, max(0, self._start - offset))
        after = self._whole.read(offset + before + self._length, count - before)
        return self._whole.read(offset, before) + after

    def descriptor(self) -> int:
        raise NotImplementedError("only PyAV reads this, through ``read``")

    def close(self) -> None:
        pass


def find_repeat(stream: OpenStream, table: PacketTable) -> Repeat | None:
    twins = _packets_with_one_pts(table)
    if not (twins or table.shows_damage):
        return None
    candidates = chain(twins, _returns_of_the_head(stream))
    return next((each for each in candidates if _is_repeated(stream, table, each)), None)


def _packets_with_one_pts(table: PacketTable) -> list[Repeat]:
    """The positions of a pair of them, for each of the commonest distances."""
    order = np.argsort(table.pts, kind="stable")
    same = np.flatnonzero(np.diff(table.pts[order]) == 0)
    first, second = order[same], order[same + 1]
    placed = (table.position[first] >= 0) & (table.position[second] > table.position[first])
    # Neighbours that share a pts are common in valid files, and a still picture's may be equal.
    may_be_still = (second - first == 1) & (table.size[first] == table.size[second])
    kept = placed & (table.pts[first] != UNKNOWN) & (~may_be_still | table.shows_damage)
    starts = table.position[first[kept]].tolist()
    distances = (table.position[second[kept]] - table.position[first[kept]]).tolist()
    start_at = dict(zip(distances, starts, strict=True))
    commonest = Counter(distances).most_common(_MOST_CANDIDATES)
    return [Repeat(start_at[distance], start_at[distance] + distance) for distance, _ in commonest]


def _returns_of_the_head(stream: OpenStream) -> Iterator[Repeat]:
    head = stream.blob.read(0, _UNINDEXED_HEAD_BYTES)
    if sniffing.is_indexed_container(head):
        head = head[:_HEAD_BYTES]
    found = occurrences(stream.blob, head, 0, stream.settings.deadline)
    for start, again in islice(pairwise(found), _MOST_CANDIDATES):
        yield Repeat(start, again)


def _is_repeated(stream: OpenStream, table: PacketTable, candidate: Repeat) -> bool:
    """Whether the bytes agree at that distance, for a stretch as long as the distance.

    A candidate may start anywhere in the first copy, so they are compared both ways from there.
    """
    size, distance = stream.blob.size, candidate.again - candidate.start
    ahead = _agreeing_bytes(stream, candidate, size - candidate.again, backwards=False)
    behind = _agreeing_bytes(stream, candidate, candidate.start, backwards=True)
    if ahead + behind < distance:
        return False
    copies = range(candidate.start - behind, candidate.again + ahead)
    fill_the_file = len(copies) == size and size % distance == 0
    return not (fill_the_file or _are_whole_recordings(table, copies, distance, size))


def _are_whole_recordings(table: PacketTable, copies: range, distance: int, size: int) -> bool:
    """Whether the copies in these bytes each start and end as a recording does.

    pts  0 1 2 3 | 0 1 2 3 | 0 1 2      joined: the clock starts anew after the second copy too
    pts  0 1 2 3 | 0 1 2 3 4 5 6        restarted: the second copy goes on where the first broke off
    """
    dated = (table.position >= 0) & (table.pts != UNKNOWN)
    position, steps = np.maximum.accumulate(table.position[dated]), np.diff(table.pts[dated])
    inside = np.flatnonzero((position >= copies.start) & (position < copies.stop))
    if len(inside) < 2:
        return False
    jumps = np.abs(steps) > MAX_REORDER * np.median(np.abs(steps))
    restarts = jumps | (table.keyframe[dated][1:] & (steps <= 0))
    is_start = np.concatenate([[True], restarts, [copies.stop == size]])  # the file's end is last
    last_packets = inside[:-1][is_start[inside[1:]]]
    in_next_copy = position[last_packets] + distance
    twins = position.searchsorted(in_next_copy[in_next_copy < copies.stop])
    if not len(twins) or twins.max() == len(position):
        return False
    return bool(is_start[inside[0]] and is_start[twins + 1].all())


def _agreeing_bytes(stream: OpenStream, places: Repeat, most: int, backwards: bool) -> int:
    for done in range(0, most, _PIECE_BYTES):
        stream.settings.deadline.check("reading the video")
        count = min(_PIECE_BYTES, most - done)
        offset = -done - count if backwards else done
        one, other = (
            np.frombuffer(stream.blob.read(at + offset, count), np.uint8) for at in places
        )
        differs = (one != other)[:: -1 if backwards else 1]
        if differs.any():
            return done + int(differs.argmax())
    return most
