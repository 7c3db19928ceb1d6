"""Lists a stream's packets without decoding them, and notes the damage that this shows."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import av
import numpy as np

from qwen_vl_safe._formats import mp4
from qwen_vl_safe._video.protocol import CannotReadError
from qwen_vl_safe._video.pyav import truncation
from qwen_vl_safe._video.pyav.holes import (
    with_fragment_damage,
    with_matroska_damage,
    with_mpegts_damage,
)
from qwen_vl_safe._video.pyav.layout import MAX_REORDER, UNKNOWN, PacketTable
from qwen_vl_safe._video.pyav.stream import OpenStream
from qwen_vl_safe._video.pyav.truncation import avi_timestamps, lists_packets
from qwen_vl_safe._video.pyav.versions import HAS_PACKET_SIDE_DATA
from qwen_vl_safe.errors import DecodeError, EmptyVideoError

_DECODE_ORDER_ONLY = ("avi", "asf")  # they store no presentation times
_TIGHTLY_PACKED = ("matroska", "flv", "avi")  # unread bytes between packets are a sign of a hole
_STARTS_ANYWHERE = ("mpegts", "mpeg", "flv", "h264", "hevc", "mpegvideo", "m4v")
_PACKING_BYTES = 96
_NEW_EXTRADATA: Any = "new_extradata"
_LARGEST_EMPTY_MPEG4_PACKET = 19
_FALLBACK_FPS = 25.0
_SHORTEST_GIF_DELAY, _DEFAULT_GIF_DELAY = 2, 10  # in hundredths of a second, its time base


_ONE_FRAME_A_SAMPLE = ("h264", "hevc", "av1", "vp9")


@dataclass
class _Listing:
    """What one pass of the demuxer gives. A row is a video packet, in ``_row``'s order."""

    rows: list[tuple[int, ...]] = field(default_factory=list)
    end_byte: int = 0  # of the last packet of any stream
    end_s: float = 0.0
    ended_badly: bool = False
    new_parameters: bool = False  # for the codec, in the middle of an FLV


def list_packets(stream: OpenStream) -> PacketTable:
    rate = stream.video.guessed_rate or stream.video.average_rate
    nominal_fps = float(rate) if rate and 0 < float(rate) < 1000 else _FALLBACK_FPS
    table = _from_mp4_index(stream, nominal_fps) if stream.format == "mov" else None
    table = _with_decodable_start(stream, table or _scan(stream, nominal_fps))
    if stream.format == "mov" and mp4.sample_entries(stream.blob, stream.video.index) > 1:
        table = replace(table, parameters_change=True)
    if table.hidden.all():
        raise CannotReadError("no frame of its video stream can be shown")
    return table


def _demux(stream: OpenStream) -> _Listing:
    listing, skipped = _Listing(), False
    # Matroska keeps alpha beside each packet, and not every PyAV can tell how many bytes that is.
    has_alpha = "alpha_mode" in map(str.lower, stream.video.metadata)
    packed = stream.format in _TIGHTLY_PACKED and (HAS_PACKET_SIDE_DATA or not has_alpha)
    stream.rewind()
    try:
        for packet in stream.packets(every_stream=stream.format != "mov"):
            position = UNKNOWN if packet.pos is None else packet.pos
            if packed and position != UNKNOWN:
                skipped |= bool(listing.rows) and position - listing.end_byte > _PACKING_BYTES
                extra = (
                    _alpha_bytes(packet)
                    if stream.format == "matroska" and HAS_PACKET_SIDE_DATA
                    else 0
                )
                # Laced audio packets share one position.
                listing.end_byte = max(position, listing.end_byte) + packet.size + extra
            if packet.pts is not None and packet.time_base:
                end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                listing.end_s = max(listing.end_s, end)
            listing.ended_badly = packet.is_corrupt
            if packet.stream_index == stream.video.index:
                if stream.format == "flv" and HAS_PACKET_SIDE_DATA and listing.rows:
                    listing.new_parameters |= packet.has_sidedata(_NEW_EXTRADATA)
                listing.rows.append(_row(packet, position, skipped, stream.codec))
                skipped = False
    except av.FFmpegError:  # what was listed so far can still be used
        listing.ended_badly = True
    return listing


def _alpha_bytes(packet: av.Packet[Any]) -> int:
    kind: Any = "matroska_block_additional"
    return packet.get_sidedata(kind).data_size if packet.has_sidedata(kind) else 0


def _row(packet: av.Packet[Any], position: int, skipped: bool, codec: str) -> tuple[int, ...]:
    invisible = codec == "vp8" and not memoryview(packet)[0] & 0x10
    pts, dts = (
        UNKNOWN if t is None or abs(t) > -UNKNOWN // 4 else t for t in (packet.pts, packet.dts)
    )
    timing = (pts, dts, min(max(packet.duration or 0, 0), 2**40))
    flags = (packet.is_keyframe, packet.is_discard or invisible, packet.is_corrupt, skipped)
    return (*timing, packet.size, position, *flags)


def _scan(stream: OpenStream, nominal_fps: float) -> PacketTable:
    listing = _demux(stream)
    if not listing.rows:
        if listing.ended_badly or lists_packets(stream):
            raise DecodeError("the file is cut off before its first frame")
        raise EmptyVideoError("its video stream holds no frames")
    columns = np.array(listing.rows, np.int64).T
    pts, dts, duration, size, position = columns[:5]
    keyframe, hidden, flagged, skipped = columns[5:].astype(bool)
    may_reorder = bool(stream.decoder.has_b_frames)
    decode_order_only = stream.format in _DECODE_ORDER_ONLY
    # Such packets repeat the last frame, and the decoder gives nothing for them.
    has_empty = stream.codec == "mpeg4" and size.min() <= _LARGEST_EMPTY_MPEG4_PACKET
    table = PacketTable(
        stream.time_base,
        pts=dts if decode_order_only else pts,
        dts=dts,
        duration=duration,
        size=size,
        position=position,
        keyframe=keyframe,
        hidden=hidden,
        damaged=np.zeros(len(keyframe), bool),
        after_hole=skipped,
        nominal_fps=nominal_fps,
        may_reorder=may_reorder,
        one_frame_each=not (
            (decode_order_only and may_reorder) or has_empty or listing.new_parameters
        ),
    )
    if stream.format == "avi":
        table = _timed_by_avi_index(stream, table)
    elif stream.format == "gif":
        table = _timed_as_in_browsers(table)
    whole = truncation.whole_packets(stream, table, bool(flagged[-1]))
    damaged = flagged & (np.arange(len(table)) < whole)
    if stream.format == "mpegts":
        table = with_mpegts_damage(stream.blob, table, damaged)
    else:
        table = replace(table, damaged=damaged, after_hole=table.after_hole | damaged)
    if stream.format == "matroska":
        table = with_matroska_damage(stream, table, listing.end_byte)
    table = truncation.cut_to(
        stream, table, whole, listing.end_byte, listing.end_s, listing.ended_badly
    )
    return with_fragment_damage(stream, table) if stream.format == "mov" else table


def _timed_as_in_browsers(table: PacketTable) -> PacketTable:
    """GIFs are made for browsers, which show a frame for 0.1 s if its delay is under 0.02 s."""
    too_short = table.duration < _SHORTEST_GIF_DELAY
    if not too_short.any():
        return table
    duration = np.where(too_short, _DEFAULT_GIF_DELAY, table.duration)
    times = np.cumsum(duration) - duration
    # The demuxer knows nothing of these times, so decoding can start only at the first frame.
    keyframe = np.arange(len(table)) == 0
    return replace(table, pts=times, dts=times, duration=duration, keyframe=keyframe)


def _timed_by_avi_index(stream: OpenStream, table: PacketTable) -> PacketTable:
    """AVI is timed by counting packets, which would close a hole up unnoticed."""
    indexed = avi_timestamps(stream)
    if len(indexed) <= len(table) or not table.after_hole.any():
        # Nothing indexed is missing, so unread bytes are padding or the marks of repeated frames.
        return replace(table, after_hole=np.zeros(len(table), bool))
    times = np.array([indexed.get(p, t) for p, t in zip(table.position, table.dts, strict=True)])
    return replace(table, pts=times, dts=times)


def _with_decodable_start(stream: OpenStream, table: PacketTable) -> PacketTable:
    """Find out which frames at or before the first keyframe can be shown, by decoding them.

    A recording that was cut in mid-GOP starts with frames whose references are gone:

        stored  P B B P | I B B P      the first four give nothing, or garbage
                          . ? ?        these two are fine in a closed GOP, and lost in an open one
    """
    first_keyframe = int(table.keyframe.argmax())
    leading = np.flatnonzero(
        table.pts[first_keyframe : first_keyframe + MAX_REORDER] < table.pts[first_keyframe]
    )
    doubtful = first_keyframe + (int(leading[-1]) + 1 if len(leading) else 0)
    if table.hidden[:doubtful].all() or not table.one_frame_each:
        return table
    good_from, emitted, failed = first_keyframe, set(), False
    with closing(OpenStream(stream.blob, stream.settings)) as probe:
        packets = zip(range(doubtful + 1), probe.packets(), strict=False)
        for number, packet in [*packets, (0, None)]:
            if packet is not None:
                packet.pts = number
            try:
                frames = probe.decoder.decode(packet)
            except av.FFmpegError:
                failed = True
                continue
            for frame in frames:
                emitted.add(frame.pts)
                if frame.key_frame and frame.pts is not None:
                    good_from = min(good_from, frame.pts)
    unusable = np.zeros(len(table), bool)
    unusable[:doubtful] = [n < good_from or n not in emitted for n in range(doubtful)]
    unusable[first_keyframe] = False
    if table.damaged[:doubtful].any() or (
        failed and good_from and stream.format not in _STARTS_ANYWHERE
    ):
        return replace(table, damaged=table.damaged | unusable)
    return replace(table, hidden=table.hidden | unusable)


# A plain MP4's packet table, straight from its sample tables.
#
# Listing packets through the demuxer reads the whole file, so a short range of a long video would
# cost as much as the video is long. FFmpeg's own index lacks the pts, hence this reader. Its result
# is checked against the demuxer at both ends, and anything unusual is left to the scan.


def _from_mp4_index(stream: OpenStream, nominal_fps: float) -> PacketTable | None:
    table = _from_boxes(stream, nominal_fps) if stream.codec in _ONE_FRAME_A_SAMPLE else None
    try:
        return None if table is None else _confirmed(stream, table)
    except av.FFmpegError:  # the scan meets the same error, and keeps what comes before it
        return None


def _from_boxes(stream: OpenStream, nominal_fps: float) -> PacketTable | None:
    """Timestamps count from the first packet. The demuxer knows where an edit list puts that."""
    blob, count, track = (
        stream.blob,
        stream.video.frames,
        mp4.track_at(stream.blob, stream.video.index),
    )
    if track is None or count <= 0 or mp4.boxes_at(blob, None, b"moov", b"mvex"):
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
