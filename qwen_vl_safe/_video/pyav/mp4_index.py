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

from qwen_vl_safe._formats import mp4
from qwen_vl_safe._formats.framing import NAL_SYNTAX
from qwen_vl_safe._formats.parameter_sets import ParameterHistory, Preamble
from qwen_vl_safe._sources.ranged import RangedBlob
from qwen_vl_safe._video.pyav import truncation
from qwen_vl_safe._video.pyav.layout import MAX_REORDER, UNKNOWN, PacketTable
from qwen_vl_safe._video.pyav.stream import OpenStream
from qwen_vl_safe._video.timeline import Indices

_ONE_FRAME_A_SAMPLE = ("h264", "hevc", "av1", "vp9")
_PEEKED_BYTES = 2048  # of a packet, whose parameter sets come first
_MOST_KEYFRAMES_PEEKED_AT = 256


def from_mp4_index(stream: OpenStream, nominal_fps: float) -> PacketTable | None:
    track = mp4.track_at(stream.blob, stream.video.index)
    if track is None or stream.codec not in _ONE_FRAME_A_SAMPLE:
        return None
    table = _from_boxes(stream, track, nominal_fps)
    try:
        table = None if table is None else _confirmed(stream, table)
    except av.FFmpegError:  # the scan meets the same error, and keeps what comes before it
        return None
    if table is None or stream.codec not in NAL_SYNTAX:
        return table
    position = mp4.sample_positions(stream.blob, track)
    if position is None or len(position) != len(table):
        return None
    return replace(table, preambles=_preambles(stream, table, position))


def _from_boxes(stream: OpenStream, track: mp4.Box, nominal_fps: float) -> PacketTable | None:
    """Timestamps count from the first packet. The demuxer knows where an edit list puts that."""
    blob, count = stream.blob, stream.video.frames
    if count <= 0 or mp4.boxes_at(blob, None, b"moov", b"mvex"):
        return None
    edit_lists = mp4.boxes_at(blob, track, b"edts", b"elst")
    if any(mp4.words(blob, each)[0] > 1 for each in edit_lists):
        return None
    tables = mp4.sample_tables(blob, track)
    if b"stts" not in tables or len(tables.get(b"stsz", ())) != count + 2:
        return None
    size, duration = tables[b"stsz"][2:], mp4.per_sample(tables[b"stts"], count)
    pts_offset = mp4.per_sample(tables.get(b"ctts", np.array([1, count, 0])), count)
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


def _preambles(stream: OpenStream, table: PacketTable, position: Indices) -> tuple[Preamble, ...]:
    """Looks for parameter sets in the packets, with as few reads as the file's habits allow.

    Most writers put them in no packet, or in every keyframe, and a seek then needs no help. One
    that sends them only when they change shows it by keyframes of both kinds, or by the tag
    ``avc3``. Only then are all packets looked at or, where each read is a request, all keyframes.
    In a remote or a long file, the first keyframe, and perhaps the last, stand for the others.
    """
    blob, keyframes = stream.blob, np.flatnonzero(table.keyframe)

    def peek_at(numbers: Indices) -> tuple[list[bool], tuple[Preamble, ...]]:
        history, has_sets = ParameterHistory(stream.codec, stream.decoder.extradata or b""), []
        spans = position[numbers].tolist(), table.size[numbers].clip(0, _PEEKED_BYTES).tolist()
        for number, start, count in zip(numbers.tolist(), *spans, strict=True):
            stream.settings.deadline.check("reading the video")
            has_sets.append(
                history.see(number, blob.read(start, count), table.keyframe.item(number))
            )
        return has_sets, history.preambles()

    remote = blob if isinstance(blob, RangedBlob) and not blob.is_complete else None
    is_cheap = remote is None and len(keyframes) <= _MOST_KEYFRAMES_PEEKED_AT
    has_sets, preambles = peek_at(keyframes if is_cheap else keyframes[:1])
    if not (any(has_sets) or stream.decoder.codec_tag == "avc3"):
        return preambles
    if not is_cheap:
        has_sets, preambles = peek_at(keyframes[[0, -1]])
    if all(has_sets):
        return preambles
    if remote is None:
        return peek_at(np.arange(len(table)))[1]
    remote.prefetch(position[keyframes], position[keyframes] + _PEEKED_BYTES, closing_gaps=False)
    return peek_at(keyframes)[1]
