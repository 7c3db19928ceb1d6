"""An opened source, which several readers may read at once."""

from __future__ import annotations

import io
import os
import tempfile
import threading
from typing import IO, Any

from qwen_vl_safe.errors import DecodeError


class Blob:
    """Owns a seekable binary file. It has no name, so no decoder can treat one as a URL."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.size = file.seek(0, os.SEEK_END)
        self._lock = threading.Lock()
        self._shared: int | None = None

    @classmethod
    def of(cls, data: bytes) -> Blob:
        return cls(io.BytesIO(data))

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        if not 0 <= offset < self.size:
            return b""
        left = self.size - offset
        count = left if count is None or count < 0 else min(count, left)
        try:
            with self._lock:
                if self._shared is not None:  # another process may move its position
                    return os.pread(self._shared, count, offset)
                self.file.seek(offset)
                return self.file.read(count)
        except OSError as error:
            raise DecodeError(f"reading it failed: {error}") from error

    def descriptor(self) -> int:
        """For another process or library. Bytes held in memory move to a temporary file."""
        with self._lock:
            if isinstance(self.file, io.BytesIO):
                data, self.file = self.file.getvalue(), tempfile.TemporaryFile()  # noqa: SIM115
                self.file.write(data)
            self._shared = self.file.fileno()
            self.file.flush()
            return self._shared

    def cursor(self) -> Cursor:
        return Cursor(self)

    def __enter__(self) -> Blob:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()


class Cursor(io.RawIOBase):
    """A file object over a blob, with a position of its own."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        data = self._blob.read(self._position, size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            return -1  # FFmpeg probes this way; an exception could not cross its C code
        self._position = position
        return position

    def tell(self) -> int:
        return self._position
