"""Files that one process of a machine makes, and that its other ranks and later runs then use.

They are disposable. A name has a subject and a version, and a new version replaces the others.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from qwen_vl_safe.errors import RequestError

_KEPT_UNUSED_S = 14 * 24 * 3600


def short_hash(*values: object) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=10).hexdigest()


class SharedFile:
    def __init__(self, subject: object, version: object) -> None:
        self._subject = short_hash(subject)
        self.path = _folder() / f"{self._subject}-{short_hash(version)}"

    def exists(self) -> bool:
        """Whether it has been made. Asking counts as a use, which keeps it."""
        try:
            os.utime(self.path)
        except FileNotFoundError:
            return False
        return True

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits until no other process is making it. A process that dies gives up its turn."""
        from filelock import FileLock

        with FileLock(self.path.with_name(f"{self._subject}.lock")):
            yield

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """It appears whole or not at all. The caller has the ``turn``."""
        draft = self.path.with_suffix(".draft")
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # or a power cut may leave its name and no content
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        self._remove_outdated()

    def _remove_outdated(self) -> None:
        for other in self.path.parent.iterdir():
            with suppress(FileNotFoundError):  # another process was quicker
                is_replaced = other.name.startswith(f"{self._subject}-") and other != self.path
                if is_replaced or time.time() - other.stat().st_mtime > _KEPT_UNUSED_S:
                    other.unlink()


def _folder() -> Path:
    """The user's cache; or the temporary folder, for a container that has no home to write to."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    user = os.getuid() if hasattr(os, "getuid") else 0
    problems = []
    for folder in (
        Path(cache, "qwen-vl-safe"),
        Path(tempfile.gettempdir(), f"qwen-vl-safe-{user}"),
    ):
        if folder.parts[0] == "~":  # a user without a home
            continue
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            problems.append(f"{folder}: {error.strerror}")
            continue
        # What is kept here is unpickled, so it must not be another user's.
        if folder.stat().st_uid == user and os.access(folder, os.W_OK):
            return folder
        problems.append(f"{folder} is not this user's to write")
    raise RequestError(f"set XDG_CACHE_HOME to a folder of your own ({'; '.join(problems)})")
