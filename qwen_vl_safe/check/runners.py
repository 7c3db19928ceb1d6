"""Spreads batches over local workers or a Ray cluster. Results come back in order."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from qwen_vl_safe.check.batches import WORKERS
from qwen_vl_safe.check.findings import BatchResult
from qwen_vl_safe.check.tasks import Record
from qwen_vl_safe.errors import BackendUnavailableError, RequestError, VisionError

Check = Callable[[list[Record]], BatchResult]
Results = Generator[BatchResult, None, None]

_BATCHES_AHEAD_PER_WORKER = 4


def _in_order(
    submit: Callable[[list[Record]], Any],
    wait: Callable[[Any], BatchResult],
    batches: Iterable[list[Record]],
    workers: int,
) -> Iterator[BatchResult]:
    """Only a window of batches is in flight, which keeps memory flat."""
    pending: deque[Any] = deque()
    for batch in batches:
        pending.append(submit(batch))
        if len(pending) >= workers * _BATCHES_AHEAD_PER_WORKER:
            yield wait(pending.popleft())
    while pending:
        yield wait(pending.popleft())


def run_locally(check: Check, batches: Iterable[list[Record]], workers: int) -> Results:
    pool = ThreadPoolExecutor(workers)
    try:
        yield from _in_order(
            lambda b: pool.submit(check, b), lambda f: f.result(), batches, workers
        )
    finally:
        pool.shutdown(cancel_futures=True)
        WORKERS.clear()


def run_on_ray(check: Check, batches: Iterable[list[Record]], address: str | None) -> Results:
    """Without an address: the cluster that Ray finds by itself, or else a new local one."""
    try:
        import ray
    except ImportError as error:
        raise BackendUnavailableError("checking on Ray needs it: pip install ray") from error
    ours = not ray.is_initialized()
    if ours:
        local = {} if address or os.environ.get("RAY_ADDRESS") else {"include_dashboard": False}
        try:
            ray.init(address, logging_level=logging.WARNING, log_to_driver=False, **local)
        except (OSError, ValueError, RuntimeError) as error:
            raise RequestError(f"cannot reach Ray at {address}: {error}") from error

    def wait(reference: Any) -> BatchResult:
        try:
            result: BatchResult = ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, VisionError):
                raise error.cause from error
            raise
        return result

    try:
        remote = ray.remote(num_cpus=1)(lambda batch: check(batch))
        cores = max(1, int(ray.cluster_resources().get("CPU", 1)))
        yield from _in_order(remote.remote, wait, batches, cores)
    finally:
        if ours:
            ray.shutdown()
