"""Headers that state how many bytes of sound follow: WAV and its kin, AIFF, AU, CAF, SPHERE, ASF.

FFmpeg shortens such a size to fit the file, so it cannot show a cut. And a program that writes to a
pipe or a socket cannot know the size, so it makes one up, which FFmpeg may refuse.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from qwen_vl_safe._formats import Readable
from qwen_vl_safe._formats.sound import Cut, Recording, View
from qwen_vl_safe.errors import DecodeError

_Order = Literal["little", "big"]

_MOST_CHUNKS = 256
_MISCOUNTED_BYTES = 64  # some writers count the header twice
_CHUNK_OR_PADDING, _MOST_JUNK_BYTES = re.compile(rb".?([\w ]{4}|\0{4})", re.DOTALL), 4096
_SPHERE_FACTORS = (b"sample_count", b"channel_count", b"sample_n_bytes")
_EXTENSIBLE, _PLAIN_CODECS = 0xFFFE, (1, 3, 6, 7)  # integers, floats, A-law and mu-law
# See ``_is_made_up``.
_SMALLEST_ROUND_SIZE, _NEAR_ROUND_BYTES, _NEAR_LIMIT_BYTES = 1 << 26, 128, 1 << 16
_HUGE_BYTES, _TINY_SHARE = 1 << 29, 0.02


class _Size(NamedTuple):
    """A number in a header, which counts the bytes from ``start`` on."""

    at: int
    width: int
    order: _Order
    start: int

    def end(self, file: Readable) -> int:
        return self.start + int.from_bytes(file.read(self.at, self.width), self.order)

    def ending_with(self, file: Readable) -> View:
        """The file, with this number counting up to its end."""
        number = min(max(0, file.size - self.start), 256**self.width - 1)
        after = range(self.at + self.width, file.size)
        return View(file, range(self.at), number.to_bytes(self.width, self.order), after)


class Header(NamedTuple):
    start: int  # of the sound
    end: int  # of the sound, as stated
    file_end: int  # as stated
    sizes: tuple[_Size, ...] = ()  # to correct if they were made up


def _chunks(
    file: Readable, at: int, name_bytes: int, width: int, order: _Order, alignment: int
) -> Iterator[tuple[bytes, _Size]]:
    for _ in range(_MOST_CHUNKS):
        payload = at + name_bytes + width
        if payload > file.size:
            return
        # Wave64, whose names are GUIDs, counts a chunk's header too.
        size = _Size(at + name_bytes, width, order, at if name_bytes > 4 else payload)
        yield file.read(at, 4), size
        end = max(payload, size.end(file))
        at = end + -end % alignment


def _header_of(file: Readable, sound: _Size | None, whole: _Size | None) -> Header | None:
    if sound is None:
        return None
    start, end = sound.at + sound.width, sound.end(file)
    if whole is None:
        return Header(start, end, end, (sound,))
    return Header(start, end, whole.end(file), (sound, whole))


def _first(chunks: Iterator[tuple[bytes, _Size]], name: bytes) -> _Size | None:
    return next((size for each, size in chunks if each == name), None)


def _wav(file: Readable) -> Header | None:
    order: _Order = "big" if file.read(0, 4) == b"RIFX" else "little"
    sound = _first(_chunks(file, 12, 4, 4, order, 2), b"data")
    if sound is None or file.read(12, 4) != b"ds64":
        return _header_of(file, sound, _Size(4, 4, order, 8))
    long_sound, whole = _Size(28, 8, order, sound.start), _Size(20, 8, order, 8)
    return Header(sound.start, long_sound.end(file), whole.end(file), (long_sound, whole))


def _wave64(file: Readable) -> Header | None:
    sound = _first(_chunks(file, 40, 16, 8, "little", 8), b"data")
    return _header_of(file, sound, _Size(16, 8, "little", 0))


def _aiff(file: Readable) -> Header | None:
    sound = _first(_chunks(file, 12, 4, 4, "big", 2), b"SSND")
    return _header_of(file, sound, _Size(4, 4, "big", 8))


def _caf(file: Readable) -> Header | None:
    return _header_of(file, _first(_chunks(file, 8, 4, 8, "big", 1), b"data"), None)


def _au(file: Readable) -> Header | None:
    sound = _Size(8, 4, "big", int.from_bytes(file.read(4, 4), "big"))
    return Header(sound.start, sound.end(file), sound.end(file), (sound,))


def _asf(file: Readable) -> Header | None:
    start = _Size(16, 8, "little", 0).end(file)
    end = _Size(start + 16, 8, "little", start).end(file)
    return Header(start, end, end)


def _sphere(file: Readable) -> Header | None:
    text = file.read(0, 1024)
    numbers = dict(re.findall(rb"(\w+) -i (\d{1,12})\s", text))
    if b"embedded" in text or not all(name in numbers for name in _SPHERE_FACTORS):
        return None  # it is compressed, or does not say
    count, channels, width = (int(numbers[name]) for name in _SPHERE_FACTORS)
    end = len(text) + count * channels * width
    return Header(len(text), end, end)


class HeaderFormat(NamedTuple):
    signature: re.Pattern[bytes]  # it starts with at least four fixed bytes
    header: Callable[[Readable], Header | None]


FAMILIES = [
    HeaderFormat(re.compile(signature, re.DOTALL), header)
    for signature, header in [
        (rb"(RIFF|RIFX|RF64|BW64)....WAVE", _wav),
        (rb"riff\x2e\x91\xcf\x11", _wave64),
        (rb"FORM....AIF[FC]", _aiff),
        (rb"caff\0\x01\0\0desc", _caf),
        (rb"\.snd\0\0......\0\0\0", _au),
        (rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11", _asf),
        (rb"NIST_1A\n   1024\n", _sphere),
    ]
]


def recording_of(file: Readable, header: Header) -> Recording:
    end = header.end
    if _contradicts_itself(file, header) or _is_made_up(header, file.size):
        for size in header.sizes:
            file = size.ending_with(file)
        end = file.size
    is_big_endian = file.read(0, 4) == b"RIFX"
    missing_bytes = end - file.size
    if is_big_endian:
        file = _with_little_endian_header(file, range(header.start, min(end, file.size)))
    cut = Cut(file.size, missing_bytes) if missing_bytes > _MISCOUNTED_BYTES else None
    return Recording(file, cut, is_big_endian=is_big_endian)


def _with_little_endian_header(file: Readable, sound: range) -> Readable:
    """FFmpeg reads only the shortest form of a big-endian header."""
    chunk = _first(_chunks(file, 12, 4, 4, "big", 2), b"fmt ")
    if chunk is None:
        return file
    given = file.read(chunk.start, 28).ljust(28, b"\0")
    codec, *fields = struct.unpack_from(">HHIIHH", given)
    if codec == _EXTENSIBLE:  # writers disagree on the width of the real code
        codec = sum(struct.unpack_from(">HH", given, 24))
    if codec not in _PLAIN_CODECS:
        raise DecodeError("its sound is compressed and big-endian, which PyAV cannot decode")
    size = min(len(sound), 0xFFFFFFFF)
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, codec, *fields)
    return View(
        file, b"RIFF\xff\xff\xff\xffWAVE" + form + struct.pack("<4sI", b"data", size), sound
    )


def _contradicts_itself(file: Readable, header: Header) -> bool:
    """Whether the file's size is right, and the sound's runs past it or stops where no chunk is."""
    if header.file_end != file.size:
        return False
    is_followed = _CHUNK_OR_PADDING.match(file.read(header.end, 5))
    return header.end > file.size or (file.size - header.end > _MOST_JUNK_BYTES and not is_followed)


def _is_made_up(header: Header, file_bytes: int) -> bool:
    """Writers put nothing, the most that fits, a round number, or hours more than they need."""
    stated = header.end - header.start
    if stated <= 0:
        return header.file_end != file_bytes
    if header.end <= file_bytes:
        return False
    if any(abs(stated - limit) <= _NEAR_LIMIT_BYTES for limit in (1 << 31, 1 << 32)):
        return True
    steps = (1 << 24, 10 ** (len(str(stated)) - 2))
    is_round = any((stated + _NEAR_ROUND_BYTES) % step <= 2 * _NEAR_ROUND_BYTES for step in steps)
    if is_round and stated >= _SMALLEST_ROUND_SIZE:
        return True
    return stated >= _HUGE_BYTES and file_bytes < _TINY_SHARE * stated
