"""Faults the output in a frame at a time, in the size of page that proves cheaper.

NumPy asks Linux for huge pages, which usually makes first touch several times cheaper. They cost
several times more instead where the kernel must compact memory to find them, or where a virtual
machine has handed them back to its host.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NO_HUGE_PAGES, _POPULATE = 15, 23  # MADV_NOHUGEPAGE, MADV_POPULATE_WRITE
_LEAST_BYTES = 32 << 20  # the allocator reuses smaller blocks, which need no faults
_PROBE_BYTES = 256 << 10
# Small pages are timed at their best, so huge ones must lose clearly, and not just once.
_TOLERATED_RATIO, _TOLERATED_S = 2.0, 0.01


class Pager:
    def __init__(self, output: NDArray[Any]) -> None:
        self._output = output
        self._active = sys.platform == "linux" and output.nbytes >= _LEAST_BYTES
        self._overspent_s = 0.0
        self._lock = threading.Lock()

    def fault_in(self, slot: int) -> None:
        """Changes no content. A kernel that refuses the advice faults pages in on first touch."""
        if not self._active:
            return
        frame = self._output[slot]
        excess_s = _populate(frame) - _TOLERATED_RATIO * frame.nbytes * _small_page_s_per_byte()
        with self._lock:
            self._overspent_s = max(0.0, self._overspent_s + excess_s)
            if self._overspent_s > _TOLERATED_S:
                _advise(self._output, _NO_HUGE_PAGES)


@functools.cache
def _small_page_s_per_byte() -> float:
    def probe() -> float:
        fresh = np.frombuffer(mmap.mmap(-1, _PROBE_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
        _advise(fresh, _NO_HUGE_PAGES)
        return _populate(fresh)

    return min(probe() for _ in range(3)) / _PROBE_BYTES


def _populate(array: NDArray[Any]) -> float:
    """Returns the CPU seconds that it took."""
    start = time.thread_time()
    _advise(array, _POPULATE)
    return time.thread_time() - start


def _advise(array: NDArray[Any], advice: int) -> None:
    """Applies to the pages that lie wholly inside the array."""
    lead = -array.ctypes.data % mmap.PAGESIZE
    if (pages := (array.nbytes - lead) // mmap.PAGESIZE) > 0:
        _madvise()(array.ctypes.data + lead, pages * mmap.PAGESIZE, advice)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return madvise
