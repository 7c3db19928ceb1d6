"""Files that were joined with ``cat``, of which FFmpeg reads only the first one or two.

Matroska files are read as one:

    in the file   |header|Segment|tracks|clusters| |header|Segment|tracks|clusters|
    read as       |header|Segment.................................................|
                                 |tracks|clusters| |Void.................|clusters|

No byte moves. Only the first recording's description of its tracks is heeded, so the reading ends
before any recording that describes its own otherwise. Of other containers, the rest is reported.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from qwen_vl_safe._formats import matroska, occurrences
from qwen_vl_safe._formats.mp4 import boxes_at
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.pyav.layout import PacketTable
from qwen_vl_safe._video.pyav.stream import OpenStream

_SIGNATURE_BYTES = {"flv": 9, "asf": 16, "ivf": 8}


class JoinedRecordings(Blob):
    """Another blob, with a few of its bytes overwritten. It does not own that blob."""

    def __init__(self, whole: Blob, deadline: Deadline) -> None:
        recordings = list(matroska.recordings(whole, deadline))
        first, self._whole, self._deadline = recordings[0], whole, deadline
        alike = list(takewhile(lambda each: each.coding == first.coding, recordings))
        self._declared_bytes = recordings[-1].end or whole.size
        self.size = min(alike[-1].end or whole.size, whole.size)
        self._edits = matroska.as_one_segment(alike)

    def with_the_rest_missing(self, table: PacketTable) -> PacketTable:
        unread = matroska.next_file(self, int(table.position.max()), self._deadline)
        return _with_share_read(table, (unread or self.size) / self._declared_bytes)

    def _read(self, offset: int, count: int) -> bytes:
        data = bytearray(self._whole.read(offset, count))
        for position, edit in self._edits.items():
            start, end = max(position, offset), min(position + len(edit), offset + count)
            if start < end:
                data[start - offset : end - offset] = edit[start - position : end - position]
        return bytes(data)

    def expect_full_read(self) -> None:
        self._whole.expect_full_read()

    def descriptor(self) -> int:
        raise NotImplementedError("only PyAV reads this, through ``read``")

    def close(self) -> None:
        pass


def joined_recordings(blob: Blob, deadline: Deadline) -> JoinedRecordings | None:
    """None for any other file."""
    if not matroska.is_joined(blob):
        return None
    return JoinedRecordings(blob, deadline)


def with_later_files_missing(stream: OpenStream, table: PacketTable) -> PacketTable:
    """Marks the table as cut off if another file starts after all that it lists."""
    blob, second = stream.blob, None
    deadline, last_packet = stream.settings.deadline, max(1, int(table.position.max()))
    if stream.format == "mov" and not table.truncated:
        headers = boxes_at(blob, None, b"ftyp")
        if len(headers) > 1 and table.position.max() < headers[1].start:
            second = headers[1].start
    elif stream.format in _SIGNATURE_BYTES:
        signature = blob.read(0, _SIGNATURE_BYTES[stream.format])
        second = next(occurrences(blob, signature, last_packet, deadline), None)
    elif stream.format == "matroska" and not matroska.declared_bytes(blob):
        second = matroska.next_file(blob, last_packet, deadline)
    return table if second is None else _with_share_read(table, second / blob.size)


def _with_share_read(table: PacketTable, share: float) -> PacketTable:
    """The frames that are left out are estimated from their bytes."""
    if share >= 1:
        return table
    frames = round(len(table) / share)
    return replace(table, truncated=True, declared_frames=frames, declared_end_s=0.0)
