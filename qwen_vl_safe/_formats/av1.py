"""The units of an AV1 packet, and the frames that nothing refers to: half of what SVT-AV1 writes.

The decoder cannot be told packet by packet to skip them, so it is never given them. Field names
and their order are those of the AV1 specification, sections 5.3, 5.5 and 5.9. A packet is a row of
OBUs (open bitstream units), and may hold several frames, of which one is shown:

    | delimiter | hidden frame | hidden frame | shown frame |
                  kept           kept           dropped, unless it is wanted or referred to
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

HAS_SIZE, HAS_EXTENSION, _FORBIDDEN_BIT = 0x02, 0x04, 0x80  # in an OBU's first byte
_SEQUENCE_HEADER, _DELIMITER, _FRAME_HEADER, _FRAME = 1, 2, 3, 6
_REST_OF_FRAME = (4, 7)  # tile groups, and copies of the header
_INTER_FRAME = 1
_PER_FRAME = 2  # the sequence leaves the choice to each frame
_LONGEST_HEADER = 64  # bytes, as far as it is read here
_LONGEST_SIZE_FIELD = 8


class Obu(NamedTuple):
    """Where one OBU lies in its packet. In a damaged packet, ``end`` may lie past the packet's."""

    header: int  # its first byte
    start: int
    payload_start: int
    end: int

    @property
    def kind(self) -> int:
        return self.header >> 3


def obus(packet: bytes | memoryview) -> Iterator[Obu]:
    """The packet's units. A unit that states no size takes the rest of the packet."""
    start = 0
    while start < len(packet):
        header = packet[start]
        payload_start, size = start + 1 + bool(header & HAS_EXTENSION), 0
        if not header & HAS_SIZE:
            yield Obu(header, start, payload_start, len(packet))
            return
        for place, byte in enumerate(packet[payload_start : payload_start + _LONGEST_SIZE_FIELD]):
            size, payload_start = size | (byte & 0x7F) << 7 * place, payload_start + 1
            if byte < 0x80:
                break
        yield Obu(header, start, payload_start, payload_start + size)
        start = payload_start + size


class _UnusualError(Exception):
    """Damage, or a rare feature such as layers. Both are left to the decoder."""


class _Sequence(NamedTuple):
    """The fields of a sequence header that decide how long a frame header is."""

    order_hint_bits: int
    screen_content_tools: int
    integer_mv: int


class _Bits:
    """Reads a header bit by bit."""

    def __init__(self, payload: bytes | memoryview) -> None:
        head = payload[:_LONGEST_HEADER]
        self._value, self._left = int.from_bytes(head, "big"), 8 * len(head)

    def take(self, count: int = 1) -> int:
        self._left -= count
        _require(self._left >= 0)
        return (self._value >> self._left) & ((1 << count) - 1)


class Pruner:
    """Drops the frames that nothing refers to.

    It must see every packet of a run in order, since a keyframe's packet says how to read the
    others.
    """

    def __init__(self) -> None:
        self._sequence: _Sequence | None = None

    def pruned(self, packet: memoryview, optional: bool) -> bytes | None:
        """What later frames need of a packet whose own picture is optional, perhaps nothing.

        None if the packet is to be decoded as it is.
        """
        try:
            needed = list(self._needed_obus(packet, optional))
        except _UnusualError:
            self._sequence = None  # nothing more is skipped until the next keyframe brings one
            return None
        if not optional or sum(obu.end - obu.start for obu in needed) == len(packet):
            return None
        if all(obu.kind == _DELIMITER for obu in needed):
            return b""
        return b"".join(packet[obu.start : obu.end] for obu in needed)

    def _needed_obus(self, packet: memoryview, optional: bool) -> Iterator[Obu]:
        dropping = False
        for obu in obus(packet):
            flags = obu.header & (_FORBIDDEN_BIT | HAS_EXTENSION | HAS_SIZE)
            _require(flags == HAS_SIZE and obu.end <= len(packet))  # an extension means layers
            kind, payload = obu.kind, packet[obu.payload_start : obu.end]
            if kind == _SEQUENCE_HEADER:
                self._sequence = _sequence(bytes(payload[:_LONGEST_HEADER]))
            elif optional and kind in (_FRAME_HEADER, _FRAME) and self._sequence is not None:
                dropping = _is_never_stored(_Bits(payload), self._sequence)
            if not (dropping and kind in (_FRAME_HEADER, _FRAME, *_REST_OF_FRAME)):
                yield obu


def _require(condition: object) -> None:
    if not condition:
        raise _UnusualError


@functools.lru_cache(maxsize=16)  # every keyframe repeats it
def _sequence(header: bytes) -> _Sequence:
    bits = _Bits(header)
    bits.take(3)  # seq_profile
    _require(not bits.take(2))  # still_picture, reduced_still_picture_header
    if bits.take():  # timing_info_present_flag
        bits.take(64)
        if bits.take():  # equal_picture_interval, then a number of variable length
            zeros = 0
            while not bits.take():
                zeros += 1
            bits.take(zeros)
        _require(not bits.take())  # decoder_model_info_present_flag
    has_display_delay = bits.take()
    _require(not bits.take(5 + 12))  # one operating point, without layers
    if bits.take(5) > 7:  # seq_level_idx
        bits.take()
    if has_display_delay and bits.take():
        bits.take(4)
    bits.take(bits.take(4) + bits.take(4) + 2)  # the largest width and height
    _require(not bits.take())  # frame_id_numbers_present_flag
    bits.take(7)  # coding tools
    has_order_hints = bits.take()
    bits.take(2 * has_order_hints)
    screen_content_tools = _PER_FRAME if bits.take() else bits.take()
    integer_mv = _PER_FRAME if not screen_content_tools or bits.take() else bits.take()
    return _Sequence(bits.take(3) + 1 if has_order_hints else 0, screen_content_tools, integer_mv)


def _is_never_stored(bits: _Bits, sequence: _Sequence) -> bool:
    """Whether the frame refreshes no reference slot, so that no later frame depends on it."""
    # show_existing_frame, frame_type, show_frame, error_resilient_mode
    if bits.take() or bits.take(2) != _INTER_FRAME or not bits.take() or bits.take():
        return False
    bits.take()  # disable_cdf_update
    tools = sequence.screen_content_tools
    if (bits.take() if tools == _PER_FRAME else tools) and sequence.integer_mv == _PER_FRAME:
        bits.take()  # force_integer_mv
    bits.take(1 + sequence.order_hint_bits + 3)  # size override, order_hint, primary_ref_frame
    refresh_frame_flags, references = bits.take(8), bits.take(21)
    return not refresh_frame_flags and references != 0  # zeros that run on may be damage
