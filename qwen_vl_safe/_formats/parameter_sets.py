"""What a decoder remembers from earlier packets, and so lacks after a seek.

A keyframe refers to no other frame, but it does refer to parameter sets: small headers that say
how the frames are coded. They normally lie in the file's header. A packet may also bring new ones
"in band", which then hold for all later packets, whether or not those repeat them:

    header   packets
    A        K . . . K . . . [B]K . . . K . . .
                                        ^ needs B, and may decode with A into garbage, silently

x264 also writes its version, once. FFmpeg needs that to make up for the bugs of old versions.

A preamble is all of this, written as the start of a packet. With it in front, a keyframe decodes as
it does in a front-to-back decode, whatever the decoder has seen before.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from qwen_vl_safe._formats.framing import NAL_SYNTAX, START_CODE, nal_length_width

Bytes = bytes | memoryview

_START_CODES = re.compile(re.escape(START_CODE))
_H264_SEI, _H264_SPS, _HEVC_VPS, _HEVC_SPS = 6, 7, 32, 33
_X264_VERSION = re.compile(rb"x264 - core (\d{1,9})")
_FIRST_X264_WITHOUT_BUGS = 151
_HVCC_ARRAYS_AT, _AVCC_COUNT_AT = 22, 5
_HEVC_PROFILE_BYTES = 11
# The older MPEG codecs have one header, which ends where a group of pictures or a picture starts.
_MPEG2_HEADER = re.compile(rb"\0+\0\x01\xb3.*?(?=\0\0\x01[\0\xb8]|\Z)", re.DOTALL)
_MPEG_HEADERS = {
    "mpeg1video": _MPEG2_HEADER,
    "mpeg2video": _MPEG2_HEADER,
    "mpeg4": re.compile(rb"\0\0\x01[\0-\x2f\xb0].*?(?=\0\0\x01[\xb3\xb6]|\Z)", re.DOTALL),
}


class Preamble(NamedTuple):
    first_packet: int  # it is for the keyframes from here up to the next preamble's
    data: bytes


class ParameterHistory:
    """Notes each change of parameter sets, as it is shown a stream's packets in order.

    It does nothing for a codec that has no such sets.
    """

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._codec, self._syntax = codec, NAL_SYNTAX.get(codec)
        self._length_width = nal_length_width(codec, extradata)
        self._held: dict[tuple[int, int], bytes] = {}  # by type and ID
        if codec == "h264":
            self._held[_H264_SEI, 0] = _x264_notice(b"%d" % _FIRST_X264_WITHOUT_BUGS)
        in_record = self._length_width is not None
        self._hold(list(_in_record(codec, extradata)) if in_record else self._headers(extradata))
        self._preambles = [Preamble(0, self._preamble())]
        self._is_noted = True  # all that is held, in the last preamble

    def preambles(self) -> tuple[Preamble, ...]:
        """The preamble from each change on. Empty if the file's header has all the sets."""
        has_changed = len(self._preambles) > 1 or self._preamble() != self._preambles[0].data
        return tuple(self._preambles) if has_changed else ()

    def see(self, number: int, packet: Bytes, is_keyframe: bool) -> bool:
        """Whether the packet holds a parameter set. Its first bytes are enough."""
        has_sets = False
        if headers := self._headers(packet):
            has_sets, self._is_noted = self._hold(headers), False
        if is_keyframe and not self._is_noted:
            self._is_noted = True
            if (data := self._preamble()) != self._preambles[-1].data:
                self._preambles.append(Preamble(number, data))
        return has_sets

    def _headers(self, data: Bytes) -> list[bytes]:
        """The packet's parameter sets, which come before the picture's first slice."""
        if (syntax := self._syntax) is None:
            found = self._codec in _MPEG_HEADERS and _MPEG_HEADERS[self._codec].match(data)
            return [found[0]] if found else []
        headers, end = [], 0
        while (start := self._next_unit(data, end)) < len(data):
            kind = syntax.type_of(data[start])
            if kind in syntax.slices or (end := self._end_of_unit(data, start)) > len(data):
                break
            is_notice = kind == _H264_SEI and _X264_VERSION.search(data, start, end)
            if kind in syntax.parameter_sets or is_notice:
                headers.append(bytes(data[start:end]))
        return headers

    def _next_unit(self, data: Bytes, after: int) -> int:
        if self._length_width is not None:
            return after + self._length_width
        return found.end() if (found := _START_CODES.search(data, after)) else len(data)

    def _end_of_unit(self, data: Bytes, start: int) -> int:
        if self._length_width is not None:
            return start + int.from_bytes(data[start - self._length_width : start], "big")
        return found.start() if (found := _START_CODES.search(data, start)) else len(data)

    def _hold(self, headers: list[bytes]) -> bool:
        has_sets = False
        for header in filter(None, headers):
            kind = self._syntax.type_of(header[0]) if self._syntax else None
            if kind is None:
                self._held[0, 0] = header
            elif kind != _H264_SEI:
                self._held[kind, _id_of(header, kind)] = header.rstrip(b"\0")
            elif version := _X264_VERSION.search(header):
                is_old = int(version[1]) < _FIRST_X264_WITHOUT_BUGS
                number = version[1] if is_old else b"%d" % _FIRST_X264_WITHOUT_BUGS
                self._held[kind, 0] = _x264_notice(number)
            has_sets |= kind != _H264_SEI
        return has_sets

    def _preamble(self) -> bytes:
        """The current sets as bytes, in order of type, since each refers to the type before."""
        headers = [header for _, header in sorted(self._held.items())]
        if self._syntax is None:
            return b"".join(headers)
        if (width := self._length_width) is None:
            return b"".join(b"\0" + START_CODE + header for header in headers)
        fitting = (header for header in headers if len(header) < 256**width)
        return b"".join(len(header).to_bytes(width, "big") + header for header in fitting)


def _x264_notice(version: bytes) -> bytes:
    """An SEI unit of "unregistered user data": any 16 bytes as its ID, and then the text."""
    payload = b"\xff" * 16 + b"x264 - core " + version
    return bytes([_H264_SEI, 5, len(payload)]) + payload + b"\x80"


def _in_record(codec: str, record: bytes) -> Iterator[bytes]:
    """The units in an avcC or hvcC record: a few arrays, each with a count, of sized units."""
    syntax, is_hevc = NAL_SYNTAX[codec], codec == "hevc"
    at = _HVCC_ARRAYS_AT + 1 if is_hevc else _AVCC_COUNT_AT
    for array in range(int.from_bytes(record[at - 1 : at], "big") if is_hevc else 2):
        if is_hevc:
            count, at = int.from_bytes(record[at + 1 : at + 3], "big"), at + 3
        else:
            count, at = int.from_bytes(record[at : at + 1], "big") & (0x1F, 0xFF)[array], at + 1
        for _ in range(count):
            start, at = at + 2, at + 2 + int.from_bytes(record[at : at + 2], "big")
            if at > len(record):
                return
            if at > start and syntax.type_of(record[start]) in syntax.parameter_sets:
                yield record[start:at]


def _id_of(unit: bytes, kind: int) -> int:
    """The ID of a set, which replaces any earlier set with the same type and ID.

    See section 7.3.2 of H.264, and of H.265.
    """
    unit = unit.replace(b"\0\0\3", b"\0\0").ljust(5, b"\0")
    if kind == _HEVC_VPS:
        return unit[2] >> 4
    if kind == _HEVC_SPS:  # the profile and level come first, perhaps for each sub-layer too
        at = 3 + _HEVC_PROFILE_BYTES + 1
        if sub_layers := unit[2] >> 1 & 7:
            present = int.from_bytes(unit[at : at + 2], "big") >> 16 - 2 * sub_layers
            profiles, levels = (present & 0xAAAA).bit_count(), (present & 0x5555).bit_count()
            at += 2 + _HEVC_PROFILE_BYTES * profiles + levels
    else:
        at = 4 if kind == _H264_SPS else 2 if kind > _HEVC_SPS else 1
    # An exponential Golomb code: some zeros, and then the ID plus one, in one bit more than those.
    bits = int.from_bytes(unit[at : at + 3].ljust(3, b"\0"), "big")
    zeros = 24 - bits.bit_length()
    return (bits >> max(0, 23 - 2 * zeros)) - 1
