"""Peak memory, and keeping memory warm. Only for a process that exists to measure.

What a fresh page costs varies many times over between machines, and from minute to minute on a
virtual one. So times are taken with memory that the process already holds.
"""

from __future__ import annotations

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_SELF = Path("/proc/self")
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # mallopt's parameters
_NEVER = -1


def can_keep_warm() -> bool:
    return platform.libc_ver()[0] == "glibc"


def use_one_heap() -> None:
    """Call before any thread starts: a thread's own heap is handed back whatever the settings."""
    if can_keep_warm():
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


def keep_warm(expected_bytes: int) -> None:
    """From now on freed memory stays in the process, which starts with this much to spare."""
    if can_keep_warm():
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, _NEVER)
        np.ones(expected_bytes, np.uint8)


@dataclass
class Peak:
    rise_bytes: int | None = None  # None except on Linux


@contextmanager
def watching_peak() -> Iterator[Peak]:
    """Starts cold: whatever is free is first handed back."""
    peak = Peak()
    if not os.access(_SELF / "clear_refs", os.W_OK):
        yield peak
        return
    gc.collect()
    if can_keep_warm():
        ctypes.CDLL(None).malloc_trim(0)
    (_SELF / "clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    yield peak
    peak.rise_bytes = _status_bytes("VmHWM") - before


def _status_bytes(key: str) -> int:
    lines = (_SELF / "status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(key)).split()[1])
