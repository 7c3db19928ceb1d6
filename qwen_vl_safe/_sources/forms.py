"""Tells a URL, a path and inline base64 apart, and decodes the last."""

from __future__ import annotations

import binascii
import os
import re

from qwen_vl_safe._request.limits import check_download
from qwen_vl_safe._resize.extension import why_unavailable
from qwen_vl_safe._sources import identify
from qwen_vl_safe.errors import DecodeError
from qwen_vl_safe.options import Options

_URL = re.compile(r"([A-Za-z][\w+.-]+::)*([A-Za-z][\w+.-]+)://")
_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\r\n]{24,}={0,2}\s*", re.ASCII)
_URL_SAFE = str.maketrans("-_", "+/")
_LONGEST_PATH = 4096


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
    return (identify.is_image(head) or identify.is_video_container(head)) and not os.path.exists(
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
    """``binascii`` holds it, and takes a fifth as long as the JPEG inside, so threads queue up."""
    from qwen_vl_safe._resize import _kernels

    last_group = max(0, len(text) - 1) // 4 * 4  # it may be padded, or cut
    start = _kernels.decode_base64(text[:last_group]) if text.isascii() else None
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
