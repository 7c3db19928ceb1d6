"""A caller's own file objects."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.download import chunks_of, spool
from qwen_vl_safe.errors import (
    DecodeError,
    InvalidElementError,
    MediaError,
    is_machine_fault,
    summary_of,
)
from qwen_vl_safe.options import Options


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
        raise DecodeError(f"the file object cannot be read: {summary_of(error)}") from error


def _is_seekable(stream: Any) -> bool:
    try:
        return hasattr(stream, "seek") and bool(getattr(stream, "seekable", lambda: True)())
    except AttributeError:  # a member of a streamed tar asks an object that lacks the method
        return False
