"""A plain MP4's packet table, straight from its sample tables.

Listing packets through the demuxer reads the whole file, so a short range of a long video would
cost as much as the video is long. FFmpeg's own index lacks the pts, hence this reader. Its result
is checked against the demuxer at both ends, and anything unusual is left to the scan.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from typing import Any

import av
import numpy as np

from qwen_vl_safe._video.backends.pyav import mp4_tables, truncation
from qwen_vl_safe._video.backends.pyav.stream import OpenStream
from qwen_vl_safe._video.backends.pyav.table import MAX_REORDER, UNKNOWN, PacketTable

_ONE_FRAME_A_SAMPLE = ("h264", "hevc", "av1", "vp9")


def read(stream: OpenStream, nominal_fps: float) -> PacketTable | None:
    table = _from_boxes(stream, nominal_fps) if stream.codec in _ONE_FRAME_A_SAMPLE else None
    try:
        return None if table is None else _confirmed(stream, table)
    except av.FFmpegError:  # the scan meets the same error, and keeps what comes before it
        return None


def _from_boxes(stream: OpenStream, nominal_fps: float) -> PacketTable | None:
    """Timestamps count from the first packet. The demuxer knows where an edit list puts that."""
    blob, count, track = stream.blob, stream.video.frames, mp4_tables.track_of(stream)
    if track is None or count <= 0 or mp4_tables.boxes_at(blob, None, b"moov", b"mvex"):
        return None
    edit_lists = mp4_tables.boxes_at(blob, track, b"edts", b"elst")
    if any(mp4_tables.words(blob, each)[0] > 1 for each in edit_lists):
        return None
    tables = mp4_tables.sample_tables(blob, track)
    if b"stts" not in tables or len(tables.get(b"stsz", ())) != count + 2:
        return None
    size, duration = tables[b"stsz"][2:], mp4_tables.per_sample(tables[b"stts"], count)
    pts_offset = mp4_tables.per_sample(tables.get(b"ctts", np.array([1, count, 0])), count)
    keyframes = tables[b"stss"][1:] - 1 if b"stss" in tables else np.arange(count)
    if duration is None or pts_offset is None or duration.min() < 0 or size.min() <= 0:
        return None
    if not (len(keyframes) and keyframes[0] == keyframes.min() == 0 and keyframes.max() < count):
        return None
    dts, nowhere = np.cumsum(duration) - duration, np.zeros(count, bool)
    keyframe = nowhere.copy()
    keyframe[keyframes] = True
    return PacketTable(
        stream.time_base,
        pts=dts + pts_offset - pts_offset[0],
        dts=dts,
        duration=duration,
        size=size,
        position=np.full(count, UNKNOWN),
        keyframe=keyframe,
        hidden=nowhere,
        damaged=nowhere,
        after_hole=nowhere,
        nominal_fps=nominal_fps,
        may_reorder=bool(stream.decoder.has_b_frames),
    )


def _confirmed(stream: OpenStream, table: PacketTable) -> PacketTable | None:
    """The demuxer has the last word on when the last frame ends, and on what an edit hides."""
    checked = min(len(table), MAX_REORDER)
    head = list(islice(stream.packets(), checked))
    if not head or head[0].pts is None or head[0].dts is None:
        return None
    table = replace(table, pts=table.pts + head[0].pts, dts=table.dts + head[0].dts)
    tail_start = len(table) - checked
    stream.seek(int(table.dts[tail_start]), any_frame=True)
    tail = list(stream.packets())[-checked:]
    for start, packets in ((0, head), (tail_start, tail)):
        if len(packets) < checked:
            return None
        for number, packet in enumerate(packets, start):
            if not _matches(packet, table, number):
                return None
            table.duration[number] = max(packet.duration or 0, 0)
    is_all_there = (tail[-1].pos or 0) + tail[-1].size <= truncation.written_bytes(stream)
    return table if is_all_there else None


def _matches(packet: av.Packet[Any], table: PacketTable, number: int) -> bool:
    listed = (table.pts[number], table.dts[number], table.size[number])
    flagged = packet.is_discard or packet.is_corrupt
    return (packet.pts, packet.dts, packet.size) == listed and not flagged
