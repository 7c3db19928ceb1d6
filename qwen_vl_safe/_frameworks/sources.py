"""Which of a framework's sources an adapter takes on. The rest go to the framework's own code."""

from __future__ import annotations

import os
import re

_SCHEME = re.compile(r"[A-Za-z][\w+.-]+:")


def local_path(source: object) -> str | None:
    """The source as a plain path, unless it is a URL or no name at all."""
    name = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(name, str) or (_SCHEME.match(name) and not os.path.exists(name)):
        return None
    return name


def is_http(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def is_data_url(source: object) -> bool:
    return isinstance(source, str) and source.startswith("data:")


def stored_image(source: object) -> tuple[str | bytes, str | None] | None:
    """A local path, bytes, or the dict in which ``datasets`` keeps either; and its name, if any."""
    name = None
    if isinstance(source, dict):
        name = source.get("path")
        source = name if source.get("bytes") is None else source["bytes"]
    content = source if isinstance(source, bytes) else local_path(source)
    return None if content is None else (content, name)
