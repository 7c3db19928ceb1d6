"""An opened source, which several readers may read at once."""

from __future__ import annotations

import hashlib
import io
import os
import tempfile
import threading
import time
import zlib
from abc import ABC, abstractmethod
from typing import IO, Any

from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.process_cache import BoundedCache
from qwen_vl_safe._runtime.signals import raise_lost_interrupt, uninterrupted
from qwen_vl_safe.errors import DecodeError, is_machine_fault, mark_temporary, with_cause_weighed

_FINGERPRINT_BYTES = 4096
_LONGEST_TICK_S = 3  # of a file system's clock. FAT counts in steps of two seconds.
_MOST_HASHED_BYTES = 64 << 20
# For each file that was met while it was new: its hash, and whether that was taken after the tick.
_HASHES_OF_NEW_FILES = BoundedCache[tuple[str, bool]](most_entries=1024, most_bytes=1)


class Blob(ABC):
    """Bytes with positioned reads. It has no name, so no decoder can treat one as a URL."""

    size: int
    is_remote = False  # whether a read may cost a request

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        if not 0 <= offset < self.size:
            return b""
        left = self.size - offset
        return self._read(offset, left if count is None or count < 0 else min(count, left))

    def read_some(self, offset: int, count: int) -> bytes:
        """As ``read``, but it may stop early where the bytes that are at hand end."""
        return self.read(offset, count)

    @abstractmethod
    def _read(self, offset: int, count: int) -> bytes: ...

    @abstractmethod
    def descriptor(self) -> int:
        """An open file with all the bytes, for another process or library."""

    @abstractmethod
    def close(self) -> None: ...

    def identity(self) -> str | None:
        """Text that changes whenever the bytes do, if it can be had without reading them all."""
        return None

    def content_identity(self) -> str | None:
        """As ``identity``, but it may hash all the bytes if they are at hand."""
        return self.identity()

    def identity_in_process(self) -> str | None:
        """As ``content_identity``, but stricter, and of no meaning to another process."""
        return self.content_identity()

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if the source has changed since it was opened, so that reads may mix versions."""

    def fetch_ahead(self) -> None:  # noqa: B027
        """Fetch now whatever any use of it will need."""

    def expect_full_read(self) -> None:  # noqa: B027
        """Says that all of it will be read, so that a remote source is fetched in one go."""

    def cursor(self) -> Cursor:
        return Cursor(self)

    def __enter__(self) -> Blob:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class FileBlob(Blob):
    """Owns an open file. Without a ``path`` it is a private copy, which cannot change."""

    def __init__(self, file: IO[bytes], path: str | None = None) -> None:
        file.flush()
        self._file, self._path = file, path
        self._status = os.fstat(file.fileno())
        self.size = self._status.st_size
        self._identity: str | None = None
        self._hash: str | None = None
        self._lock = threading.Lock()

    def _read(self, offset: int, count: int) -> bytes:
        try:
            if hasattr(os, "pread"):  # a forked or child process shares the file's position
                return os.pread(self._file.fileno(), count, offset)
            with self._lock:
                self._file.seek(offset)
                return self._file.read(count)
        except OSError as error:
            if is_machine_fault(error):
                raise
            raise with_cause_weighed(DecodeError(f"reading it failed: {error}"), error) from error

    def descriptor(self) -> int:
        return self._file.fileno()

    def identity(self) -> str | None:
        if self._path is not None and self._identity is None:
            status, path = self._status, os.path.abspath(self._path)
            # Clocks tick coarsely, so two quick writes can share their times. Both ends tell more.
            facts = (path, self.size, status.st_mtime_ns, status.st_ctime_ns, self._fingerprint())
            self._identity = repr(facts)
        return self._identity

    def content_identity(self) -> str:
        self._hash = self.identity() or self._hash or _hash_of(self)
        return self._hash

    def identity_in_process(self) -> str | None:
        """A file that is written again within one tick of the clock keeps its times.

        So a new file is told by its hash, until that has been taken once after the tick.
        """
        if self._path is None:
            return self.content_identity()
        identity = f"{self.identity()} {self._status.st_dev} {self._status.st_ino}"
        digest, is_final = _HASHES_OF_NEW_FILES.get(identity) or ("", True)
        is_new = time.time() - self._status.st_ctime < _LONGEST_TICK_S
        if is_new or not is_final:
            if self.size > _MOST_HASHED_BYTES:
                return None
            digest = _hash_of(self)
            _HASHES_OF_NEW_FILES.put(identity, (digest, not is_new), size_bytes=0)
        return identity + digest

    def check_unchanged(self) -> None:
        try:
            now = os.fstat(self._file.fileno())
        except OSError as error:  # a network mount asks its server
            if is_machine_fault(error):
                raise
            raise with_cause_weighed(DecodeError(f"reading it failed: {error}"), error) from error
        # A recording that has only grown still holds what was read of it.
        grown = now.st_size > self.size and self._fingerprint() in (self.identity() or "")
        if self._path is not None and now.st_mtime_ns != self._status.st_mtime_ns and not grown:
            raise mark_temporary(DecodeError("the file was rewritten while it was being read"))

    def close(self) -> None:
        self._file.close()

    def _fingerprint(self) -> str:
        start, end = (
            self.read(0, _FINGERPRINT_BYTES),
            self.read(max(0, self.size - _FINGERPRINT_BYTES)),
        )
        return f"crc {zlib.crc32(end, zlib.crc32(start)):08x}"


class MemoryBlob(Blob):
    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)
        self._hash: str | None = None
        self._file: IO[bytes] | None = None

    def _read(self, offset: int, count: int) -> bytes:
        return self._data[offset : offset + count]

    def descriptor(self) -> int:
        if self._file is None:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            file.write(self._data)
            file.flush()
            self._file = file
        return self._file.fileno()

    def content_identity(self) -> str:
        self._hash = self._hash or hashlib.sha256(self._data).hexdigest()
        return self._hash

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _hash_of(blob: Blob) -> str:
    digest, step = hashlib.sha256(), 1 << 20
    for offset in range(0, blob.size, step):
        digest.update(blob.read(offset, step))
    return digest.hexdigest()


class Cursor(io.RawIOBase):
    """A file object over a blob, with a position of its own.

    Whatever holds one can be kept for later: set ``blob`` to another with the same identity.
    """

    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        data = self.blob.read(self._position, size)
        self._position += len(data)
        return data

    @uninterrupted
    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    @uninterrupted
    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.blob.size)[whence]
        if position < 0:
            return -1  # FFmpeg probes this way; an exception could not cross its C code
        self._position = position
        return position

    @uninterrupted
    def tell(self) -> int:
        return self._position


class DeferringCursor(Cursor):
    """A cursor for a library that would lose a read's error, or take it for damage.

    A read that fails looks like the end of the file. Call ``raise_failure`` once the library has
    returned, and before believing anything that it says.
    """

    def __init__(self, blob: Blob, deadline: Deadline, doing: str) -> None:
        super().__init__(blob)
        self.deadline, self._doing = deadline, doing
        self._failure: BaseException | None = None

    @uninterrupted
    def read(self, size: int | None = -1) -> bytes:
        if self._failure is None:
            try:
                self.deadline.check(self._doing)
                data = self._fetch(self._position, -1 if size is None else size)
            except BaseException as error:
                self._failure = error
            else:
                self._position += len(data)
                return data
        return b""

    def raise_failure(self) -> None:
        raise_lost_interrupt()
        if self._failure is not None:
            raise self._failure

    def _fetch(self, offset: int, count: int) -> bytes:
        return self.blob.read(offset, count)
