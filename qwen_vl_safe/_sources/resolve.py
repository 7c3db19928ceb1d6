"""Tells the forms of a source apart, opens them, and shows them short and without secrets."""

from __future__ import annotations

import binascii
import os
import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from qwen_vl_safe._request.parts import frames_in, unwrap
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources import identify, local
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.download import spool
from qwen_vl_safe.errors import (
    DecodeError,
    InvalidElementError,
    MediaError,
    summary_of,
    without_secrets,
)
from qwen_vl_safe.options import Options

_URL = re.compile(r"([A-Za-z][\w+.-]+::)*([A-Za-z][\w+.-]+)://")
_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\r\n]{24,}={0,2}\s*")
_URL_SAFE = str.maketrans("-_", "+/")
_LONGEST_PATH = 4096
_LONGEST_LABEL = 400

# A caller may put one file object in several parts, which load on several threads.
_stream_lock = threading.Lock()


def _renew_stream_lock() -> None:
    global _stream_lock
    _stream_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_stream_lock)


def stream_lock() -> threading.Lock:
    return _stream_lock


def is_remote(name: str) -> bool:
    return bool(_URL.match(name)) and not name.startswith("file://")


def is_inline(name: str) -> bool:
    """Whether a string holds the media itself rather than naming it."""
    if name.startswith("data:") and "," in name[:200]:
        return True
    if not _BASE64.fullmatch(name[:1024]):
        return False
    if len(name) > _LONGEST_PATH:
        return True
    head = _from_base64(name[:600])
    return (identify.is_image(head) or identify.is_video_container(head)) and not os.path.exists(
        name
    )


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
        return Blob.of(_inline_bytes(source))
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


def _inline_bytes(text: str) -> bytes:
    if not text.startswith("data:"):
        return _from_base64(text)
    header, _, payload = text.partition(",")
    if header.lower().endswith("base64"):
        return _from_base64(payload)
    return unquote_to_bytes(payload.encode(errors="replace"))


def _from_base64(text: str) -> bytes:
    if not text.isascii():
        raise DecodeError("its base64 text holds characters that are not ASCII")
    if "-" in text or "_" in text:
        text = text.translate(_URL_SAFE)
    try:
        return binascii.a2b_base64(text)
    except binascii.Error:  # cut short, or never padded: keep every whole byte
        digits = re.sub(r"[^A-Za-z0-9+/]", "", text)
        return binascii.a2b_base64((digits[:-1] if len(digits) % 4 == 1 else digits) + "==")


def describe(source: Any) -> str:
    """A short name for messages: no payload, no credentials and no query string."""
    named = source.get("path") if isinstance(source, Mapping) else None
    source = named if isinstance(named, str) and named else unwrap(source)
    if isinstance(source, str):
        return _describe_text(source)
    if isinstance(source, (bytes, bytearray, memoryview)):
        return f"<{len(source):,} bytes>"
    if (frames := frames_in(source)) is not None:
        first = unwrap(frames[0]) if len(frames) else None
        start = f", from {_describe_text(first)}" if isinstance(first, str) else ""
        return f"<list of {len(frames)} frames{start}>"
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    if isinstance(name, str):
        return _describe_text(name)
    return "<no source>" if source is None else f"<{type(source).__name__}>"


def _describe_text(text: str) -> str:
    if not text:
        return "<empty string>"
    if is_inline(text):
        return f"<base64, {len(text):,} characters>"
    if is_remote(text):
        text = without_secrets(text.replace(" ", "%20"))
    if not text.isprintable():
        text = repr(text)[1:-1]
    if len(text) > _LONGEST_LABEL:
        return f"{text[:60]}...{text[-140:]}"
    return text
