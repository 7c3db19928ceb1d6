"""A remote object of which only the parts that are read are fetched."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._request.limits import check_download
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.download import PassingFaultError, with_retries
from qwen_vl_safe.errors import DownloadError
from qwen_vl_safe.options import Options

BLOCK_BYTES = 1 << 15
FIRST_BYTES = 2 * BLOCK_BYTES
_LARGE_BYTES = 1 << 20  # below this, more requests would cost more than the bytes that they save
_LEAST_REQUEST_SHARE, _MOST_LEAST_REQUEST_BYTES = 1 / 1000, 4 << 20
_READ_AHEAD = 1 / 4  # of the stretch that has been read up to here


class Remote(Protocol):
    size: int
    identity: str | None

    def stream(self, start: int, stop: int) -> AbstractContextManager[Iterable[bytes]]:
        """One attempt at these bytes, in chunks."""

    def check_unchanged(self) -> None: ...


def changed() -> DownloadError:
    return DownloadError("the object changed while it was being read")


class RangedBlob(Blob):
    """Fetched blocks go to their places in a temporary file, so none is fetched twice.

    Only a large MP4 with its index in one place is read in parts. Listing the packets of any other
    video reads all of it, so that is fetched in one go, once more than its head is read.
    """

    def __init__(self, remote: Remote, head: bytes, options: Options, deadline: Deadline) -> None:
        self._remote, self._options, self._deadline = remote, options, deadline
        self.size = remote.size
        self._in_parts = self.size >= _LARGE_BYTES and sniffing.is_plain_mp4(head)
        if not self._in_parts:
            check_download(self.size, options)
        self._present = np.zeros(-(-self.size // BLOCK_BYTES), bool)
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.write(head)
        self._present[: len(head) // BLOCK_BYTES] = True

    def identity(self) -> str | None:
        return self._remote.identity

    def check_unchanged(self) -> None:
        self._remote.check_unchanged()

    def descriptor(self) -> int:
        with self._lock:
            self._fill(0, len(self._present))
            self._file.flush()
        return self._file.fileno()

    def fetch_ahead(self) -> None:
        if not self._in_parts:
            self.descriptor()

    def close(self) -> None:
        self._file.close()

    def _read(self, offset: int, count: int) -> bytes:
        first, stop = offset // BLOCK_BYTES, -(-(offset + count) // BLOCK_BYTES)
        with self._lock:
            if not self._present[first:stop].all():
                self._fill(first, self._stop_ahead_of(first, stop))
            self._file.seek(offset)
            return self._file.read(count)

    def _stop_ahead_of(self, first: int, stop: int) -> int:
        """Requests grow while reading goes on in one place, so that a long stretch takes few."""
        if not self._in_parts:
            return len(self._present)
        gaps_before = np.flatnonzero(~self._present[:first])
        stretch = first - (int(gaps_before[-1]) + 1 if len(gaps_before) else 0)
        least = min(self.size * _LEAST_REQUEST_SHARE, _MOST_LEAST_REQUEST_BYTES) / BLOCK_BYTES
        return min(stop + int(max(least, stretch * _READ_AHEAD)), len(self._present))

    def _fill(self, first: int, stop: int) -> None:
        if not self._in_parts:
            first = 0
        edges = np.flatnonzero(np.diff(self._present[first:stop], prepend=True, append=True))
        for start, end in (first + edges).reshape(-1, 2).tolist():
            fetched = (int(self._present.sum()) + end - start) * BLOCK_BYTES
            check_download(min(fetched, self.size), self._options)
            self._fetch(start * BLOCK_BYTES, min(end * BLOCK_BYTES, self.size))
            self._present[start:end] = True

    def _fetch(self, start: int, stop: int) -> None:
        def attempt() -> None:
            # It goes on from where the last one broke off, or from where the server chose to stop.
            while (position := self._file.tell()) < stop:
                with self._remote.stream(position, stop) as chunks:
                    for chunk in chunks:
                        self._deadline.check("downloading")
                        self._file.write(chunk)
                if self._file.tell() == position:
                    raise PassingFaultError(f"the body ended {stop - position:,} bytes early")

        self._file.seek(start)
        with_retries(attempt, self._deadline)
