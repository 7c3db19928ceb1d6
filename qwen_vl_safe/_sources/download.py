"""Copies a download, with its retries, or a caller's file object into a blob, under the cap."""

from __future__ import annotations

import email.utils
import os
import random
import re
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from time import sleep
from typing import IO, Any, TypeVar

from qwen_vl_safe._request.limits import check_download
from qwen_vl_safe._runtime.deadline import DOWNLOADING, Deadline
from qwen_vl_safe._sources.blob import Blob, FileBlob, MemoryBlob
from qwen_vl_safe.errors import (
    DecodeError,
    DownloadError,
    InvalidElementError,
    MediaError,
    error_chain,
    is_machine_fault,
    mark_temporary,
    summary_of,
    with_cause_weighed,
)
from qwen_vl_safe.options import Options

_Result = TypeVar("_Result")

_BUSY_STATUSES = (408, 425, 429)
_UNSUPPORTED_STATUSES = (501, 505)
_TOO_MANY_REQUESTS = 429
_SECONDS = re.compile(r"\d{1,12}(\.\d+)?")
# The drafts of the RateLimit header write `"name";r=0;t=8` and `remaining=0, reset=8`.
_QUOTA_SPENT = re.compile(r"\b(?:r|remaining)=0\b[^\"]*?\b(?:t|reset)=(\d{1,12})")
_QUOTA_RESET = re.compile(r"\b(?:t|reset)=(\d{1,12})")
_ATTEMPTS = 4
_FIRST_PAUSE_S = 0.25
CHUNK_BYTES = 1 << 18
_IN_MEMORY_BYTES = 16 << 20
_JITTER = random.SystemRandom()  # the shared generator belongs to the trainer's seed


class TemporaryFaultError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, reason: str, retry_after_s: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


def printable(cause: BaseException) -> BaseException | None:
    """The cause, unless a traceback of it would pass a server's terminal escapes on."""
    words = [word for link in error_chain(cause) for word in re.split(r"[\n\t]", str(link))]
    return cause if all(word.isprintable() for word in words) else None


def is_temporary_status(code: int) -> bool:
    return code in _BUSY_STATUSES or (500 <= code < 600 and code not in _UNSUPPORTED_STATUSES)


def requested_wait_s(code: int, headers: Mapping[str, str]) -> float:
    """How long the server asks to be left alone; 0 if it does not say."""
    retry_after = headers.get("Retry-After", "").strip()
    if _SECONDS.fullmatch(retry_after):
        return float(retry_after)
    if date := email.utils.parsedate_tz(retry_after):
        return max(0.0, email.utils.mktime_tz(date) - time.time())
    if code != _TOO_MANY_REQUESTS:  # any answer may tell of the quota
        return 0.0
    quotas = headers.get("RateLimit") or f"reset={headers.get('RateLimit-Reset')}"
    spent = map(float, _QUOTA_SPENT.findall(quotas))
    return max(spent, default=min(map(float, _QUOTA_RESET.findall(quotas)), default=0.0))


def with_retries(
    attempt: Callable[[], _Result], deadline: Deadline, progress: Callable[[], int] = lambda: 0
) -> _Result:
    """Gives up after a few attempts in a row that get nowhere, or at the deadline.

    An attempt does not count if ``progress`` gets further than ever, or the server names a wait.
    """
    failures, furthest, patience_s = 0, progress(), deadline.remaining()
    while True:
        try:
            return attempt()
        except TemporaryFaultError as fault:
            if deadline.passed():
                raise deadline.error(DOWNLOADING) from fault
            if progress() > furthest:
                failures, furthest = 0, progress()
                if not fault.retry_after_s:
                    continue
            failures += not fault.retry_after_s
            if failures == _ATTEMPTS:
                raise mark_temporary(
                    DownloadError(f"{fault}, after {failures} attempts")
                ) from fault
            back_off = _FIRST_PAUSE_S * 2 ** (failures - 1) * _JITTER.uniform(0.75, 1.25)
            pause = max(fault.retry_after_s, back_off)
            if pause >= min(patience_s, deadline.remaining()):
                reason = f"{fault}; waiting {pause:.1f} s to try again would pass timeout_s"
                raise mark_temporary(DownloadError(reason)) from fault
        sleep(pause)
        patience_s -= pause


def chunks_of(file: Any) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


class Spool:
    """Gathers a stream in memory or, if it is large, in a temporary file without a name."""

    def __init__(self, options: Options, deadline: Deadline) -> None:
        self._options, self._deadline = options, deadline
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._is_handed_over = False
        self.size = 0

    def extend(self, chunks: Iterable[bytes], promised: int | None) -> None:
        """``promised`` is the size that it should have afterwards."""
        check_download(promised or 0, self._options)
        for chunk in chunks:
            check_download(self.size + len(chunk), self._options)
            self._deadline.check(DOWNLOADING)
            self.size += self._file.write(chunk)
        self._deadline.check(DOWNLOADING)
        if promised is not None and self.size < promised:
            raise TemporaryFaultError(f"the body ended after {self.size:,} of {promised:,} bytes")

    def clear(self) -> None:
        self.size = self._file.seek(0)
        self._file.truncate()

    def blob(self) -> Blob:
        if self.size > _IN_MEMORY_BYTES:
            self._is_handed_over = True
            return FileBlob(self._file)
        self._file.seek(0)
        return MemoryBlob(self._file.read())

    def close(self) -> None:
        if not self._is_handed_over:
            self._file.close()


def spooled(
    chunks: Iterable[bytes], promised: int | None, options: Options, deadline: Deadline
) -> Blob:
    with closing(Spool(options, deadline)) as spool:
        spool.extend(chunks, promised)
        return spool.blob()


class _ObjectLocks:
    """A lock for each object that is in use, by its id."""

    def __init__(self) -> None:
        self.locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.guard = threading.Lock()


_OBJECT_LOCKS = _ObjectLocks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _ObjectLocks.__init__(_OBJECT_LOCKS))


@contextmanager
def sole_use_of(shared: object, deadline: Deadline) -> Iterator[None]:
    """A caller may put one object in several parts, which load on several threads."""
    with _OBJECT_LOCKS.guard:
        lock = _OBJECT_LOCKS.locks.setdefault(id(shared), threading.RLock())
    if not lock.acquire(timeout=deadline.remaining()):
        raise deadline.error("waiting for another thread to finish with the same file")
    try:
        yield
    finally:
        lock.release()


def copy_stream(stream: Any, options: Options, deadline: Deadline) -> Blob:
    """Copies a whole file object, and restores its position so that it loads the same next time."""
    try:
        with sole_use_of(stream, deadline):
            if not isinstance(stream.read(0), bytes):
                raise InvalidElementError("the file object must be opened in binary mode")
            if not _is_seekable(stream):
                return spooled(chunks_of(stream), None, options, deadline)
            position = stream.tell()
            stream.seek(0)
            try:
                return spooled(chunks_of(stream), None, options, deadline)
            finally:
                stream.seek(position)
    except MediaError:
        raise
    except (OSError, ValueError) as error:
        if is_machine_fault(error):
            raise
        failure = DecodeError(f"the file object cannot be read: {summary_of(error)}")
        raise with_cause_weighed(failure, error) from error


def _is_seekable(stream: Any) -> bool:
    try:
        return hasattr(stream, "seek") and bool(getattr(stream, "seekable", lambda: True)())
    except AttributeError:  # a member of a streamed tar asks an object that lacks the method
        return False
