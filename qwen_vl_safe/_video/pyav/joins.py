"""Reads Matroska files that were joined with ``cat`` as one. FFmpeg stops after the second.

    in the file   |header|Segment|tracks|clusters| |header|Segment|tracks|clusters|
    read as       |header|Segment.................................................|
                                 |tracks|clusters| |Void.................|clusters|

No byte moves. Only the first recording's description of its tracks is heeded, so the reading ends
before any recording that describes its own otherwise.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from qwen_vl_safe._formats import matroska
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.pyav.layout import PacketTable


class JoinedRecordings(Blob):
    """Another blob, with a few of its bytes overwritten. It does not own that blob."""

    def __init__(self, whole: Blob, recordings: list[matroska.Recording]) -> None:
        first, self._whole = recordings[0], whole
        alike = list(takewhile(lambda each: each.coding == first.coding, recordings))
        self._declared_bytes = recordings[-1].end or whole.size
        self.size = min(alike[-1].end or whole.size, whole.size)
        self._edits = matroska.as_one_segment(alike)

    def with_the_rest_missing(self, table: PacketTable) -> PacketTable:
        """Marks what is cut off or left out. Its frames are estimated from its bytes."""
        if self.size >= self._declared_bytes:
            return table
        frames = round(len(table) * self._declared_bytes / self.size)
        return replace(table, truncated=True, declared_frames=frames, declared_end_s=0.0)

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
    return JoinedRecordings(blob, list(matroska.recordings(blob, deadline)))
