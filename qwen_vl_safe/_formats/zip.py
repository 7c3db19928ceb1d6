"""The records of a zip, one at a time. ``zipfile`` holds them all, at 600 bytes for each member.

    local header, data | local header, data | ... | central record | central record | ... | end

The central records repeat the local headers, and say where each is. A zip that is cut short has
lost them, so its local headers are walked from the start instead.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple
from zipfile import BadZipFile, ZipInfo

from qwen_vl_safe._formats import Readable, occurrences
from qwen_vl_safe._runtime.deadline import Deadline

_LOCAL_MARK, _CENTRAL_MARK, _END_MARK = b"PK\3\4", b"PK\1\2", b"PK\5\6"
_END64_MARK, _LOCATOR64_MARK, _DESCRIPTOR_MARK = b"PK\6\6", b"PK\6\7", b"PK\7\x08"
# The mark, flags, method, CRC, packed size, size, and the lengths of the name and the extra fields.
_LOCAL = struct.Struct("<4s2xHH4xIIIHH")
# The same, then the comment's length and the local header's offset.
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END = struct.Struct("<4s8xII2x")  # the size and offset of the central records
_END64 = struct.Struct("<4s36xQQ")
_LOCATOR64_BYTES = 20
_LONGEST_FIELD = 0xFFFF
_LONGEST_RECORD = _CENTRAL.size + 3 * _LONGEST_FIELD
_PIECE_BYTES = 4 << 20
_IN_ZIP64_FIELD = 0xFFFFFFFF
_ZIP64_FIELD, _UNICODE_NAME_FIELD = 0x0001, 0x7075
_ENCRYPTED, _SIZES_FOLLOW_DATA, _UTF8_NAME = 0x1, 0x8, 0x800


class Directory(NamedTuple):
    """Where the central records are."""

    start: int
    stop: int
    shift: int  # the bytes in front of the zip, which its offsets do not count


class ZipMember(NamedTuple):
    names: list[str]
    info: ZipInfo  # with all that ``zipfile.ZipExtFile`` needs
    data_start: int
    is_encrypted: bool


def directory_of(blob: Readable) -> Directory | None:
    tail_start = max(0, blob.size - _END.size - _LONGEST_FIELD)
    tail = blob.read(tail_start)
    if (found := tail.rfind(_END_MARK, 0, len(tail) - _END.size + len(_END_MARK))) < 0:
        return None
    stop, (_, size, offset) = tail_start + found, _END.unpack_from(tail, found)
    if blob.read(stop - _LOCATOR64_BYTES, 4) == _LOCATOR64_MARK:
        stop -= _LOCATOR64_BYTES + _END64.size
        if not (record := blob.read(stop, _END64.size)).startswith(_END64_MARK):
            return None
        _, size, offset = _END64.unpack(record)
    if size and blob.read(stop - size, 4) != _CENTRAL_MARK:
        return None
    return Directory(stop - size, stop, stop - size - offset)


def central_names(
    blob: Readable, directory: Directory, deadline: Deadline
) -> Iterator[tuple[str, int]]:
    """The members' names from the central directory, each with the offset of its record."""
    start = directory.start
    while start < directory.stop:
        deadline.check("listing the archive")
        piece, at = blob.read(start, _PIECE_BYTES + _LONGEST_RECORD), 0
        while at < min(_PIECE_BYTES, directory.stop - start):
            mark, flags, _, _, _, _, named, extra, comment, _ = _CENTRAL.unpack_from(piece, at)
            if mark != _CENTRAL_MARK:
                raise BadZipFile("its list of members is damaged")
            name_end = at + _CENTRAL.size + named
            fields = piece[name_end : name_end + extra]
            for name in _names(piece[at + _CENTRAL.size : name_end], flags, fields):
                yield name, start + at
            at = name_end + extra + comment
        start += at


def local_names(blob: Readable, deadline: Deadline) -> Iterator[tuple[str, int]]:
    """The members' names from their local headers, up to the first member that is cut."""
    if blob.read(0, 4) != _LOCAL_MARK:
        raise BadZipFile("it is not a zip file")
    start: int | None = 0
    while start is not None and blob.read(start, 4) == _LOCAL_MARK:
        deadline.check("listing the archive")
        entry = entry_at(blob, start, 0, deadline)
        if (stop := entry.data_start + entry.info.compress_size) > blob.size:
            return
        for name in entry.names:
            yield name, start
        start = next(occurrences(blob, _LOCAL_MARK, stop, deadline), None)


def entry_at(blob: Readable, offset: int, shift: int, deadline: Deadline) -> ZipMember:
    """Reads a member's central record or local header."""
    is_central = blob.read(offset, 4) == _CENTRAL_MARK
    layout = _CENTRAL if is_central else _LOCAL
    _, flags, method, crc, packed, size, named, extra, *rest = layout.unpack(
        blob.read(offset, layout.size)
    )
    text = blob.read(offset + layout.size, named + extra)
    names, zip64 = _names(text[:named], flags, text[named:]), _field(text[named:], _ZIP64_FIELD)
    wide = iter(struct.unpack_from(f"<{len(zip64) // 8}Q", zip64))
    size, packed, header = (
        next(wide, number) if number == _IN_ZIP64_FIELD else number
        for number in (size, packed, rest[-1] if is_central else 0)
    )
    data_start = _data_start(blob, header + shift if is_central else offset)
    if flags & _SIZES_FOLLOW_DATA and not is_central:
        crc, packed, size = _descriptor(blob, data_start, bool(zip64), deadline)
    info = ZipInfo(names[0])
    info.compress_type, info.CRC, info.compress_size, info.file_size = method, crc, packed, size
    return ZipMember(names, info, data_start, bool(flags & _ENCRYPTED))


def _data_start(blob: Readable, header: int) -> int:
    mark, *_, named, extra = _LOCAL.unpack(blob.read(header, _LOCAL.size))
    if mark != _LOCAL_MARK:
        raise BadZipFile("the member's header is damaged")
    return int(header + _LOCAL.size + named + extra)


def _descriptor(
    blob: Readable, data_start: int, is_wide: bool, deadline: Deadline
) -> tuple[int, int, int]:
    """Reads the CRC and sizes that follow the data in a zip that was written as a stream."""
    layout = struct.Struct("<4xIQQ" if is_wide else "<4xIII")
    for position in occurrences(blob, _DESCRIPTOR_MARK, data_start, deadline):
        crc, packed, size = layout.unpack(blob.read(position, layout.size))
        if packed == position - data_start:
            return crc, packed, size
    raise EOFError


def _names(name: bytes, flags: int, fields: bytes) -> list[str]:
    """The names that a member may go by.

    Without the UTF-8 flag the format prescribes code page 437, but most tools write UTF-8 anyway.
    """
    as_utf8 = name.decode(errors="surrogateescape")
    if name.isascii() or flags & _UTF8_NAME:
        return [as_utf8]
    stated = _field(fields, _UNICODE_NAME_FIELD)[5:].decode(errors="surrogateescape")
    return [name.decode("cp437"), stated or as_utf8]


def _field(fields: bytes, wanted: int) -> bytes:
    while len(fields) >= 4:
        kind, length = struct.unpack_from("<HH", fields)
        if kind == wanted:
            return fields[4 : 4 + length]
        fields = fields[4 + length :]
    return b""
