"""Samples a second through a real DataLoader, over workers and threads."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from qwen_vl_safe._bench import contenders
from qwen_vl_safe._bench.workload import Plan, Result, Workload
from qwen_vl_safe._runtime import kept
from qwen_vl_safe._runtime.deadline import Deadline

_SAMPLES_PER_WORKER = 4
_TIMEOUT_S = 600


@dataclass(frozen=True)
class Throughput:
    workload: str
    contender: str
    workers: int
    threads: int
    samples_per_s: float


@dataclass(frozen=True)
class _Repeated(Dataset[Any]):
    workload: Workload
    contender: str
    plan: Plan
    threads: int

    def __getitem__(self, _: int) -> Any:
        torch.set_num_threads(self.threads)  # in a worker that exists only to be measured
        kept.clear()  # in a real dataset each sample is another file
        call = contenders.variants(self.contender, self.workload, self.plan, self.threads)[""]
        return call(Deadline(_TIMEOUT_S))[0]


def throughputs(workload: Workload, result: Result, cores: int) -> list[Throughput]:
    """For us and the faster upstream reader, at powers of two up to twice the cores."""
    upstream = result.fastest("upstream")
    names = [contenders.OURS, contenders.FAST_UINT8, *([upstream.contender] if upstream else [])]
    counts = [2**power for power in range(cores.bit_length()) if power < 4]
    plan = contenders.plan_of(workload, 1)
    return [
        Throughput(
            workload.name,
            name,
            workers,
            threads,
            _rate(_Repeated(workload, name, plan, threads), workers),
        )
        for workers in counts
        for threads in counts[:3]
        if workers * threads <= 2 * cores
        for name in names
    ]


def _rate(dataset: _Repeated, workers: int) -> float:
    """The second epoch is timed: the first pays for starting the workers."""
    indices = list(range(workers))
    loader = DataLoader(
        dataset,
        None,
        sampler=indices,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="spawn",  # a forked worker hangs if torch has several threads
        timeout=_TIMEOUT_S,
    )
    sum(1 for _ in loader)
    indices *= _SAMPLES_PER_WORKER
    start = time.perf_counter()
    return sum(1 for _ in loader) / (time.perf_counter() - start)
