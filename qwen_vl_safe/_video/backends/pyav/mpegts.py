"""Signs of damage in an MPEG transport stream, which has no index to hold it against.

It is a row of TS packets of one fixed size, each with a sync byte at its start. A video packet is
spread over many of them, and the last of those is padded:

    |G video....|G video....|G video.pad|G audio..pad|G video....|
"""

from __future__ import annotations

import numpy as np

from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.backends.pyav.table import PacketTable
from qwen_vl_safe._video.timeline import Mask

_TS_PACKETS = (
    (188, 0),
    (192, 4),
    (204, 0),
)  # each variant's size, and where the sync byte lies in it
_SYNC, _HAS_ADAPTATION_FIELD = 0x47, 0x20
_MOST_GAPS_EXAMINED = 1000
_MOST_BYTES_EXAMINED = 1 << 24


def damaged_packets(blob: Blob, table: PacketTable, flagged: Mask) -> Mask:
    damaged = np.zeros(len(table), bool)
    for number in np.flatnonzero(flagged).tolist():
        # The parser puts the flag one packet early. Joining two streams sets it too.
        after = number + 2
        splice = (
            after < len(table) and table.keyframe[after] and _in_sync(blob, table, number, after)
        )
        damaged[number:after] |= not splice
    # The continuity counter that sets the flag has only 16 values, so it misses some holes.
    steps = np.diff(table.dts)
    gaps = np.flatnonzero(steps > 1.5 * np.median(steps)).tolist() if len(steps) else []
    for number in gaps[:_MOST_GAPS_EXAMINED]:
        damaged[number] |= not _in_sync(blob, table, number, number + 1)
    return damaged


def _in_sync(blob: Blob, table: PacketTable, first: int, last: int) -> bool:
    """Whether whole TS packets, each with its sync byte, lie between two video packets."""
    start, end = int(table.position[first]), int(table.position[last])
    if start < 0 or end <= start:  # they share a TS packet
        return True
    data = blob.read(start, min(end - start, _MOST_BYTES_EXAMINED))
    return any(
        (end - start) % size == 0 and set(data[at::size]) == {_SYNC} for size, at in _TS_PACKETS
    )


def ends_aligned(blob: Blob, table: PacketTable) -> bool:
    return any((blob.size - int(table.position.max())) % size == 0 for size, _ in _TS_PACKETS)


def ends_unpadded(blob: Blob, stream_id: int) -> bool:
    """A frame's last TS packet is nearly always padded, and a cut frame's is not."""
    header = blob.read(blob.size - _TS_PACKETS[0][0], 4).ljust(4, b"\0")
    return (
        int.from_bytes(header[1:3], "big") & 0x1FFF == stream_id
        and not header[3] & _HAS_ADAPTATION_FIELD
    )
