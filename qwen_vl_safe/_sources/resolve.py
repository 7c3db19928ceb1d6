"""Opens a source, whatever its form."""

from __future__ import annotations

import os
import threading
from typing import Any

from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources import local
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.download import spool
from qwen_vl_safe._sources.forms import inline_bytes, is_inline, is_remote
from qwen_vl_safe.errors import (
    DecodeError,
    InvalidElementError,
    MediaError,
    summary_of,
)
from qwen_vl_safe.options import Options

# A caller may put one file object in several parts, which load on several threads.
_stream_lock = threading.Lock()


def _renew_stream_lock() -> None:
    global _stream_lock
    _stream_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_stream_lock)


def stream_lock() -> threading.Lock:
    return _stream_lock


def open_source(source: Any, options: Options, deadline: Deadline) -> Blob:
    source = unwrap(source)
    if isinstance(source, (bytes, bytearray, memoryview)):
        return Blob.of(bytes(source))
    if hasattr(source, "read"):
        with stream_lock():
            return copy_stream(source, options, deadline)
    if not isinstance(source, str) or not source:
        raise InvalidElementError("expected a path, URL, base64 text, bytes or a file object")
    if is_inline(source):
        return Blob.of(inline_bytes(source))
    if not is_remote(source):
        return local.open_file(local.path_of(source), options)
    # Imported here: ssl and urllib are slow to load, and most runs never need them.
    from qwen_vl_safe._sources import filesystems, http

    over_http = source.lower().startswith(("http://", "https://"))
    download = http.download if over_http else filesystems.download
    return download(source, options, deadline)


def copy_stream(stream: Any, options: Options, deadline: Deadline) -> Blob:
    """All of a file object. Its position is put back, so that it loads the same each time."""
    try:
        if not isinstance(stream.read(0), bytes):
            raise InvalidElementError("the file object must be opened in binary mode")
        if not (hasattr(stream, "seek") and getattr(stream, "seekable", lambda: True)()):
            return spool(stream.read, None, options, deadline)
        position = stream.tell()
        stream.seek(0)
        try:
            return spool(stream.read, None, options, deadline)
        finally:
            stream.seek(position)
    except MediaError:
        raise
    except (OSError, ValueError) as error:
        raise DecodeError(f"the file object cannot be read: {summary_of(error)}") from error
