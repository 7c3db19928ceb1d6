"""Finds damage in the packets' own bytes, which a decoder would turn into pixels in silence."""

from __future__ import annotations

import re
from itertools import islice
from typing import Any

import av
import numpy as np

from qwen_vl_safe._formats.framing import framing_of
from qwen_vl_safe._video.pyav.stream import OpenStream
from qwen_vl_safe._video.timeline import Mask

_NOT_ZERO = re.compile(rb"[^\0]")
_SHORTEST_RUN, _LONGEST_RUN = 32, 512
_SUPERBLOCK_PIXELS = 64 * 64
_EDGE = bytes(4)
_FILL_BYTES = 8


class Inspector:
    """Inspects packets in order, since damage that shows in one often began in the one before.

        |data 000000 data|data|        zeros inside coded data: the first is damaged
        |data 00000000000|data|        padding
        |data 00000000000|0000 data|   both are damaged
        |data ...........|.........|   the second is malformed, so bytes were dropped or inserted
                                       somewhere before it: both are damaged
        |data            |00000000.|   the second is overwritten from its very start: only it is

    So a packet is cleared only once the next has been seen.
    """

    def __init__(self, stream: OpenStream) -> None:
        self._stream = stream
        self._framing = framing_of(stream.codec, stream.decoder.extradata or b"")
        self._run = bytes(_suspicious_zeros(stream))
        # These two have so little framing that one packet of stray bytes in fifty passes.
        self._reach = 2 if stream.codec in ("vp9", "av1") else 1
        self._seen = 0
        self._last_byte: int | None = None
        self._zeros_ran_on = False

    @property
    def knows_codec(self) -> bool:
        return self._framing is not None

    def damaged(self, packet: av.Packet[Any], number: int) -> list[int]:
        """The numbers of the packets that this one shows to be damaged."""
        if self._framing is None:
            return []
        data = bytes(packet)
        units = self._framing(data)
        # An encoder that pads one packet pads the next too.
        earlier = int(self._zeros_ran_on and not data.endswith(_EDGE))
        if units is None:
            is_fill = data.startswith(data[:1] * _FILL_BYTES)
            earlier = int(self._last_byte == data[0]) if is_fill else min(self._reach, self._seen)
        is_damaged = units is None or any(self._holds_zeros(data, *unit) for unit in units)
        self._last_byte, self._seen = data[-1], self._seen + 1
        self._zeros_ran_on = data.endswith(_EDGE) and self._is_followed_by_zeros(packet)
        return list(range(number - earlier, number + is_damaged))

    def _holds_zeros(self, data: bytes, start: int, end: int) -> bool:
        """Whether a unit has a run of zeros inside it.

        Zeros that reach its end are only padding.
        """
        found = data.find(self._run, start, end)
        return found >= 0 and _NOT_ZERO.search(data, found, end) is not None

    def _is_followed_by_zeros(self, packet: av.Packet[Any]) -> bool:
        """Whether zeros follow the packet.

        In an MP4 they can run on into sound, and break nothing.
        """
        if self._stream.format != "mov" or packet.pos is None:
            return False
        return self._stream.blob.read(packet.pos + packet.size, _FILL_BYTES) == bytes(_FILL_BYTES)


def _suspicious_zeros(stream: OpenStream) -> int:
    """How many zeros in a row are a sign of damage.

    H.264 and HEVC escape every third zero. In other codecs, a flat picture can code as zeros.
    """
    if stream.codec in ("vp9", "av1"):
        superblocks = stream.size.height * stream.size.width // _SUPERBLOCK_PIXELS
        return min(max(superblocks, _SHORTEST_RUN), _LONGEST_RUN)
    return _LONGEST_RUN if stream.codec == "vp8" else _SHORTEST_RUN


def inspect_all(stream: OpenStream, count: int) -> Mask:
    """Which of the first ``count`` packets are damaged. It reads them all, and decodes none."""
    stream.blob.expect_full_read()
    stream.rewind()
    damaged, inspector, number = np.zeros(count, bool), Inspector(stream), -1
    try:
        for number, packet in enumerate(islice(stream.packets(), count)):
            damaged[inspector.damaged(packet, number)] = True
    except av.FFmpegError:
        damaged[number + 1 :] = True
    return damaged
