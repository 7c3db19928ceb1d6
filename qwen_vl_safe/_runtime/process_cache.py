"""What a process keeps from one call to the next: indexes of files, and idle decoders.

Nothing here owns a descriptor or a thread, so a forked child can go on using it.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")

_EVICTIONS_PER_TRIM = 256
_evictions = itertools.count(1)


class BoundedCache(Generic[_Value]):
    """Bounded in entries and in bytes. The entry that was used longest ago goes first.

    ``release`` is called on each value that goes, for those that the garbage collector frees late.
    """

    def __init__(
        self,
        most_entries: int,
        most_bytes: int,
        release: Callable[[_Value], object] = lambda value: None,
    ) -> None:
        self._most_entries, self._most_bytes, self._release = most_entries, most_bytes, release
        self._entries: OrderedDict[Hashable, tuple[_Value, int]] = OrderedDict()
        self._lock = threading.Lock()
        _CACHES.append(self)

    @property
    def size_bytes(self) -> int:
        return sum(size for _, size in self._entries.values())

    def get(self, key: Hashable) -> _Value | None:
        """Returns a value and keeps it, for values that threads can share."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def take(self, key: Hashable) -> _Value | None:
        """Removes a value and returns it, for values that one thread uses at a time."""
        with self._lock:
            return self._entries.pop(key)[0] if key in self._entries else None

    def put(self, key: Hashable, value: _Value, size_bytes: int) -> None:
        if size_bytes > self._most_bytes:
            self._release(value)
            return
        with self._lock:
            gone = [self._entries.pop(key)] if key in self._entries else []
            self._entries[key] = (value, size_bytes)
            held = self.size_bytes
            while held > self._most_bytes or len(self._entries) > self._most_entries:
                gone.append(self._entries.popitem(last=False)[1])
                held -= gone[-1][1]
        for old, _ in gone:
            self._release(old)
            if next(_evictions) % _EVICTIONS_PER_TRIM == 0:
                _trim_heap()

    def clear(self) -> None:
        with self._lock:
            gone, self._entries = self._entries, OrderedDict()
        for old, _ in gone.values():
            self._release(old)


_CACHES: list[BoundedCache[Any]] = []
_OTHER_CLEARERS: list[Callable[[], None]] = []


def also_clearing(clear_other: Callable[[], None]) -> None:
    _OTHER_CLEARERS.append(clear_other)


def clear() -> None:
    for cache in _CACHES:
        cache.clear()
    for clear_other in _OTHER_CLEARERS:
        clear_other()


def _trim_heap() -> None:
    """Kept values lie scattered in the heap, and glibc gives back the gaps only if asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _renew_locks() -> None:
    for cache in _CACHES:
        cache._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
