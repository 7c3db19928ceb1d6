"""The allow-lists of hosts and folders."""

from __future__ import annotations

import os
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from qwen_vl_safe.errors import LimitError
from qwen_vl_safe.options import Options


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
    if options.allowed_folders is None:
        return path
    real = Path(os.path.realpath(path))
    if not any(real.is_relative_to(os.path.realpath(f)) for f in options.allowed_folders):
        raise LimitError("the path leads outside allowed_folders")
    return str(real)
