"""Copies a download, with its retries, or a caller's file object into a blob, under the cap."""

from __future__ import annotations

import os
import random
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import sleep
from typing import Any, TypeVar

from qwen_vl_safe._request.limits import check_download
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob, FileBlob, MemoryBlob
from qwen_vl_safe.errors import (
    DecodeError,
    DownloadError,
    InvalidElementError,
    MediaError,
    is_machine_fault,
    mark_passing,
    summary_of,
    with_cause_weighed,
)
from qwen_vl_safe.options import Options

_Result = TypeVar("_Result")

PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_ATTEMPTS = 4
_FIRST_PAUSE_S = 0.25
CHUNK_BYTES = 1 << 18
_IN_MEMORY_BYTES = 16 << 20
_JITTER = random.SystemRandom()  # the shared generator belongs to the trainer's seed


class PassingFaultError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, reason: str, retry_after_s: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


def with_retries(attempt: Callable[[], _Result], deadline: Deadline) -> _Result:
    number = 0
    while True:
        number += 1
        try:
            return attempt()
        except PassingFaultError as fault:
            if deadline.passed():
                raise deadline.error("downloading") from fault
            if number == _ATTEMPTS:
                raise mark_passing(DownloadError(f"{fault}, after {number} attempts")) from fault
            back_off = _FIRST_PAUSE_S * 2 ** (number - 1) * _JITTER.uniform(0.75, 1.25)
            pause = max(fault.retry_after_s, back_off)
            if pause >= deadline.remaining():
                reason = f"{fault}; waiting {pause:.1f} s to try again would pass timeout_s"
                raise mark_passing(DownloadError(reason)) from fault
            sleep(pause)


def chunks_of(file: Any) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def spool(
    chunks: Iterable[bytes], promised: int | None, options: Options, deadline: Deadline
) -> Blob:
    """Copy a stream into memory or, if it is large, into a temporary file without a name."""
    check_download(promised or 0, options)
    file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
    try:
        for chunk in chunks:
            check_download(file.tell() + len(chunk), options)
            deadline.check("downloading")
            file.write(chunk)
        deadline.check("downloading")
        if promised is not None and file.tell() < promised:
            raise PassingFaultError(f"the body ended after {file.tell():,} of {promised:,} bytes")
        if file.tell() > _IN_MEMORY_BYTES:
            return FileBlob(file)
    except BaseException:
        file.close()
        raise
    with file:
        file.seek(0)
        return MemoryBlob(file.read())


class _Turns:
    """A lock for each object that is in use, by its id."""

    def __init__(self) -> None:
        self.locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.guard = threading.Lock()


_TURNS = _Turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Turns.__init__(_TURNS))


@contextmanager
def sole_use_of(shared: object, deadline: Deadline) -> Iterator[None]:
    """A caller may put one object in several parts, which load on several threads."""
    with _TURNS.guard:
        lock = _TURNS.locks.setdefault(id(shared), threading.RLock())
    if not lock.acquire(timeout=deadline.remaining()):
        raise deadline.error("waiting for another thread to finish with the file object")
    try:
        yield
    finally:
        lock.release()


def copy_stream(stream: Any, options: Options, deadline: Deadline) -> Blob:
    """All of a file object. Its position is put back, so that it loads the same each time."""
    try:
        with sole_use_of(stream, deadline):
            if not isinstance(stream.read(0), bytes):
                raise InvalidElementError("the file object must be opened in binary mode")
            if not _is_seekable(stream):
                return spool(chunks_of(stream), None, options, deadline)
            position = stream.tell()
            stream.seek(0)
            try:
                return spool(chunks_of(stream), None, options, deadline)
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
