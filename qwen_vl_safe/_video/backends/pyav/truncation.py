"""Whether a file was cut short, which packets survive, and how much it promised."""

from __future__ import annotations

import re
from dataclasses import fields, replace
from typing import Any

import av
import numpy as np

from qwen_vl_safe._video.backends.pyav import matroska, mpegts, promises
from qwen_vl_safe._video.backends.pyav.stream import OpenStream
from qwen_vl_safe._video.backends.pyav.table import MAX_REORDER, PacketTable
from qwen_vl_safe.errors import DecodeError

_ZERO_TAIL_BYTES = 512
_BACKWARD_STEP_BYTES = 1 << 20
_UNCOMPRESSED = ("rawvideo", "v210", "v410", "r210", "wrapped_avframe")  # black may be all zeros
_INDEX_BYTES, _INDEX_BYTES_PER_KEYFRAME = 1024, 48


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
        unpadded = mpegts.ends_unpadded(blob, stream.video.id) and _ends_in_gap(table)
        last_is_short |= written < blob.size or unpadded or not mpegts.ends_aligned(blob, table)
    elif stream.format == "gif":
        last_is_short |= blob.read(written - 1, 1) != b";"
    elif written < blob.size and (unwritten := table.position + table.size > written).any():
        return int(unwritten.argmax())
    return len(table) - last_is_short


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
    promised_frames, promised_end_s = int((~table.hidden).sum()), 0.0
    truncated = whole < len(table)
    if stream.format == "mov":
        if (listed := promises.mp4_frames(stream, table, whole, written_bytes(stream))) is not None:
            promised_frames, truncated = listed, listed > int((~table.hidden[:whole]).sum())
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
            promised_end_s = _promised_end_s(stream, table)
            reached_s = table.seconds((table.pts + table.duration).max()) if cut else end_s
            truncated |= ended_badly or promised_end_s - reached_s > 1.5 / table.nominal_fps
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
        promised_frames=promised_frames,
        promised_end_s=promised_end_s,
    )


def _ends_in_gap(table: PacketTable) -> bool:
    """Whether B-frames are missing before the last frame: stored I0 P3 B1 | B2 shows 0 1 . 3."""
    steps = np.diff(np.sort(table.pts[-MAX_REORDER:]))
    return len(steps) > 2 and bool(steps[-2:].max() > 1.5 * np.median(steps))


def _declared_bytes(stream: OpenStream) -> int:
    blob = stream.blob
    if stream.format == "avi":
        declared = int.from_bytes(blob.read(4, 4), "little")
        return 0 if declared == 2**32 - 1 else 8 + declared
    return matroska.declared_bytes(blob) if stream.format == "matroska" else 0


def _promised_end_s(stream: OpenStream, table: PacketTable) -> float:
    if stream.format == "avi":
        return table.seconds(stream.video.frames)
    # The container's duration includes longer audio, so the stream's own tag comes first.
    tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.video.metadata.get("DURATION", ""))
    if tag:
        return 3600 * float(tag[1]) + 60 * float(tag[2]) + float(tag[3])
    return (stream.container.duration or 0) / av.time_base
