"""How many threads a call may use, and pools that end with the call (so none meets a fork)."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MOST_AUTOMATIC_THREADS = 8
_CGROUP = Path("/sys/fs/cgroup")


def is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def thread_budget(requested: int | None) -> int:
    if requested is not None:
        return max(1, int(requested))
    if is_loader_worker():
        return 1
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = usable_cores() // max(1, int(ranks) if ranks.isdecimal() else 1)
    return max(1, min(share, _MOST_AUTOMATIC_THREADS))


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min(cores, _cgroup_quota(_CGROUP) or cores))


@functools.cache
def _cgroup_quota(root: Path) -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        if all(os.access(root / name, os.R_OK) for name in names):
            words = " ".join((root / name).read_text() for name in names).split()
            if len(words) == 2 and all(word.isdecimal() for word in words):
                return math.ceil(int(words[0]) / int(words[1]))
    return None


def map_in_threads(
    work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int
) -> list[_Result]:
    """Like ``map``. The first error in the items' order is raised, and unstarted work dropped."""
    if min(threads, len(items)) <= 1:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(min(threads, len(items)))
    try:
        futures = [pool.submit(copy_context().run, work, item) for item in items]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


class WorkSharingPool:
    """A fixed number of threads shared by producers and the side work that they offload.

    Side work goes to an idle thread if there is one, and is otherwise done on the spot. So no
    queue of frames builds up, and a producer that ends early starts helping the others.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool: ThreadPoolExecutor | None = None
        self._side_work: list[Future[None]] = []

    def run(self, producers: Sequence[Callable[[], None]]) -> None:
        """Run at most ``threads`` producers, and wait for them and their side work."""
        if self.threads == 1:
            for producer in producers:
                producer()
            return
        self._idle = threading.Semaphore(max(0, self.threads - len(producers)))
        self._pool = ThreadPoolExecutor(self.threads)
        with self._pool:
            futures = [self._pool.submit(self._then_idle, producer) for producer in producers]
            wait(futures)  # the pool must stay open while any producer can offload work
        futures += self._side_work
        self._side_work.clear()
        try:
            while futures:
                futures.pop(0).result()
        finally:  # an error's traceback leads back here, and a cycle would keep its video frame
            futures.clear()

    def offload(self, work: Callable[[], None]) -> None:
        if self._pool is not None and self._idle.acquire(blocking=False):
            self._side_work.append(self._pool.submit(self._then_idle, work))
        else:
            work()

    def _then_idle(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            self._idle.release()


@functools.cache
def _openmp_setter() -> Callable[[int], object] | None:
    import torch

    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)


@contextmanager
def serial_torch() -> Iterator[None]:
    """Keep torch on the calling thread.

    Its own pool would ignore ``threads`` and hang in a forked child. ``torch.set_num_threads``
    is process-wide, whereas OpenMP's setting belongs to this thread alone.
    """
    import torch

    before, set_threads = torch.get_num_threads(), _openmp_setter()
    if before == 1 or set_threads is None:
        yield
        return
    set_threads(1)
    try:
        yield
    finally:
        set_threads(before)
