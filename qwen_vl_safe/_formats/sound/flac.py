"""Whether a FLAC file is one stream from its first frame to its last."""

from __future__ import annotations

import re
from itertools import pairwise

from qwen_vl_safe._formats import Readable

SIGNATURE = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_FRAME = re.compile(rb"\xff[\xf8\xf9]")
_LAST_BLOCK, _MOST_BLOCKS = 0x80, 256
_PROBES, _PROBE_BYTES = 12, 1 << 15
_LONGEST_HEADER = 16
# The bytes that a frame's header adds for these codes of its length, and of its rate.
_LENGTH_BYTES, _RATE_BYTES = {6: 1, 7: 2}, {12: 1, 13: 2, 14: 2}


def may_be_joined(file: Readable) -> bool:
    """A large file is not worth a search, unless a few probes raise doubt."""
    return file.size < 4 * _PROBES * _PROBE_BYTES or not _counts_up_to_its_length(file)


def starts_with_damage(file: Readable) -> bool:
    """Given that its first frames are not decoded. An excerpt may start at a later number."""
    return not _number_of(file.read(_first_frame(file), _LONGEST_HEADER))


def _first_frame(file: Readable) -> int:
    at = 4
    for _ in range(_MOST_BLOCKS):
        header = file.read(at, 4)
        at += 4 + int.from_bytes(header[1:], "big")
        if not header or header[0] & _LAST_BLOCK:
            break
    return at


def _counts_up_to_its_length(file: Readable) -> bool:
    first = _first_frame(file)
    first_header = file.read(first, _LONGEST_HEADER)
    if _number_of(first_header) is None or file.size - first < _PROBES * _PROBE_BYTES:
        return False
    numbers: list[int] = []
    for at in range(file.size - _PROBE_BYTES, first, -(file.size - first) // _PROBES):
        data = file.read(at, _PROBE_BYTES)
        headers = (data[found.start() :][:_LONGEST_HEADER] for found in _FRAME.finditer(data))
        # The frames of a stream share their first bytes, which few other bytes imitate.
        found = [_number_of(each) for each in headers if each[:3] == first_header[:3]]
        numbers += reversed([number for number in found if number is not None])
    total = int.from_bytes(file.read(21, 5), "big") % (1 << 36)
    counts_samples = first_header[1] & 1
    samples_a_number = 1 if counts_samples else int.from_bytes(file.read(10, 2), "big")
    is_in_order = all(later > earlier for later, earlier in pairwise(numbers))
    return len(numbers) >= _PROBES and is_in_order and numbers[0] * samples_a_number < total


def _number_of(header: bytes) -> int | None:
    """The number of the frame, or of its first sample, if this is a frame's header."""
    if len(header) < _LONGEST_HEADER or not _FRAME.match(header):
        return None
    ones = 8 - (header[4] ^ 0xFF).bit_length()  # the number is coded as UTF-8 is
    end = 4 + max(1, ones)
    number = header[4] & (0x7F >> ones)
    for byte in header[5:end]:
        number = number << 6 | byte & 0x3F
    end += _LENGTH_BYTES.get(header[2] >> 4, 0) + _RATE_BYTES.get(header[2] & 0x0F, 0)
    return number if _checksum(header[: end + 1]) == 0 else None


def _checksum(data: bytes) -> int:
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return crc
