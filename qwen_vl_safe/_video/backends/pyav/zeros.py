"""Finds zeroed stretches inside packets: the commonest damage, and one that decoders overlook."""

from __future__ import annotations

import re
from typing import Any

import av

# H.264 and HEVC never hold three zeros in a row within a NAL unit. VP8 and VP9 may hold a few.
_SUSPICIOUS_RUN = {"h264": bytes(32), "hevc": bytes(32), "vp8": bytes(512), "vp9": bytes(512)}
_NOT_ZERO = re.compile(rb"[^\0]")
_EDGE = bytes(8)


class ZeroWatch:
    """Sees the packets in order, since a zeroed stretch can lie across two.

    |data 0000000 data|                 damage
    |data 0000000|0000 data|            damage, from the first packet on
    |data 0000000|data|                 padding
    """

    def __init__(self, codec: str) -> None:
        self._run = _SUSPICIOUS_RUN.get(codec)
        self.last_ended_in_zeros = False

    def first_damaged(self, packet: av.Packet[Any], number: int) -> int | None:
        if self._run is None:
            return None
        data = bytes(packet)
        # Zeros at a packet's end may be padding, unless they run on into the next.
        runs_on = self.last_ended_in_zeros and data.startswith(_EDGE)
        self.last_ended_in_zeros = data.endswith(_EDGE)
        if runs_on:
            return number - 1
        position = 0
        while (position := data.find(self._run, position)) >= 0:
            after = _NOT_ZERO.search(data, position)
            if after is None:
                return None
            if not _starts_nal_unit(data, after.start()):
                return number
            position = after.start()
        return None


def _starts_nal_unit(data: bytes, position: int) -> bool:
    """Whether the zeros were padding before a start code, or before a last NAL unit's length."""
    if data[position] == 1:
        return True
    return any(
        start + 4 + int.from_bytes(data[start : start + 4], "big") == len(data)
        for start in range(position - 3, position + 1)
    )
