"""Shows a source short and without secrets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from qwen_vl_safe._request.parts import frames_in, unwrap
from qwen_vl_safe._sources.forms import is_inline, is_remote
from qwen_vl_safe.errors import safe_line

_BLANKS = re.compile(r"\s")
_LONGEST_LABEL = 400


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
