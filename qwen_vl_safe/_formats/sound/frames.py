"""The headers of the frames of MPEG audio, AAC and AC-3, which are stored with no container."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

HEADER_BYTES = 6

# Of a frame: its bytes and its seconds.
Frame = tuple[int, float]

_MPEG_RATES = (44100, 48000, 32000)
_MPEG_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # by the code of versions 1, 2 and 2.5
_LOW_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
# By whether it is version 1, and by layer.
_MPEG_KILOBITS = {
    (True, 1): tuple(range(32, 449, 32)),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): _LOW_KILOBITS,
    (False, 3): _LOW_KILOBITS,
}
_AAC_RATES = (
    *(96000, 88200, 64000, 48000, 44100, 32000, 24000),
    *(22050, 16000, 12000, 11025, 8000, 7350),
)
_AC3_RATES = (48000, 44100, 32000)
_AC3_KILOBITS = (*_MPEG_KILOBITS[True, 3], 384, 448, 512, 576, 640)
_EAC3_BLOCKS = (1, 2, 3, 6)
# It follows the side information, whose size depends on the version and the channels.
_LENGTH_TAG = re.compile(
    rb"(?:.{13}|.{21}|.{36})(?:..)?(?:(?:Xing|Info)...(.)(....)|VBRI.{10}(....))", re.DOTALL
)


def _mpeg_frame(data: bytes, at: int) -> Frame | None:
    return _mpeg_frame_with(data[at : at + 3])


@lru_cache(maxsize=1024)
def _mpeg_frame_with(header: bytes) -> Frame | None:
    version, layer = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3)
    bits_code, rate_code, padding = header[2] >> 4, header[2] >> 2 & 3, header[2] >> 1 & 1
    if header[0] != 0xFF or header[1] < 0xE0 or version == 1 or layer == 4:
        return None
    if bits_code in (0, 15) or rate_code == 3:
        return None
    rate = _MPEG_RATES[rate_code] // _MPEG_RATE_DIVISORS[version]
    bits = 1000 * _MPEG_KILOBITS[version == 3, layer][bits_code - 1]
    if layer == 1:
        return 4 * (12 * bits // rate + padding), 384 / rate
    samples = 576 if layer == 3 and version != 3 else 1152
    return samples // 8 * bits // rate + padding, samples / rate


def _aac_frame(data: bytes, at: int) -> Frame | None:
    rate_code = data[at + 2] >> 2 & 0x0F
    size = (data[at + 3] & 3) << 11 | data[at + 4] << 3 | data[at + 5] >> 5
    if data[at] != 0xFF or data[at + 1] & 0xF6 != 0xF0:
        return None
    if rate_code >= len(_AAC_RATES) or size <= HEADER_BYTES:
        return None
    return size, 1024 / _AAC_RATES[rate_code]


def _ac3_frame(data: bytes, at: int) -> Frame | None:
    rate_code, version = data[at + 4] >> 6, data[at + 5] >> 3
    if data[at : at + 2] != b"\x0b\x77" or version > 16:
        return None
    if version > 10:
        return _eac3_frame(data[at : at + HEADER_BYTES])
    bits_code, padding = divmod(data[at + 4] & 0x3F, 2)
    if rate_code == 3 or bits_code >= len(_AC3_KILOBITS):
        return None
    rate = _AC3_RATES[rate_code]
    words = 96_000 * _AC3_KILOBITS[bits_code] // rate + padding * (rate == 44100)
    return 2 * words, 1536 / (rate >> max(0, version - 8))


def _eac3_frame(header: bytes) -> Frame | None:
    size = 2 * (((header[2] & 7) << 8 | header[3]) + 1)
    rate_code, blocks_code = header[4] >> 6, header[4] >> 4 & 3
    if size <= HEADER_BYTES or rate_code == blocks_code == 3:
        return None
    if header[2] >> 6 == 1 or header[2] >> 3 & 7:  # more channels for the time of an earlier frame
        return size, 0.0
    if rate_code == 3:
        return size, 2 * 1536 / _AC3_RATES[blocks_code]
    return size, 256 * _EAC3_BLOCKS[blocks_code] / _AC3_RATES[rate_code]


def stated_frames(data: bytes, at: int = 0) -> int | None:
    """If an MP3 starts with this frame, which is silent, how many follow; 0 if it does not say."""
    found = _LENGTH_TAG.match(data, at)
    if found is None:
        return None
    if found[3] is not None:
        return int.from_bytes(found[3], "big")
    return int.from_bytes(found[2], "big") if found[1][0] & 1 else 0


class Framing(NamedTuple):
    format: str  # FFmpeg's name
    sync: re.Pattern[bytes]
    frame_at: Callable[[bytes, int], Frame | None]  # needs HEADER_BYTES from that position


FRAMINGS = (
    Framing("mp3", re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xfe]|\xff\xff[^\xff]"), _mpeg_frame),
    Framing("aac", re.compile(rb"\xff[\xf0\xf1\xf8\xf9]"), _aac_frame),
    Framing("ac3", re.compile(rb"\x0b\x77"), _ac3_frame),
)
