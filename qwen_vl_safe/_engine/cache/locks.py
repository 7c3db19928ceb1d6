"""Locks on files. They end with their process, so a kill leaves none behind."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.02


@contextmanager
def locked(path: Path, patience_s: float) -> Iterator[BinaryIO | None]:
    """The file, made if need be, for this thread alone; None if another holds it for too long.

    Its holder may rename or remove it. Those who were waiting then compete for a new one.
    """
    import fcntl

    give_up_at, pause_s = time.monotonic() + patience_s, _FIRST_PAUSE_S
    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_ours = False
            else:
                is_ours = is_at(file, path)
            if is_ours:
                try:
                    yield file
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # a forked child would keep it otherwise
                return
        if time.monotonic() >= give_up_at:
            yield None
            return
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
