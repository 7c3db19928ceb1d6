"""Whether a file was cut short, which packets survive, and how long its index says that it was."""

from __future__ import annotations

import re
from dataclasses import fields, replace
from typing import Any

import av
import numpy as np

from qwen_vl_safe._formats import GAP_STEPS, matroska, mp4, mpegts
from qwen_vl_safe._formats.mp4 import mp4_boxes
from qwen_vl_safe._video.pyav.layout import MAX_REORDER, PacketTable
from qwen_vl_safe._video.pyav.stream import OpenStream
from qwen_vl_safe._video.pyav.versions import HAS_INDEX_ENTRIES
from qwen_vl_safe.errors import DecodeError

_ZERO_TAIL_BYTES, _FEW_ZEROS = 512, 8
_BACKWARD_STEP_BYTES = 1 << 20
_UNCOMPRESSED = ("rawvideo", "v210", "v410", "r210", "wrapped_avframe")  # black may be all zeros
_INDEX_BYTES, _INDEX_BYTES_PER_KEYFRAME = 1024, 48
_AVI_CHUNK_HEADER_BYTES = 8
_AVI_INDEX_ENTRY = np.dtype([("id", "S4"), ("flags", "<u4"), ("offset", "<u4"), ("size", "<u4")])


def written_bytes(stream: OpenStream) -> int:
    """The file's size, less the zeros that an unfinished pre-allocated download ends with."""
    blob, end = stream.blob, stream.blob.size
    if stream.codec in _UNCOMPRESSED or any(blob.read(max(0, end - _ZERO_TAIL_BYTES))):
        return end
    while end > 0:
        stream.settings.deadline.check("reading the video")
        start = max(0, end - _BACKWARD_STEP_BYTES)
        if kept := len(blob.read(start, end - start).rstrip(b"\0")):
            return start + kept
        end = start
    return 0


def whole_packets(stream: OpenStream, table: PacketTable, last_is_short: bool) -> int:
    """How many of the packets, counted from the first, are all there."""
    blob, written = stream.blob, written_bytes(stream)
    if stream.format == "mpegts":  # its packets have no length, so a short one looks whole
        header = mpegts.last_header(blob, int(table.position.max()))
        last_is_short |= (
            written < blob.size
            or header is None
            or (mpegts.is_unpadded(header, stream.video.id) and _ends_in_gap(table))
        )
    elif stream.format == "gif":
        last_is_short |= blob.read(written - 1, 1) != b";"
    elif written < blob.size and (unwritten := table.position + table.size > written).any():
        first = int(unwritten.argmax())
        if first < len(table) - 1 or not _is_last_packet_padded(stream, table, written):
            return first
    return len(table) - last_is_short


def _is_last_packet_padded(stream: OpenStream, table: PacketTable, written: int) -> bool:
    """Whether the zeros that it ends with are its encoder's own.

    A few may end any packet, and run on into silent sound. More are padding if other packets have
    them too. MPEG-1 and MPEG-2 may pad any packet, but their decoder reports an unfinished picture.
    """
    ends = table.position + table.size
    if table.position[-1] >= written:
        return False
    if ends[-1] - written <= _FEW_ZEROS or stream.codec in ("mpeg1video", "mpeg2video"):
        return True
    tails = (
        stream.blob.read(end - _FEW_ZEROS, _FEW_ZEROS) for end in ends[-MAX_REORDER:-1].tolist()
    )
    return bytes(_FEW_ZEROS) in tails


def cut_to(
    stream: OpenStream,
    table: PacketTable,
    whole: int,
    end_byte: int,
    end_s: float,
    ended_badly: bool,
) -> PacketTable:
    """The table without its incomplete packets. The ends are those of any stream's last packet."""
    if whole == 0:
        raise DecodeError("the file is cut off inside its first frame")
    declared_frames, declared_end_s = int((~table.hidden).sum()), 0.0
    truncated = whole < len(table)
    if stream.format == "mov":
        if (
            listed := _declared_mp4_frames(stream, table, whole, written_bytes(stream))
        ) is not None:
            declared_frames, truncated = listed, listed > int((~table.hidden[:whole]).sum())
    elif stream.format != "mpegts":
        # A header that overstates the duration is common, so the bytes must show a cut too.
        index_bytes = _INDEX_BYTES + _INDEX_BYTES_PER_KEYFRAME * int(table.keyframe.sum())
        unread = stream.format in ("matroska", "flv") and stream.blob.size - end_byte > index_bytes
        cut = (
            truncated
            or ended_badly
            or bool(table.damaged[-1])
            or _declared_bytes(stream) > stream.blob.size
        )
        if cut or unread:
            declared_end_s = _declared_end_s(stream, table)
            reached_s = table.seconds((table.pts + table.duration).max()) if cut else end_s
            truncated |= ended_badly or declared_end_s - reached_s > GAP_STEPS / table.nominal_fps
            # With reordering, the last frames to be stored are not the last to be shown.
            truncated |= cut and _ends_in_gap(table)
    columns: dict[str, Any] = {
        column.name: value[:whole]
        for column in fields(table)
        if isinstance(value := getattr(table, column.name), np.ndarray)
    }
    return replace(
        table,
        **columns,
        truncated=bool(truncated),
        declared_frames=declared_frames,
        declared_end_s=declared_end_s,
    )


def _ends_in_gap(table: PacketTable) -> bool:
    """Whether B-frames are missing before the last frame: stored I0 P3 B1 | B2 shows 0 1 . 3."""
    steps = np.diff(np.sort(table.pts[-MAX_REORDER:]))
    return len(steps) > 2 and bool(steps[-2:].max() > GAP_STEPS * np.median(steps))


def _declared_bytes(stream: OpenStream) -> int:
    blob = stream.blob
    if stream.format == "avi":
        declared = int.from_bytes(blob.read(4, 4), "little")
        return 0 if declared == 2**32 - 1 else 8 + declared
    return matroska.declared_bytes(blob) if stream.format == "matroska" else 0


def _declared_end_s(stream: OpenStream, table: PacketTable) -> float:
    if stream.format == "avi":
        return table.seconds(stream.video.frames)
    # The container's duration includes longer audio, so the stream's own tag comes first.
    tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.video.metadata.get("DURATION", ""))
    if tag:
        return 3600 * float(tag[1]) + 60 * float(tag[2]) + float(tag[3])
    return (stream.container.duration or 0) / av.time_base


# What a container's own index lists, whether or not the file still holds it.
#
# PyAV shows FFmpeg's index from release 17 on. Before that, it is read from the file's bytes.


def lists_packets(stream: OpenStream) -> bool:
    if HAS_INDEX_ENTRIES:
        return bool(stream.video.frames or len(stream.video.index_entries))
    return bool(stream.video.frames or mp4.samples_in_fragments(stream.blob, stream.video.id))


def _declared_mp4_frames(
    stream: OpenStream, table: PacketTable, whole: int, written: int
) -> int | None:
    """The frames that an MP4 lists to be shown; None if it lists no more than the whole packets."""
    if HAS_INDEX_ENTRIES:
        entries = stream.video.index_entries
        if len(entries) <= whole:
            return None
        return sum(entry.size > 0 and not entry.is_discard for entry in entries)
    blob, track = stream.blob, mp4.track_at(stream.blob, stream.video.index)
    tables = mp4.sample_tables(blob, track) if track else {}
    sizes = tables.get(b"stsz", np.zeros(2, np.int64))
    in_header = int(sizes[1] if sizes[0] and len(sizes) > 1 else np.count_nonzero(sizes[2:]))
    in_fragments = mp4.samples_in_fragments(stream.blob, stream.video.id)
    if in_header + in_fragments <= whole:
        return None
    steps = mp4.per_sample(tables[b"stts"], len(sizes) - 2) if b"stts" in tables else None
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
