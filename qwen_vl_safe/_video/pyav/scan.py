"""Lists a stream's packets without decoding them, and notes the damage that this shows."""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import av
import numpy as np

from qwen_vl_safe._formats import GAP_STEPS, mp4
from qwen_vl_safe._formats.parameter_sets import ParameterHistory, Preamble
from qwen_vl_safe._video.protocol import CannotReadError
from qwen_vl_safe._video.pyav import holes, truncation
from qwen_vl_safe._video.pyav.layout import MAX_REORDER, UNKNOWN, PacketTable
from qwen_vl_safe._video.pyav.mp4_index import from_mp4_index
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


@dataclass
class _Listing:
    """What one pass of the demuxer gives. A row is a video packet, in ``_row``'s order."""

    rows: list[tuple[int, ...]] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # of every stream, if tightly packed
    preambles: tuple[Preamble, ...] = ()
    end_byte: int = 0  # of the last packet of any stream
    end_s: float = 0.0
    ended_badly: bool = False
    new_parameters: bool = False  # for the codec, in the middle of an FLV


def list_packets(stream: OpenStream) -> PacketTable:
    rate = stream.video.guessed_rate or stream.video.average_rate
    nominal_fps = float(rate) if rate and 0 < float(rate) < 1000 else _FALLBACK_FPS
    table = from_mp4_index(stream, nominal_fps) if stream.format == "mov" else None
    table = _with_decodable_start(stream, table or _scan(stream, nominal_fps))
    if table.hidden.all():
        raise CannotReadError("no frame of its video stream can be shown")
    if stream.format == "mov":
        table = _ending_with_the_track(stream, table)
        if mp4.sample_entries(stream.blob, stream.video.index) > 1:
            # The demuxer then hands the parameters over, and a preamble would override them.
            table = replace(table, parameters_change=True, preambles=())
    return replace(table, sound_start_s=_sound_start_s(stream, table))


def _ending_with_the_track(stream: OpenStream, table: PacketTable) -> PacketTable:
    """A phone may give the last frame a long duration, and cut it short with an edit list."""
    last = int(np.where(table.hidden, UNKNOWN, table.pts).argmax())
    left = (stream.video.start_time or 0) + (stream.video.duration or 0) - int(table.pts[last])
    is_long = table.seconds(table.duration[last]) > GAP_STEPS / table.nominal_fps
    if not (is_long and 0 < left < table.duration[last]):
        return table
    duration = table.duration.copy()
    duration[last] = left
    return replace(table, duration=duration)


def _sound_start_s(stream: OpenStream, table: PacketTable) -> float | None:
    """When the sound starts. Sound that ends before the picture starts is another programme's."""
    starts = []
    for sound in stream.container.streams.audio:
        if sound.start_time is not None and sound.time_base:
            unit_s = sound.time_base.numerator / sound.time_base.denominator
            end_s = (sound.start_time + (sound.duration or math.inf)) * unit_s
            if stream.format != "mpegts" or end_s > table.seconds(table.pts[0]):
                starts.append(sound.start_time * unit_s)
    return min(starts, default=None)


def _demux(stream: OpenStream) -> _Listing:
    listing, skipped = _Listing(), False
    # Matroska keeps alpha beside each packet, and not every PyAV can tell how many bytes that is.
    has_alpha = "alpha_mode" in map(str.lower, stream.video.metadata)
    packed = stream.format in _TIGHTLY_PACKED and (HAS_PACKET_SIDE_DATA or not has_alpha)
    history = ParameterHistory(stream.codec, stream.decoder.extradata or b"")
    units_s: dict[int, float] = {}  # each stream's time base, which is slow to ask a packet for
    stream.blob.expect_full_read()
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
                listing.positions.append(position)
                # Laced audio packets share one position.
                listing.end_byte = max(position, listing.end_byte) + packet.size + extra
            if packet.stream_index not in units_s:
                units_s[packet.stream_index] = float(packet.time_base or 0)
            if packet.pts is not None:
                end = (packet.pts + (packet.duration or 0)) * units_s[packet.stream_index]
                listing.end_s = max(listing.end_s, end)
            listing.ended_badly = packet.is_corrupt
            if packet.stream_index == stream.video.index:
                if stream.format == "flv" and HAS_PACKET_SIDE_DATA and listing.rows:
                    listing.new_parameters |= packet.has_sidedata(_NEW_EXTRADATA)
                history.see(len(listing.rows), memoryview(packet), packet.is_keyframe)
                listing.rows.append(_row(packet, position, skipped, stream.codec))
                skipped = False
    except av.FFmpegError:  # what was listed so far can still be used
        listing.ended_badly = True
    listing.preambles = history.preambles()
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
        preambles=listing.preambles,
    )
    if stream.format == "avi":
        table = _timed_by_avi_index(stream, table)
    elif stream.format == "gif":
        table = _timed_as_in_browsers(table)
    whole = truncation.whole_packets(stream, table, bool(flagged[-1]))
    damaged = flagged & (np.arange(len(table)) < whole)
    if stream.format == "mpegts":
        table = holes.with_mpegts_damage(stream.blob, table, damaged)
    else:
        table = replace(table, damaged=damaged, after_hole=table.after_hole | damaged)
    if stream.format == "matroska":
        table = holes.with_matroska_damage(stream, table, listing.positions, listing.end_byte)
    elif stream.format == "flv":
        table = holes.with_flv_damage(stream.blob, table)
    table = truncation.cut_to(
        stream, table, whole, listing.end_byte, listing.end_s, listing.ended_badly
    )
    return holes.with_fragment_damage(stream, table) if stream.format == "mov" else table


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
