"""The boxes of an MP4 that list one track's samples. A sample is MP4's word for a packet."""

from __future__ import annotations

import numpy as np

from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.identify import Box, mp4_boxes
from qwen_vl_safe._video.backends.pyav.stream import OpenStream
from qwen_vl_safe._video.timeline import Indices

# Durations, offsets from dts to pts, keyframes and sizes.
_SAMPLE_TABLES = (b"stts", b"ctts", b"stss", b"stsz")


def boxes_at(blob: Blob, parent: Box | None, *path: bytes) -> list[Box]:
    """Every box at this path below ``parent``, or below the top of the file."""
    start, end = (0, blob.size) if parent is None else (parent.start, parent.end)
    found = [box for box in mp4_boxes(blob, start, end) if box.kind == path[0]]
    if len(path) == 1:
        return found
    return [inner for box in found for inner in boxes_at(blob, box, *path[1:])]


def words(blob: Blob, box: Box) -> Indices:
    """A full box's payload after its version and flags, as 32-bit numbers: at least one."""
    data = blob.read(box.start + 4, max(0, box.end - box.start - 4)).ljust(4, b"\0")
    return np.frombuffer(data, ">i4", len(data) // 4).astype(np.int64)


def track_of(stream: OpenStream) -> Box | None:
    tracks = boxes_at(stream.blob, None, b"moov", b"trak")
    return tracks[stream.video.index] if stream.video.index < len(tracks) else None


def sample_tables(blob: Blob, track: Box) -> dict[bytes, Indices]:
    return {
        box.kind: words(blob, box)
        for parent in boxes_at(blob, track, b"mdia", b"minf", b"stbl")
        for box in mp4_boxes(blob, parent.start, parent.end)
        if box.kind in _SAMPLE_TABLES
    }


def sample_entries(stream: OpenStream) -> int:
    """How many sets of codec parameters the track has. Joined clips can each bring their own."""
    track = track_of(stream)
    path = (b"mdia", b"minf", b"stbl", b"stsd")
    found = boxes_at(stream.blob, track, *path) if track else []
    return int(words(stream.blob, found[0])[0]) if found else 1


def per_sample(runs: Indices, count: int) -> Indices | None:
    """A run-length table as one value for each sample; None if it does not add up."""
    if not 0 < 2 * runs[0] < len(runs):
        return None
    repeats, values = runs[1 : 1 + 2 * runs[0]].reshape(-1, 2).T
    return np.repeat(values, repeats) if repeats.min() >= 0 and repeats.sum() == count else None


def samples_in_fragments(stream: OpenStream) -> int:
    """How many samples the fragments of a fragmented MP4 list for this track."""
    blob, count = stream.blob, 0
    for fragment in boxes_at(blob, None, b"moof", b"traf"):
        headers = boxes_at(blob, fragment, b"tfhd")
        if headers and words(blob, headers[0])[0] == stream.video.id:
            count += sum(max(0, int(words(blob, r)[0])) for r in boxes_at(blob, fragment, b"trun"))
    return count
