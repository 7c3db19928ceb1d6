"""Lists a stream's packets without decoding them, and notes the damage that this shows."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import av
import numpy as np

from qwen_vl_safe._video.backends.protocol import CannotReadError
from qwen_vl_safe._video.backends.pyav import endings, mp4_index, transport
from qwen_vl_safe._video.backends.pyav.media import Media
from qwen_vl_safe._video.backends.pyav.table import REORDER_REACH, UNKNOWN, PacketTable
from qwen_vl_safe.errors import DecodeError, EmptyVideoError

_DECODE_ORDER_ONLY = ("avi", "asf")  # they store no presentation times
_TIGHTLY_PACKED = ("matroska", "flv", "avi")  # unread bytes between packets are a sign of a hole
_STARTS_ANYWHERE = ("mpegts", "mpeg", "flv", "h264", "hevc", "mpegvideo", "m4v")
_PACKING_BYTES = 96
_LARGEST_EMPTY_MPEG4_PACKET = 19
_FALLBACK_FPS = 25.0


@dataclass
class _Listing:
    rows: list[tuple[int, ...]] = field(default_factory=list)
    end_byte: int = 0  # of the last packet of any stream
    end_s: float = 0.0
    ended_badly: bool = False


def list_packets(media: Media) -> PacketTable:
    rate = media.stream.guessed_rate or media.stream.average_rate
    nominal_fps = float(rate) if rate and 0 < float(rate) < 1000 else _FALLBACK_FPS
    table = mp4_index.read(media, nominal_fps) if media.format == "mov" else None
    table = _with_decodable_start(media, table or _scan(media, nominal_fps))
    if table.hidden.all():
        raise CannotReadError("no frame of its video stream can be shown")
    return table


def _demux(media: Media) -> _Listing:
    listing, skipped = _Listing(), False
    packed = media.format in _TIGHTLY_PACKED
    media.rewind()
    try:
        for packet in media.packets(every_stream=media.format != "mov"):
            position = UNKNOWN if packet.pos is None else packet.pos
            if packed and position != UNKNOWN:
                skipped |= bool(listing.rows) and position - listing.end_byte > _PACKING_BYTES
                extra = _alpha_bytes(packet) if media.format == "matroska" else 0
                # Laced audio packets share one position.
                listing.end_byte = max(position, listing.end_byte) + packet.size + extra
            if packet.pts is not None and packet.time_base:
                end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                listing.end_s = max(listing.end_s, end)
            listing.ended_badly = packet.is_corrupt
            if packet.stream_index == media.stream.index:
                listing.rows.append(_row(packet, position, skipped, media.codec))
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


def _scan(media: Media, nominal_fps: float) -> PacketTable:
    listing = _demux(media)
    if not listing.rows:
        if listing.ended_badly or media.stream.frames or len(media.stream.index_entries):
            raise DecodeError("the file is cut off before its first frame")
        raise EmptyVideoError("its video stream holds no frames")
    columns = np.array(listing.rows, np.int64).T
    pts, dts, duration, size, position = columns[:5]
    key, hidden, flagged, skipped = columns[5:].astype(bool)
    has_delay = bool(media.decoder.has_b_frames)
    decode_order_only = media.format in _DECODE_ORDER_ONLY
    # Such packets repeat the last frame, and the decoder gives nothing for them.
    has_empty = media.codec == "mpeg4" and size.min() <= _LARGEST_EMPTY_MPEG4_PACKET
    time_base: Any = media.stream.time_base
    table = PacketTable(
        (time_base.numerator, time_base.denominator),
        *(dts if decode_order_only else pts, dts, duration, size, position, key, hidden),
        broken=np.zeros(len(key), bool),
        near_hole=skipped,
        nominal_fps=nominal_fps,
        has_delay=has_delay,
        countable=not ((decode_order_only and has_delay) or has_empty),
    )
    if media.format == "avi":
        table = _timed_by_avi_index(media, table)
    whole = endings.whole_packets(media, table, bool(flagged[-1]))
    broken = flagged & (np.arange(len(table)) < whole)
    if media.format == "mpegts":
        broken = transport.broken_packets(media.blob, table, broken)
    table = replace(table, broken=broken, near_hole=table.near_hole | broken)
    return endings.cut_to(media, table, whole, listing.end_byte, listing.end_s, listing.ended_badly)


def _timed_by_avi_index(media: Media, table: PacketTable) -> PacketTable:
    """AVI is timed by counting packets, which would close a hole up unnoticed."""
    entries = media.stream.index_entries
    if len(entries) <= len(table) or not table.near_hole.any():
        # Nothing indexed is missing, so unread bytes are padding or the marks of repeated frames.
        return replace(table, near_hole=np.zeros(len(table), bool))
    chunk_header = 8
    indexed = {entry.pos + chunk_header: entry.timestamp for entry in entries}
    times = np.array([indexed.get(p, t) for p, t in zip(table.position, table.dts, strict=True)])
    return replace(table, pts=times, dts=times)


def _with_decodable_start(media: Media, table: PacketTable) -> PacketTable:
    """Find out which frames at or before the first keyframe can be shown, by decoding them."""
    first_key = int(table.key.argmax())
    leading = np.flatnonzero(
        table.pts[first_key : first_key + REORDER_REACH] < table.pts[first_key]
    )
    doubtful = first_key + (int(leading[-1]) + 1 if len(leading) else 0)
    if table.hidden[:doubtful].all() or not table.countable:
        return table
    good_from, emitted, failed = first_key, set(), False
    with closing(Media(media.blob, media.settings)) as probe:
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
    unusable[first_key] = False
    if failed and good_from and media.format not in _STARTS_ANYWHERE:
        return replace(table, broken=table.broken | (np.arange(len(table)) < good_from))
    return replace(table, hidden=table.hidden | unusable)
