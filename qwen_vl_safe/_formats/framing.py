"""How each codec divides a packet into units. Bytes from the wrong place do not divide that way.

H.264, HEVC in MP4 or Matroska   |length|NAL unit|length|NAL unit|
H.264, HEVC elsewhere (Annex B)  |00 00 01|NAL unit|00 00 01|NAL unit|
AV1                              |header, size|OBU|header, size|OBU|
VP9                              |frame|  or  |frame|frame|superframe index|
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from qwen_vl_safe._formats import av1

Span = tuple[int, int]
# Gives where a packet's coded picture lies, or None if the packet is malformed.
Framing = Callable[[bytes], list[Span] | None]

START_CODE = b"\0\0\1"
_STARTS_WITH_START_CODE = re.compile(rb"\0\0\0?\x01")
# A start code after a run of zeros, where no header of a NAL unit follows.
_FALSE_START_CODE = {
    "h264": re.compile(rb"\x01[^\x01\x05-\x0c\x21\x25-\x28\x41\x45-\x48\x61\x65-\x68]"),
    "hevc": re.compile(rb"\x01([\x52-\xff]|.[^\x01-\x07])", re.DOTALL),
}
_PADDING_START = bytes(32)
# Each is the sum of its bytes, which go on for as long as they are 255.
_SEI_TYPE_AND_SIZE = re.compile(rb"\xff*[^\xff](\xff*[^\xff])")
_STOP_BIT = b"\x80"

_OBU_TYPES = frozenset((1, 2, 3, 4, 5, 6, 7, 8, 15))
_OBU_FRAME_HEADER, _OBUS_WITH_TILES = 3, (4, 6)

_VP9_FRAME_MARKER, _VP9_SUPERFRAME_MARKER = 0b10, 0b110
_VP9_SYNC_CODE = 0x498342


class NalSyntax(NamedTuple):
    """H.264 and HEVC both give a NAL unit's type in its first byte, but number them differently."""

    type_shift: int
    type_mask: int
    header_bytes: int
    slices: range  # these hold the picture
    parameter_sets: range
    messages: range  # SEI: time codes, captions, an encoder's notes and the like
    private: range  # left to applications, such as Dolby Vision
    length_width_at: int  # in the avcC or hvcC record

    def type_of(self, first_byte: int) -> int:
        return first_byte >> self.type_shift & self.type_mask


NAL_SYNTAX = {
    "h264": NalSyntax(0, 0x1F, 1, range(6), range(7, 9), range(6, 7), range(24, 32), 4),
    "hevc": NalSyntax(1, 0x3F, 2, range(32), range(32, 35), range(39, 41), range(48, 64), 21),
}


def nal_length_width(codec: str, extradata: bytes) -> int | None:
    """How many bytes give each NAL unit's length. None where there are no such lengths."""
    if codec not in NAL_SYNTAX or extradata[:1] != b"\1":
        return None
    at = NAL_SYNTAX[codec].length_width_at
    return (extradata[at] & 3) + 1 if at < len(extradata) else None


def framing_of(codec: str, extradata: bytes) -> Framing | None:
    if codec in NAL_SYNTAX:
        if (width := nal_length_width(codec, extradata)) is None:
            return partial(_annex_b_units, codec=codec)
        return partial(_nal_units, codec=codec, width=width)
    if codec == "vp9":
        return _VP9Frames()
    return {"av1": _tile_groups, "vp8": _whole}.get(codec)


def _whole(data: bytes) -> list[Span]:
    return [(0, len(data))]


def _nal_units(data: bytes, codec: str, width: int) -> list[Span] | None:
    """The NAL units that pixels depend on. Messages and private units may hold any bytes."""
    syntax = NAL_SYNTAX[codec]
    units: list[Span] = []
    end = 0
    while end + width < len(data):
        start = end + width
        end = start + int.from_bytes(data[end:start], "big")
        if end == start and not data[start:].strip(b"\0"):  # padding after the last unit
            return units if start > width else None
        if end > len(data) or (end == start and data.startswith(bytes(width), start)):
            # Some muxers copy packets in as they come, whatever their own header says.
            return _annex_b_units(data, codec) if _STARTS_WITH_START_CODE.match(data) else None
        kind = syntax.type_of(data[start])
        if kind not in syntax.messages and kind not in syntax.private:
            units.append((start, end))
    return units


def _annex_b_units(data: bytes, codec: str) -> list[Span] | None:
    """The units that hold a run of zeros. Finding all the units would take too long."""
    units: list[Span] = []
    end = 0
    while (start := data.find(_PADDING_START, end)) >= 0:
        unit_start = data.rfind(START_CODE, 0, start) + len(START_CODE)
        end = data.find(START_CODE, start)
        if end < 0:
            end = stop = len(data)
        else:
            stop = end + 2 + bool(_FALSE_START_CODE[codec].match(data, end + 2))
        if not _is_whole_message(data[unit_start:end], NAL_SYNTAX[codec]):
            units.append((start, stop))
        end += len(START_CODE)
    return units


def _is_whole_message(unit: bytes, syntax: NalSyntax) -> bool:
    """Whether this is an SEI unit whose messages fill it, as the sizes that they state say.

    Zeros that begin in one and wipe out the next start code make it longer than that.
    """
    if not unit or syntax.type_of(unit[0]) not in syntax.messages:
        return False
    body = unit[syntax.header_bytes :].rstrip(b"\0")
    # An encoder that leaves some zeros unescaped may or may not escape the others.
    for messages in (body, body.replace(b"\0\0\3", b"\0\0")):
        at = 0
        while at < len(messages) - 1 and (header := _SEI_TYPE_AND_SIZE.match(messages, at)):
            at = header.end() + sum(header[1])
        if messages[at:] == _STOP_BIT:
            return True
    return False


def _tile_groups(data: bytes) -> list[Span] | None:
    """See the AV1 specification, section 5.3. Other OBUs, such as padding, may hold anything."""
    tiles: list[Span] = []
    end = 0
    for obu in av1.obus(data):
        if obu.kind not in _OBU_TYPES or obu.header & 1:  # the last bit is reserved
            return tiles if obu.start and not data[obu.start :].strip(b"\0") else None
        if not obu.header & av1.HAS_SIZE:  # allowed for the last one
            is_frame = obu.kind in (_OBU_FRAME_HEADER, *_OBUS_WITH_TILES)
            is_plausible = obu.start or (is_frame and not obu.header & av1.HAS_EXTENSION)
            return [*tiles, (obu.payload_start, obu.end)] if is_plausible else None
        if obu.kind in _OBUS_WITH_TILES:
            tiles.append((obu.payload_start, obu.end))
        end = obu.end
    return tiles if end == len(data) else None


class _VP9Frames:
    """See the VP9 specification, section 6.2 and annex B.

    A frame states no size, so all there is to check is its first bits, against the last keyframe's.
    """

    def __init__(self) -> None:
        self._profile: int | None = None

    def __call__(self, data: bytes) -> list[Span] | None:
        sizes, marker = [len(data)], data[-1]
        width, count = (marker >> 3 & 3) + 1, (marker & 7) + 1
        index = data[-2 - width * count :]
        if marker >> 5 == _VP9_SUPERFRAME_MARKER and index[0] == marker and len(index) < len(data):
            places = range(1, len(index) - 1, width)
            sizes = [int.from_bytes(index[at : at + width], "little") for at in places]
        frames = list(pairwise(accumulate(sizes, initial=0)))
        is_sound = frames[-1][1] <= len(data) and self._starts_frame(data, sizes[0])
        return frames if is_sound else None

    def _starts_frame(self, data: bytes, size: int) -> bool:
        bits = int.from_bytes(data[:5].ljust(5, b"\0"), "big")
        frame_marker, profile = bits >> 38, bits >> 36 & 3
        if frame_marker != _VP9_FRAME_MARKER:
            return False
        if profile == 3:  # a reserved bit follows
            bits <<= 1
        show_existing_frame, non_keyframe = bits >> 35 & 1, bits >> 34 & 1
        if not (show_existing_frame or non_keyframe):
            if bits >> 8 & 0xFFFFFF != _VP9_SYNC_CODE:
                return False
            self._profile = profile
        if show_existing_frame and data[2:size].strip(b"\0"):  # it has nothing more to say
            return False
        return self._profile in (None, profile)
