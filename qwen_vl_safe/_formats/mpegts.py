"""Signs of damage in an MPEG transport stream, which has no index to hold it against.

It is a row of TS packets of one fixed size, each with a sync byte at its start. A video packet is
spread over many of them, and the last of those is padded:

    |G video....|G video....|G video.pad|G audio..pad|G video....|
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._formats import GAP_STEPS, Readable


class _Variant(NamedTuple):
    size: int  # of a TS packet
    sync_at: int  # where its sync byte lies, counted from the position that FFmpeg gives for it
    from_sync: int  # how many of its bytes there are from the sync byte on


# Blu-ray puts 4 bytes of time before each packet, and DVB puts 16 bytes of parity after it.
# FFmpeg's positions count both as lying before.
_VARIANTS = (_Variant(188, 0, 188), _Variant(192, 4, 188), _Variant(204, 16, 204))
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
        self._blob, self._position = blob, position
        self._keyframe, self._flagged = keyframe, flagged
        self._steps, self._lengths = np.diff(dts), np.diff(position)
        self._size, self._sync_at, _ = min(
            _VARIANTS, key=lambda variant: np.count_nonzero(self._lengths % variant.size)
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


def last_header(blob: Readable, last_position: int) -> bytes | None:
    """The header of the file's last TS packet, or None if that packet is cut.

    ``last_position`` is where some earlier packet starts.
    """
    for size, sync_at, from_sync in _VARIANTS:
        if (blob.size - from_sync - last_position - sync_at) % size == 0:
            return blob.read(blob.size - from_sync, 4).ljust(4, b"\0")
    return None


def is_unpadded(header: bytes, stream_id: int) -> bool:
    """Whether it is a full TS packet of this stream. A frame's last one is usually padded."""
    is_ours = int.from_bytes(header[1:3], "big") & _NULL_PID == stream_id
    return is_ours and not header[3] & _HAS_ADAPTATION_FIELD
