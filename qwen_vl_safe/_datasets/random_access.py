"""A file's rows by number, with no Python object kept for any of them.

Forked workers come to copy every object that they touch, so a list of a million records grows in
each. Here they share arrays of offsets. JSON Lines in UTF-8 is read where it lies, and so is
Parquet whose row groups are small. No other file can be entered at any row cheaply, so its rows
are copied, once for each machine.
"""

from __future__ import annotations

import io
import logging
import os
import pickle
import struct
import weakref
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from multiprocessing import context, reduction
from pathlib import Path
from typing import IO, Any, Protocol

from qwen_vl_safe._datasets.arrow_rows import Arrow, rows_of
from qwen_vl_safe._datasets.json_files import AROUND_LINE, TextFile, parsed
from qwen_vl_safe._datasets.parquet import ParquetFile
from qwen_vl_safe._datasets.rows import Flaw, Row
from qwen_vl_safe._datasets.tables import TableFile, open_table, reading
from qwen_vl_safe._runtime.process_cache import BoundedCache
from qwen_vl_safe._runtime.shared_files import SharedFile
from qwen_vl_safe.errors import RequestError, safe_line

_logger = logging.getLogger("qwen_vl_safe")

# One shuffled record costs reading its whole row group, which takes up to 30 ms at these limits.
_MOST_GROUP_BYTES, _MOST_GROUP_ROWS = 40 << 20, 2000
_LARGEST_IN_MEMORY = 256 << 10  # a file whose copy is not worth sharing
_WORTH_TELLING_BYTES = 32 << 20
_MOST_KEPT_OPEN = 128
_COPY_VERSION = 1
_TRAILER = struct.Struct("<qI")  # of a copy: its number of rows, and their checksum

_RECENT_GROUPS: BoundedCache[Arrow] = BoundedCache(64, _MOST_GROUP_BYTES)
_kept_open: weakref.WeakSet[_File] = weakref.WeakSet()


class _Store(Protocol):
    checksum: int

    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Row: ...


class FileRows:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with reading(path):
            self._store = _store_for(self.path, open_table(self.path))

    @property
    def checksum(self) -> int:
        """The same wherever the file lies."""
        return self._store.checksum

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, number: int) -> Row:
        return self._store[number]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A spawned worker is handed the index and the open file. Any other copy reads anew."""
        if context.get_spawning_popen() is None:
            return FileRows, (self.path,)
        return super().__reduce_ex__(protocol)


def _store_for(path: Path, table: TableFile) -> _Store:
    if isinstance(table, TextFile):
        if table.by_line and not table.gzipped and table.encoding.startswith("utf-8"):
            return _Lines(path)
        return _Copy(path, table, "it is not JSON Lines in UTF-8")
    groups = table.row_groups()
    if all(rows <= _MOST_GROUP_ROWS and size <= _MOST_GROUP_BYTES for rows, size in groups):
        return _RowGroups(path, table, [rows for rows, _ in groups])
    return _Copy(path, table, "its row groups are too large for shuffled reading")


def state_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _rewritten(path: Path) -> RequestError:
    return RequestError(f"{path} has been rewritten since it was opened")


class _File:
    """Stays open, and so can be replaced or removed under a run; unless too many are open."""

    def __init__(self, path: Path, inherited: Any = None) -> None:
        self.path = path
        self._descriptor: int | None = None
        if inherited is not None or len(_kept_open) < _MOST_KEPT_OPEN:
            self._descriptor = inherited.detach() if inherited else os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            _kept_open.add(self)

    def read(self, start: int, end: int) -> bytes:
        if self._descriptor is not None:
            return os.pread(self._descriptor, end - start, start)
        try:
            with self.path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), end - start, start)
        except FileNotFoundError as error:
            raise _rewritten(self.path) from error

    def __reduce__(self) -> tuple[object, ...]:
        if self._descriptor is None:
            return _File, (self.path,)
        return _File, (self.path, reduction.DupFd(self._descriptor))


class _Lines:
    def __init__(self, path: Path) -> None:
        self._file = _File(path)
        self._starts, self._sizes, self._checksums = array("q"), array("I"), array("I")
        start = 0
        with path.open(encoding="latin-1", newline="") as file:  # a character for each byte
            for line in file:
                data = line.encode("latin-1")
                if line[0] == "{" or _text_of(data):
                    self._starts.append(start)
                    self._sizes.append(len(data))
                    self._checksums.append(zlib.crc32(data))
                start += len(data)
        self.checksum = zlib.crc32(self._checksums)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Row:
        start = self._starts[number]
        data = self._file.read(start, start + self._sizes[number])
        if zlib.crc32(data) != self._checksums[number]:
            raise _rewritten(self._file.path)
        return parsed(Row(text=_text_of(data)))


def _text_of(line: bytes) -> str:
    return line.decode(errors="surrogateescape").strip(AROUND_LINE)


class _RowGroups:
    def __init__(self, path: Path, table: ParquetFile, rows: list[int]) -> None:
        self._path, self._table, self._state = path, table, state_of(path)
        self._firsts = [0, *accumulate(rows)]
        self.checksum = table.checksum()

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: int) -> Row:
        group = bisect_right(self._firsts, number) - 1
        key = (self._path, self._state, group)
        rows = _RECENT_GROUPS.get(key)
        if rows is None:
            if not self._path.exists() or state_of(self._path) != self._state:
                raise _rewritten(self._path)
            rows = self._table.row_group(group)
            # Repeated values make it larger than it is stored. Its next row must still find it.
            _RECENT_GROUPS.put(key, rows, min(rows.nbytes, _MOST_GROUP_BYTES))
        return rows_of(rows.slice(number - self._firsts[group], 1))[0]


class _Copy:
    """Each row pickled, then the offsets of them all, then ``_TRAILER``."""

    def __init__(self, path: Path, table: TableFile, why: str) -> None:
        self._file: _File | None = None
        self._held = b""
        state = state_of(path)
        if state[0] <= _LARGEST_IN_MEMORY:
            held = io.BytesIO()
            _write_copy(path, table.entries(), held)
            self._held = held.getvalue()
            size = len(self._held)
        else:
            shared = _shared_copy(path, table, state, why)
            self._file, size = _File(shared), shared.stat().st_size
        end = size - _TRAILER.size
        count, self.checksum = _TRAILER.unpack(self._read(end, size))
        self._offsets = array("q", self._read(end - 8 * (count + 1), end))

    def _read(self, start: int, end: int) -> bytes:
        return self._held[start:end] if self._file is None else self._file.read(start, end)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, number: int) -> Row:
        value, error, is_padded = pickle.loads(self._read(*self._offsets[number : number + 2]))
        return Row(value, error=error, is_padded=is_padded)


def _shared_copy(path: Path, table: TableFile, state: tuple[int, int], why: str) -> Path:
    shared = SharedFile(("rows", path.resolve()), (state, path.stat().st_ctime_ns, _COPY_VERSION))
    with shared.turn():
        if not shared.exists():
            level = logging.WARNING if state[0] >= _WORTH_TELLING_BYTES else logging.INFO
            if isinstance(table, ParquetFile):
                level = logging.WARNING
            _logger.log(
                level,
                "converting %s once for this machine, into %s, since %s",
                *map(safe_line, (str(path), str(shared.path.parent), why)),
            )
            with shared.writing() as file:
                _write_copy(path, table.entries(), file)
                if state_of(path) != state:
                    raise _rewritten(path)
    return shared.path


def _write_copy(path: Path, entries: Iterable[Row | Flaw], file: IO[bytes]) -> None:
    offsets, checksum = array("q", [0]), 0
    for row in _rows_among(entries, path):
        data = pickle.dumps((row.value, row.error, row.is_padded), protocol=4)
        checksum = zlib.crc32(row.text.encode(errors="replace") or data, checksum)
        offsets.append(offsets[-1] + file.write(data))
    file.write(offsets.tobytes() + _TRAILER.pack(len(offsets) - 1, checksum))


def _rows_among(entries: Iterable[Row | Flaw], path: Path) -> Iterator[Row]:
    for entry in entries:
        if isinstance(entry, Row):
            yield entry
        elif entry.rest_unread:
            raise RequestError(f"{path}, line {entry.line}: {entry.detail}")
