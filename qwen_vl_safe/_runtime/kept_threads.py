"""A thread pool for a framework that makes one for each sample. Our own calls keep no thread."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_MOST_IDLE_POOLS = 4
# Each after its arguments. A pool that is pushed out is collected, which ends its threads.
_idle: deque[tuple[object, ThreadPoolExecutor]] = deque(maxlen=_MOST_IDLE_POOLS)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # a child has none of their threads


class KeptThreads(Executor):
    """A ``ThreadPoolExecutor`` that leaves its threads to the next one with the same arguments."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._arguments = (arguments, keywords)
        self._pool = _take(self._arguments) or ThreadPoolExecutor(*arguments, **keywords)
        self._futures: list[Future[Any]] = []
        self._is_shut_down = False

    def submit(
        self, work: Callable[..., _Result], /, *arguments: Any, **keywords: Any
    ) -> Future[_Result]:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        future = self._pool.submit(work, *arguments, **keywords)
        self._futures.append(future)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._is_shut_down:
            return
        self._is_shut_down = True
        if all(future.done() for future in self._futures):
            _idle.append((self._arguments, self._pool))
        else:
            self._pool.shutdown(wait, cancel_futures=cancel_futures)
        self._futures.clear()


def _take(arguments: object) -> ThreadPoolExecutor | None:
    """Each use of the queue is one atomic step, so there is no lock for a fork to meet."""
    for _ in range(len(_idle)):
        try:
            entry = _idle.pop()
        except IndexError:  # another thread took the last one
            break
        if entry[0] == arguments:
            return entry[1]
        _idle.appendleft(entry)
    return None
