"""The text that names a source: its form, how it is shown, and whether it may be read."""

from __future__ import annotations

import binascii
import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._request.limits import check_download
from qwen_vl_safe._request.parts import frames_in, unwrap
from qwen_vl_safe.errors import DecodeError, LimitError, safe_line
from qwen_vl_safe.options import Options

_URL = re.compile(r"([A-Za-z][\w+.-]+::)*([A-Za-z][\w+.-]+)://")
_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\r\n]{24,}={0,2}\s*", re.ASCII)
_URL_SAFE = str.maketrans("-_", "+/")
_LONGEST_PATH = 4096
_BLANKS = re.compile(r"\s")
_LONGEST_LABEL = 400

OWN_FILES: set[str] = set()  # temporary copies of sources that the allow-lists have admitted


def is_remote(name: str) -> bool:
    return bool(_URL.match(name[:_LONGEST_PATH])) and not name.startswith("file://")


def is_inline(name: str) -> bool:
    """Whether a string holds the media itself rather than naming it."""
    if name.startswith("data:") and "," in name[:200]:
        return True
    if not _BASE64.fullmatch(name[:1024]):
        return False
    if len(name) > _LONGEST_PATH:
        return True
    head = _from_base64(name[:600])
    return (sniffing.is_image(head) or sniffing.is_video_container(head)) and not os.path.exists(
        name
    )


def inline_bytes(text: str, options: Options) -> bytes:
    check_download(len(text) * 3 // 4, options)
    decode = _without_the_gil if options.kernels and not why_unavailable() else _from_base64
    if not text.startswith("data:"):
        return decode(text)
    header, _, payload = text.partition(",")
    if header.lower().endswith("base64"):
        return decode(payload)
    # Quoted-printable is the same scheme with another escape, and its decoder is written in C.
    return binascii.a2b_qp(
        payload.encode(errors="replace").replace(b"=", b"=3D").replace(b"%", b"=")
    )


def _without_the_gil(text: str) -> bytes:
    """Decodes base64 in the kernel.

    ``binascii`` holds the GIL for a fifth as long as the JPEG inside takes to decode, so threads
    would queue up.
    """
    from qwen_vl_safe._kernels import _native

    last_group = max(0, len(text) - 1) // 4 * 4  # it may be padded, or cut
    start = _native.decode_base64(text[:last_group]) if text.isascii() else None
    return _from_base64(text) if start is None else start + _from_base64(text[last_group:])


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
        first = getattr(first, "name", first)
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
    if is_remote(text.lstrip(" \t'\"<")):  # its query runs to the end, whatever it holds
        text = _BLANKS.sub(lambda blank: quote(blank[0]), text)
    text = safe_line(text)
    if len(text) > _LONGEST_LABEL:
        return f"{text[:60]}...{text[-140:]}"
    return text


def check_host(url: str, options: Options) -> None:
    if options.allowed_hosts is None:
        return
    parts = urlsplit(url)
    host = parts.hostname or ""
    names = (host, parts.netloc.rpartition("@")[2].lower())
    allowed = [pattern.lower() for pattern in options.allowed_hosts]
    # A URL's name reaches here in its ASCII form.
    allowed += [pattern.encode("idna").decode() for pattern in allowed if not pattern.isascii()]
    if not any(pattern in names or fnmatchcase(host, pattern) for pattern in allowed):
        raise LimitError(f"the host {host!r} is not in allowed_hosts")


def permitted_path(path: str, options: Options) -> str:
    """The path to open: with its links resolved, if there is an allow-list to hold it to."""
    if options.allowed_folders is None or path in OWN_FILES:
        return path
    real = Path(os.path.realpath(path))
    if not any(real.is_relative_to(os.path.realpath(f)) for f in options.allowed_folders):
        raise LimitError("the path leads outside allowed_folders")
    return str(real)
