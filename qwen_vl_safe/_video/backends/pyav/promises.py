"""What a container's own index lists, whether or not the file still holds it.

PyAV shows FFmpeg's index from release 17 on. Before that, it is read from the file's bytes.
"""

from __future__ import annotations

import numpy as np

from qwen_vl_safe._sources.identify import mp4_boxes
from qwen_vl_safe._video.backends.pyav import mp4_tables
from qwen_vl_safe._video.backends.pyav.stream import OpenStream
from qwen_vl_safe._video.backends.pyav.table import PacketTable
from qwen_vl_safe._video.backends.pyav.versions import HAS_INDEX_ENTRIES

_AVI_CHUNK_HEADER_BYTES = 8
_AVI_INDEX_ENTRY = np.dtype([("id", "S4"), ("flags", "<u4"), ("offset", "<u4"), ("size", "<u4")])


def lists_packets(stream: OpenStream) -> bool:
    if HAS_INDEX_ENTRIES:
        return bool(stream.video.frames or len(stream.video.index_entries))
    return bool(stream.video.frames or mp4_tables.samples_in_fragments(stream))


def mp4_frames(stream: OpenStream, table: PacketTable, whole: int, written: int) -> int | None:
    """The frames that an MP4 promises to show; None if it lists no more than the whole packets."""
    if HAS_INDEX_ENTRIES:
        entries = stream.video.index_entries
        if len(entries) <= whole:
            return None
        return sum(entry.size > 0 and not entry.is_discard for entry in entries)
    blob, track = stream.blob, mp4_tables.track_of(stream)
    tables = mp4_tables.sample_tables(blob, track) if track else {}
    sizes = tables.get(b"stsz", np.zeros(2, np.int64))
    in_header = int(sizes[1] if sizes[0] and len(sizes) > 1 else np.count_nonzero(sizes[2:]))
    in_fragments = mp4_tables.samples_in_fragments(stream)
    if in_header + in_fragments <= whole:
        return None
    steps = mp4_tables.per_sample(tables[b"stts"], len(sizes) - 2) if b"stts" in tables else None
    shown_for = stream.video.duration or 0
    if in_fragments or steps is None or not 0 < shown_for < steps.sum():
        return in_header + in_fragments - int(table.hidden.sum())
    # An edit list leaves samples out, so only the bytes can tell whether the file is cut too.
    cut = any(box.kind == b"mdat" and box.end > written for box in mp4_boxes(blob, 0, blob.size))
    return round(shown_for / steps.mean()) if cut else None


def avi_timestamps(stream: OpenStream) -> dict[int, int]:
    """The dts of each packet that an AVI's index lists, by the packet's position."""
    if HAS_INDEX_ENTRIES:
        entries = stream.video.index_entries
        return {entry.pos + _AVI_CHUNK_HEADER_BYTES: entry.timestamp for entry in entries}
    blob, position, movie_start = stream.blob, 12, 0
    while len(header := blob.read(position, 12)) == 12 and header[:4] != b"idx1":
        stream.settings.deadline.check("reading the video")
        size = int.from_bytes(header[4:8], "little")
        if header[8:] == b"movi":
            movie_start = position + _AVI_CHUNK_HEADER_BYTES
        position += _AVI_CHUNK_HEADER_BYTES + size + size % 2
    data = blob.read(position + _AVI_CHUNK_HEADER_BYTES, int.from_bytes(header[4:8], "little"))
    index = np.frombuffer(data, _AVI_INDEX_ENTRY, len(data) // _AVI_INDEX_ENTRY.itemsize)
    # Writers count offsets from the start of the movie list, or from that of the file.
    origin = movie_start if len(index) and index["offset"][0] < movie_start else 0
    ours = index[np.char.startswith(index["id"], b"%02dd" % stream.video.index)]
    return {
        origin + offset + _AVI_CHUNK_HEADER_BYTES: dts
        for dts, (_, _, offset, size) in enumerate(ours.tolist())
        if size
    }
