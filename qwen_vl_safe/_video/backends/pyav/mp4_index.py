"""A plain MP4's packet table, straight from its sample tables.

Listing packets through the demuxer reads the whole file, so a short range of a long video would
cost as much as the video is long. FFmpeg's own index lacks presentation times, hence this reader.
Its result is checked against the demuxer at both ends, and anything unusual is left to the scan.
"""

from __future__ import annotations

from itertools import islice

import av
import numpy as np

from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.identify import Box, mp4_boxes
from qwen_vl_safe._video.backends.pyav import endings
from qwen_vl_safe._video.backends.pyav.media import Media
from qwen_vl_safe._video.backends.pyav.table import REORDER_REACH, UNKNOWN, PacketTable
from qwen_vl_safe._video.timeline import Indices

_ONE_FRAME_A_SAMPLE = ("h264", "hevc", "av1", "vp9")


class _UnusualError(Exception):
    """The file needs the demuxer's full treatment."""


def read(media: Media, nominal_fps: float) -> PacketTable | None:
    if media.codec not in _ONE_FRAME_A_SAMPLE:
        return None
    try:
        return _read(media, nominal_fps)
    except (_UnusualError, av.FFmpegError):
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _UnusualError


def _children(blob: Blob, parent: Box, *path: bytes) -> list[Box]:
    found = [box for box in mp4_boxes(blob, parent.start, parent.end) if box.kind == path[0]]
    return (
        found if len(path) == 1 else [c for box in found for c in _children(blob, box, *path[1:])]
    )


def _words(blob: Blob, box: Box) -> Indices:
    """A full box's payload after its version and flags."""
    data = blob.read(box.start + 4, box.end - box.start - 4)
    _require(len(data) >= 4)
    return np.frombuffer(data, ">i4", len(data) // 4).astype(np.int64)


def _expanded(words: Indices, count: int) -> Indices:
    """A run-length table as one value per sample."""
    _require(0 < 2 * words[0] < len(words))
    repeats, values = words[1 : 1 + 2 * words[0]].reshape(-1, 2).T
    _require(repeats.min() >= 0 and repeats.sum() == count)
    return np.repeat(values, repeats)


def _read(media: Media, nominal_fps: float) -> PacketTable:
    blob, entries = media.blob, media.stream.index_entries
    count, file = len(entries), Box(b"", 0, blob.size)
    _require(count > 0 and count == media.stream.frames)
    first, last = entries[0], entries[count - 1]
    _require(not (first.is_discard or last.is_discard))
    _require(last.pos + last.size <= endings.written_bytes(media))
    tracks = _children(blob, file, b"moov", b"trak")
    _require(media.stream.index < len(tracks) and not _children(blob, file, b"moov", b"mvex"))
    track = tracks[media.stream.index]
    _require(all(_words(blob, box)[0] <= 1 for box in _children(blob, track, b"edts", b"elst")))
    tables = {
        box.kind: _words(blob, box)
        for parent in _children(blob, track, b"mdia", b"minf", b"stbl")
        for box in mp4_boxes(blob, parent.start, parent.end)
        if box.kind in (b"stts", b"ctts", b"stss", b"stsz")
    }
    _require(b"stts" in tables and len(tables.get(b"stsz", ())) == count + 2)
    duration, size = _expanded(tables[b"stts"], count), tables[b"stsz"][2:]
    dts = first.timestamp + np.cumsum(duration) - duration
    _require(dts[-1] == last.timestamp and duration.min() >= 0 and size.min() > 0)
    pts = dts + (_expanded(tables[b"ctts"], count) if b"ctts" in tables else 0)
    keys = tables[b"stss"][1:] - 1 if b"stss" in tables else np.arange(count)
    _require(len(keys) and keys[0] == keys.min() == 0 and keys.max() < count)
    key = np.zeros(count, bool)
    key[keys] = True

    head = list(islice(media.packets(), REORDER_REACH))
    _require(head and head[0].pts is not None)
    pts += (head[0].pts or 0) - pts[0]
    # The demuxer has the last word on when the last frame ends, and on what an edit hides.
    tail_start = max(0, count - REORDER_REACH)
    media.container.seek(int(pts[keys[keys <= tail_start].max()]), stream=media.stream)
    tail = list(media.packets())[tail_start - count :]
    for start, packets in ((0, head), (tail_start, tail)):
        _require(len(packets) == min(count, REORDER_REACH))
        for number, packet in enumerate(packets, start):
            _require((packet.pts, packet.size) == (pts[number], size[number]))
            _require(not (packet.is_discard or packet.is_corrupt))
            duration[number] = max(packet.duration or 0, 0)
    time_base, clear = media.stream.time_base, np.zeros(count, bool)
    assert time_base is not None
    return PacketTable(
        (time_base.numerator, time_base.denominator),
        *(pts, dts, duration, size, np.full(count, UNKNOWN), key, clear, clear, clear),
        nominal_fps=nominal_fps,
        has_delay=bool(media.decoder.has_b_frames),
    )
