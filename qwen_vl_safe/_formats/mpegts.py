"""Signs of damage in an MPEG transport stream, which has no index to hold it against.

It is a row of TS packets of one fixed size, each with a sync byte at its start. A video packet is
spread over many of them, and the last of those is padded:

    |G video....|G video....|G video.pad|G audio..pad|G video....|
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._formats import GAP_STEPS, Readable

# Each variant's size, and where the sync byte lies in it.
_TS_PACKETS = ((188, 0), (192, 4), (204, 0))
_SYNC, _HAS_ADAPTATION_FIELD, _HAS_PAYLOAD, _NULL_PID = 0x47, 0x20, 0x10, 0x1FFF
_MOST_GAPS_EXAMINED = 16
_MOST_BYTES_EXAMINED = 1 << 24
_TS_PACKETS_AROUND_A_GAP = 1024


class TransportStream:
    """The video's packets that have a time and a place, and the TS packets between them."""

    def __init__(
        self,
        blob: Readable,
        position: NDArray[np.int64],
        dts: NDArray[np.int64],
        keyframe: NDArray[np.bool_],
        flagged: NDArray[np.bool_],
    ) -> None:
        self._blob, self._position, self._keyframe, self._flagged = (
            blob,
            position,
            keyframe,
            flagged,
        )
        self._steps, self._lengths = np.diff(dts), np.diff(position)
        self._size, self._sync_at = min(
            _TS_PACKETS, key=lambda variant: np.count_nonzero(self._lengths % variant[0])
        )
        self._usual_step = np.median(self._steps)

    def damaged(self) -> NDArray[np.bool_]:
        damaged: NDArray[np.bool_] = np.append(self._lengths % self._size != 0, False)
        for number in np.flatnonzero(self._flagged).tolist():
            # The parser puts the flag one packet early.
            damaged[number : number + 2] |= not self._is_join(number + 2)
        # The counter has only 16 values, so it misses some holes. Those of other streams tell.
        longest = np.argsort(self._steps)[-_MOST_GAPS_EXAMINED:]
        for number in longest[self._steps[longest] > GAP_STEPS * self._usual_step].tolist():
            if not damaged[number] and not self._is_join(number + 1):
                in_sync = self._in_sync(number, number + 1)
                damaged[number] = not in_sync or self._any_counter_jumps(number)
        return damaged

    def _is_join(self, number: int) -> bool:
        """Whether another recording starts here, which makes every counter jump too.

        It starts with a keyframe, and with a new counter or a clock of its own.
        """
        if number >= len(self._position) or not self._keyframe[number]:
            return False
        step = self._steps[number - 1]
        skips_frames = GAP_STEPS * self._usual_step < step <= self._usual_step * len(self._steps)
        header = self._headers(int(self._position[number]), self._size)
        counts_afresh = bool(len(header)) and header[0, 3] & 15 == 0
        return (counts_afresh or not skips_frames) and self._in_sync(max(0, number - 2), number)

    def _in_sync(self, first: int, last: int) -> bool:
        """Whether whole TS packets, each with its sync byte, lie between two video packets."""
        start, length = int(self._position[first]), int(self._lengths[first:last].sum())
        headers = self._headers(start, min(max(length, 0), _MOST_BYTES_EXAMINED))
        return length % self._size == 0 and bool((headers[:, 0] == _SYNC).all())

    def _any_counter_jumps(self, number: int) -> bool:
        """Whether some stream's counter jumps across the bytes of this video packet."""
        start, end = self._position[number : number + 2].tolist()
        before = min(_TS_PACKETS_AROUND_A_GAP, start // self._size)
        own = min(end - start, _MOST_BYTES_EXAMINED) // self._size
        count = before + own + _TS_PACKETS_AROUND_A_GAP
        headers = self._headers(start - before * self._size, count * self._size).astype(np.int64)
        pids, counters = (headers[:, 1] << 8 | headers[:, 2]) & _NULL_PID, headers[:, 3] & 15
        counted = (
            (headers[:, 0] == _SYNC) & (headers[:, 3] & _HAS_PAYLOAD > 0) & (pids != _NULL_PID)
        )
        for pid in np.unique(pids[counted]):
            rows = np.flatnonzero(counted & (pids == pid))
            jumps = np.diff(counters[rows]) % 16 > 1  # a TS packet may be sent twice
            across = (rows[1:] > before) & (rows[:-1] < before + own)
            # A stream whose muxer never counts properly tells nothing.
            if (jumps & across).any() and jumps.sum() == 1:
                return True
        return False

    def _headers(self, start: int, length: int) -> NDArray[np.uint8]:
        """The first four bytes of each TS packet in a stretch."""
        data = self._blob.read(start, length)
        rows = np.frombuffer(data, np.uint8, len(data) - len(data) % self._size)
        return rows.reshape(-1, self._size)[:, self._sync_at : self._sync_at + 4]


def ends_aligned(blob: Readable, last_position: int) -> bool:
    return any((blob.size - last_position) % size == 0 for size, _ in _TS_PACKETS)


def ends_unpadded(blob: Readable, stream_id: int) -> bool:
    """A frame's last TS packet is nearly always padded, and a cut frame's is not."""
    header = blob.read(blob.size - _TS_PACKETS[0][0], 4).ljust(4, b"\0")
    return (
        int.from_bytes(header[1:3], "big") & 0x1FFF == stream_id
        and not header[3] & _HAS_ADAPTATION_FIELD
    )
