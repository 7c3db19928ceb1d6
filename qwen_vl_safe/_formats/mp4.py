"""The boxes of an MP4, and the tables in them. A sample is MP4's word for a packet."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._formats import Readable

Numbers = NDArray[np.int64]

_MOST_BOXES = 4096
# Durations, offsets from dts to pts, keyframes and sizes.
_SAMPLE_TABLES = (b"stts", b"ctts", b"stss", b"stsz")


class Box(NamedTuple):
    kind: bytes
    start: int  # of the payload
    end: int


class Samples(NamedTuple):
    position: Numbers
    size: Numbers
    seconds: NDArray[np.float64]  # when each is decoded, before any edit list


def mp4_boxes(blob: Readable, start: int, end: int) -> Iterator[Box]:
    """The boxes laid end to end in a stretch of an MP4. The last may claim to run past it."""
    for _ in range(_MOST_BOXES):
        header = blob.read(start, 16)
        if start + 8 > end or len(header) < 8:
            return
        (size, kind), payload = struct.unpack_from(">I4s", header), start + 8
        if size == 1 and len(header) == 16:
            size, payload = int.from_bytes(header[8:], "big"), start + 16
        size = size or end - start
        if start + size < payload:
            return
        yield Box(kind, payload, start + size)
        start += size


def boxes_at(blob: Readable, parent: Box | None, *path: bytes) -> list[Box]:
    """Every box at this path below ``parent``, or below the top of the file."""
    start, end = (0, blob.size) if parent is None else (parent.start, parent.end)
    found = [box for box in mp4_boxes(blob, start, end) if box.kind == path[0]]
    if len(path) == 1:
        return found
    return [inner for box in found for inner in boxes_at(blob, box, *path[1:])]


def words(blob: Readable, box: Box) -> NDArray[np.int64]:
    """A full box's payload after its version and flags, as 32-bit numbers: at least one."""
    data = blob.read(box.start + 4, max(0, box.end - box.start - 4)).ljust(4, b"\0")
    return np.frombuffer(data, ">i4", len(data) // 4).astype(np.int64)


def track_at(blob: Readable, index: int) -> Box | None:
    tracks = boxes_at(blob, None, b"moov", b"trak")
    return tracks[index] if index < len(tracks) else None


def sample_tables(
    blob: Readable, track: Box, kinds: tuple[bytes, ...] = _SAMPLE_TABLES
) -> dict[bytes, Numbers]:
    return {
        box.kind: words(blob, box)
        for parent in boxes_at(blob, track, b"mdia", b"minf", b"stbl")
        for box in mp4_boxes(blob, parent.start, parent.end)
        if box.kind in kinds
    }


def sample_positions(blob: Readable, track: Box) -> Numbers | None:
    """Each sample's byte offset; None if the tables do not add up, or give all samples one size.

    Samples lie end to end in chunks. One table has each chunk's offset, and another says how many
    samples the chunks hold, as rows of a first chunk and a count.
    """
    tables = sample_tables(blob, track, (b"stsz", b"stsc", b"stco", b"co64"))
    absent = np.zeros(1, np.int64)
    sizes, rows = tables.get(b"stsz", absent), tables.get(b"stsc", absent)
    if len(sizes) < 3 or sizes[0] or len(rows) < 4 or not 0 < 3 * rows[0] < len(rows):
        return None
    chunks = tables.get(b"stco", tables.get(b"co64", absent))[1:] & 0xFFFFFFFF
    if b"stco" not in tables:
        chunks = chunks[: len(chunks) // 2 * 2 : 2] << 32 | chunks[1::2]
    first_chunks, counts, _ = rows[1 : 1 + 3 * rows[0]].reshape(-1, 3).T
    repeats = np.diff(first_chunks, append=len(chunks) + 1)
    if first_chunks[0] != 1 or repeats.min() < 0 or counts.min() < 0:
        return None
    per_chunk, size = np.repeat(counts, repeats), sizes[2:]
    if per_chunk.sum() != len(size):
        return None
    chunk_of = np.repeat(np.arange(len(chunks)), per_chunk)
    bytes_before = np.cumsum(size) - size
    first_in_chunk = (np.cumsum(per_chunk) - per_chunk)[chunk_of]
    positions: Numbers = chunks[chunk_of] + bytes_before - bytes_before[first_in_chunk]
    return positions


def samples_of(blob: Readable, track: Box) -> Samples | None:
    positions, tables = sample_positions(blob, track), sample_tables(blob, track)
    headers = boxes_at(blob, track, b"mdia", b"mdhd")
    if positions is None or b"stts" not in tables or not headers:
        return None
    # Two dates come before the clock's rate. In version 1 they take 64 bits each.
    rate = words(blob, headers[0])[4 if blob.read(headers[0].start, 1) == b"\1" else 2 :]
    durations = per_sample(tables[b"stts"], len(positions))
    if durations is None or not len(rate) or rate[0] <= 0:
        return None
    return Samples(positions, tables[b"stsz"][2:], (np.cumsum(durations) - durations) / rate[0])


def sample_entries(blob: Readable, track_index: int) -> int:
    """How many sets of codec parameters the track has. Joined clips can each bring their own."""
    track = track_at(blob, track_index)
    path = (b"mdia", b"minf", b"stbl", b"stsd")
    found = boxes_at(blob, track, *path) if track else []
    return int(words(blob, found[0])[0]) if found else 1


def per_sample(runs: NDArray[np.int64], count: int) -> NDArray[np.int64] | None:
    """A run-length table as one value for each sample; None if it does not add up."""
    if not 0 < 2 * runs[0] < len(runs):
        return None
    repeats, values = runs[1 : 1 + 2 * runs[0]].reshape(-1, 2).T
    return np.repeat(values, repeats) if repeats.min() >= 0 and repeats.sum() == count else None


def samples_in_fragments(blob: Readable, track_id: int) -> int:
    """How many samples the fragments of a fragmented MP4 list for this track."""
    count = 0
    for fragment in boxes_at(blob, None, b"moof", b"traf"):
        headers = boxes_at(blob, fragment, b"tfhd")
        if headers and words(blob, headers[0])[0] == track_id:
            count += sum(max(0, int(words(blob, r)[0])) for r in boxes_at(blob, fragment, b"trun"))
    return count
