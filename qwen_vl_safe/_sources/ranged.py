"""A remote object of which only the parts that are needed are fetched.

A request costs about as much time as 5 MB of transfer. So a reader says beforehand which bytes it
will need. Ranges that lie close together are then merged, and the rest are fetched side by side.
If the sample needs most of the file, that leaves one request for all of it.

Ranges are only a short cut. If an answer is not what was asked for, or seems to be of another
version, the object is downloaded in the plain way. Reading goes on from that copy if it holds the
same bytes as were fetched before, and fails if it does not. So two versions are never mixed.
"""

from __future__ import annotations

import tempfile
import threading
from collections import deque
from collections.abc import Iterable
from concurrent import futures
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._request.limits import check_download
from qwen_vl_safe._runtime.deadline import DOWNLOADING, Deadline, in_background, result_by
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.download import CHUNK_BYTES, TemporaryFaultError, with_retries
from qwen_vl_safe.errors import DownloadError, mark_temporary
from qwen_vl_safe.options import Options

_BLOCK_BYTES = 1 << 15
HEAD_BYTES = 2 * _BLOCK_BYTES
_BYTES_WORTH_A_REQUEST = 5_000_000  # at 50 ms a request and 100 MB/s
_FIRST_READ_AHEAD_BLOCKS, _READ_AHEAD_GROWTH = 2, 4

_Blocks = NDArray[np.bool_]  # one flag for each block of the object


class RangesInDoubtError(Exception):
    """This server's ranges cannot be relied on, though a plain download may work."""


class Remote(Protocol):
    size: int
    identity: str | None
    connections: int  # how many requests may be under way at once

    def stream(self, start: int, stop: int) -> AbstractContextManager[Iterable[bytes]]:
        """One attempt at these bytes, in chunks. They may end early."""

    def download(self) -> Blob:
        """Downloads the whole object as it is now, without ranges."""

    def check_unchanged(self) -> None: ...

    def close(self) -> None: ...


def object_changed() -> DownloadError:
    return mark_temporary(DownloadError("the object changed while it was being read"))


@dataclass
class _Transfer:
    """A range that is being fetched. Its position moves on as the bytes come."""

    position: int
    stop: int
    is_cancelled: bool = False


class RangedBlob(Blob):
    """Fetched blocks go to their places in a temporary file, so none is fetched twice.

    Only a large MP4 with its index in one place is read in parts. Listing the packets of any other
    video reads all of it, so that is fetched in one go, once more than its head is read.
    """

    is_remote = True

    def __init__(self, remote: Remote, head: bytes, options: Options, deadline: Deadline) -> None:
        self._remote, self._options, self._deadline = remote, options, deadline
        self.size = remote.size
        is_large = self.size > min(_BYTES_WORTH_A_REQUEST, options.max_download_bytes)
        self.is_read_in_parts = is_large and sniffing.is_plain_mp4(head)
        if not self.is_read_in_parts:
            check_download(self.size, options)
        self._present: _Blocks = np.zeros(-(-self.size // _BLOCK_BYTES), bool)
        self._plain_copy: Blob | None = None
        self._read_ahead_stop, self._read_ahead_blocks = 0, 0
        self._fetching, self._using_file = threading.RLock(), threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._head_bytes, self.is_complete = 0, False
        self.extend_head([head])

    def extend_head(self, chunks: Iterable[bytes]) -> None:
        """Reads on in the response that brought the first bytes."""
        transfer = _Transfer(self._head_bytes, self.size)
        try:
            self._receive(transfer, chunks)
        finally:
            self._head_bytes = end = transfer.position
            self._present[: None if end == self.size else end // _BLOCK_BYTES] = True
            self.is_complete = end == self.size

    def prefetch(self, starts: ArrayLike, stops: ArrayLike, closing_gaps: bool = True) -> None:
        """Fetches these ranges now. They may overlap, or lie outside the object."""
        count = len(self._present)
        firsts = np.clip(np.asarray(starts, np.int64) // _BLOCK_BYTES, 0, count)
        ends = np.clip(-(-np.asarray(stops, np.int64) // _BLOCK_BYTES), firsts, count)
        steps = np.bincount(firsts, minlength=count + 1) - np.bincount(ends, minlength=count + 1)
        self._fill(np.cumsum(steps)[:count] > 0, closing_gaps)

    def identity(self) -> str | None:
        """A plain copy may be of a later version than the one that was opened."""
        return self._remote.identity if self._plain_copy is None else None

    def content_identity(self) -> str | None:
        return self.identity() if self._plain_copy is None else self._plain_copy.content_identity()

    def check_unchanged(self) -> None:
        if self._plain_copy is None:
            self._remote.check_unchanged()

    def descriptor(self) -> int:
        self.expect_full_read()
        if self._plain_copy is not None:
            return self._plain_copy.descriptor()
        with self._using_file:
            self._file.flush()
        return self._file.fileno()

    def fetch_ahead(self) -> None:
        if not self.is_read_in_parts:
            self.expect_full_read()

    def expect_full_read(self) -> None:
        self._fill(np.ones_like(self._present))

    def close(self) -> None:
        with ExitStack() as stack, self._using_file:
            stack.callback(self._remote.close)
            stack.callback(self._file.close)
            if self._plain_copy is not None:
                stack.callback(self._plain_copy.close)

    def read_some(self, offset: int, count: int) -> bytes:
        if not self.is_complete:
            first = offset // _BLOCK_BYTES
            present = self._present[first : -(-(offset + count) // _BLOCK_BYTES)].tolist()
            if False in present and present[0]:
                count = (first + present.index(False)) * _BLOCK_BYTES - offset
        return self.read(offset, count)

    def _read(self, offset: int, count: int) -> bytes:
        first, stop = offset // _BLOCK_BYTES, -(-(offset + count) // _BLOCK_BYTES)
        if not self.is_complete and False in self._present[first:stop].tolist():
            self._fetch_unannounced(first, stop)
        if self._plain_copy is not None:
            return self._plain_copy.read(offset, count)
        return self._read_fetched(offset, count)

    def _read_fetched(self, offset: int, count: int) -> bytes:
        with self._using_file:
            self._file.seek(offset)
            return self._file.read(count)

    def _fetch_unannounced(self, first: int, stop: int) -> None:
        """Requests grow while reading goes on in one place, so that a long stretch takes few."""
        with self._fetching:
            goes_on = first <= self._read_ahead_stop < stop
            grown = self._read_ahead_blocks * _READ_AHEAD_GROWTH if goes_on else 0
            allowed = self._options.max_download_bytes // _BLOCK_BYTES - self._present.sum()
            ahead = min(max(grown, _FIRST_READ_AHEAD_BLOCKS), max(0, allowed - (stop - first)))
            self._read_ahead_stop, self._read_ahead_blocks = int(stop + ahead), int(ahead)
            wanted = np.full_like(self._present, not self.is_read_in_parts)
            wanted[first : self._read_ahead_stop] = True
            self._fill(wanted)

    def _fill(self, wanted: _Blocks, closing_gaps: bool = True) -> None:
        with self._fetching:
            if self.is_complete or not (missing := wanted & ~self._present).any():
                return
            check_download(self._bytes_with(missing), self._options)
            worth_blocks = _BYTES_WORTH_A_REQUEST // self._remote.connections // _BLOCK_BYTES
            merged = _with_gaps_closed(missing, worth_blocks) & ~self._present
            if closing_gaps and self._bytes_with(merged) <= self._options.max_download_bytes:
                missing = merged
            try:
                self._fetch([_Transfer(start, stop) for start, stop in self._byte_ranges(missing)])
            except RangesInDoubtError:
                self._plain_copy = self._download_same_bytes()
            else:
                self._present |= missing
            self.is_complete = self._plain_copy is not None or bool(self._present.all())

    def _bytes_with(self, blocks: _Blocks) -> int:
        return min(int((self._present | blocks).sum()) * _BLOCK_BYTES, self.size)

    def _byte_ranges(self, blocks: _Blocks) -> list[list[int]]:
        ranges: list[list[int]] = (_stretches(blocks) * _BLOCK_BYTES).clip(0, self.size).tolist()
        return ranges

    def _fetch(self, transfers: list[_Transfer]) -> None:
        waiting = deque(transfers)

        def work() -> None:
            while waiting:
                try:
                    transfer = waiting.popleft()
                except IndexError:  # another thread took the last
                    return
                self._complete(transfer)

        if (threads := min(self._remote.connections, len(transfers))) == 1:
            work()
            return
        try:
            outcomes = [in_background(work) for _ in range(threads)]
            done, left = futures.wait(outcomes, self._deadline.remaining(), futures.FIRST_EXCEPTION)
            for outcome in [*done, *left]:
                result_by(outcome, self._deadline, DOWNLOADING)
        finally:
            with self._using_file:  # threads that are still at work write no more
                for transfer in transfers:
                    transfer.is_cancelled = True

    def _complete(self, transfer: _Transfer) -> None:
        def attempt() -> None:
            # It goes on from where the last one broke off, or from where the server chose to stop.
            while (start := transfer.position) < transfer.stop and not transfer.is_cancelled:
                with self._remote.stream(start, transfer.stop) as chunks:
                    self._receive(transfer, chunks)
                if transfer.position == start and not transfer.is_cancelled:
                    raise TemporaryFaultError(
                        f"the body ended {transfer.stop - start:,} bytes early"
                    )

        with_retries(attempt, self._deadline, progress=lambda: transfer.position)

    def _receive(self, transfer: _Transfer, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            self._deadline.check(DOWNLOADING)
            with self._using_file:
                if transfer.is_cancelled:
                    return
                if transfer.position + len(chunk) > transfer.stop:
                    raise RangesInDoubtError
                self._file.seek(transfer.position)
                transfer.position += self._file.write(chunk)

    def _download_same_bytes(self) -> Blob:
        with ExitStack() as on_failure:
            copy = on_failure.enter_context(self._remote.download())
            if copy.size != self.size:
                raise object_changed()
            for start, stop in [(0, self._head_bytes), *self._byte_ranges(self._present)]:
                for offset in range(start, stop, CHUNK_BYTES):
                    count = min(CHUNK_BYTES, stop - offset)
                    if copy.read(offset, count) != self._read_fetched(offset, count):
                        raise object_changed()
            on_failure.pop_all()
        return copy


def _stretches(blocks: _Blocks) -> NDArray[np.intp]:
    """The first block of each stretch that is set, and the block after its last, as rows."""
    return np.flatnonzero(np.diff(blocks, prepend=False, append=False)).reshape(-1, 2)


def _with_gaps_closed(blocks: _Blocks, longest_gap: int) -> _Blocks:
    closed = blocks.copy()
    for start, stop in _stretches(blocks).ravel()[1:-1].reshape(-1, 2).tolist():
        if stop - start <= longest_gap:
            closed[start:stop] = True
    return closed
