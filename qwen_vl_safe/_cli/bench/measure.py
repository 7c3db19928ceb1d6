"""Times the contenders: single loads, and samples a second through a real DataLoader.

They run in turns, so that a noisy moment falls on all of them alike.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from qwen_vl_safe._cli.bench import contenders
from qwen_vl_safe._cli.bench.worker import Bench
from qwen_vl_safe._cli.bench.workload import INPUTS, FrameChoice, Measurement, Result, Workload
from qwen_vl_safe._runtime import process_cache
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.processes import Child, ChildDiedError
from qwen_vl_safe.errors import DecodeError, MediaTimeoutError
from qwen_vl_safe.options import Options

_LEAST_PATIENCE_S = 120.0
_HEAP_PER_PEAK = 2.0  # room for the processor's copies, and for fragments
# Only the fastest of each of these is compared with, so one that is far behind is not timed again.
_RIVALS = ("upstream", "peer", INPUTS + "upstream")
_FAR_BEHIND = 1.4


_SAMPLES_PER_WORKER = 4
_TIMEOUT_S = 600


class _ContenderError(Exception):
    """A contender raised, hung or crashed."""


class _Runner:
    def __init__(self, workload: Workload, threads: int, bench: type[Bench]) -> None:
        self._setup: list[tuple[Any, ...]] = [("start", bench, workload, threads)]
        self._patience_s = max(Options().timeout_s, _LEAST_PATIENCE_S)
        self._child: Child | None = None

    def ask(self, *request: Any) -> Any:
        if self._child is None:
            self._child = Child("qwen_vl_safe._cli.bench.worker")
            for step in self._setup:
                self.ask(*step)
        deadline = Deadline(self._patience_s)
        try:
            self._child.send(request, deadline, "measuring")
            reply = self._child.receive(deadline, "measuring")
        except (ChildDiedError, MediaTimeoutError) as error:
            self.close()
            raise _ContenderError(f"it hung or crashed: {error}") from error
        if isinstance(reply, Exception):
            raise _ContenderError(str(reply))
        return reply

    def set_up(self, *request: Any) -> Any:
        """Sends a request now, and again to any process that replaces this one."""
        reply = self.ask(*request)
        self._setup.append(request)
        return reply

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
        self._child = None


def measure(
    workload: Workload,
    threads: int,
    rounds: int,
    only: Sequence[str] | None = None,
    on_step: Callable[[str], object] = lambda _: None,
    bench: type[Bench] = Bench,
) -> Result:
    runner = _Runner(workload, threads, bench)
    try:
        shape, entries = runner.ask("shape"), []
        for name in only or contenders.names_for(workload):
            on_step(f"{workload.name}: checking {name}")
            entries.append(_qualified(runner, name))
        largest_peak = max(entry.peak_bytes or 0 for entry in entries)
        warm = runner.set_up("keep_warm", int(_HEAP_PER_PEAK * largest_peak))
        # What ran just before decides what is in the cache, so no one has a fixed neighbour.
        chance = random.Random(workload.name)
        for number in range(rounds):
            on_step(f"{workload.name}: round {number + 1} of {rounds}")
            running = [entry for entry in entries if not _far_behind(entry, entries)]
            for entry in chance.sample(running, len(running)):
                _time(runner, entry)
        return Result(workload.name, threads, shape, entries, runner.ask("stages"), warm)
    except _ContenderError as error:  # we ourselves cannot load it
        raise DecodeError(f"{workload.name}: {error}") from error
    finally:
        runner.close()


def _qualified(runner: _Runner, name: str) -> Measurement:
    try:
        entry: Measurement = runner.ask("qualify", name)
        if entry.problem is None and name.startswith(("ours", "upstream")):
            entry.peak_bytes, entry.cold_cpu_s = runner.ask("cold_call", name, entry.variant)
    except _ContenderError as error:
        return Measurement(name, str(error))
    return entry


def _far_behind(entry: Measurement, entries: list[Measurement]) -> bool:
    """Whether even its best round is far slower than a rival's usual one."""
    return bool(entry.cpu_s) and any(
        min(entry.cpu_s) > _FAR_BEHIND * other.cpu
        for family in _RIVALS
        for other in entries
        if other.cpu_s and entry.contender.startswith(family) and other.contender.startswith(family)
    )


def _time(runner: _Runner, entry: Measurement) -> None:
    if entry.problem is not None:
        return
    try:
        cpu_s, wall_s = runner.ask("time", entry.contender, entry.variant)
    except _ContenderError as error:
        entry.problem, entry.cpu_s, entry.wall_s = str(error), [], []
    else:
        entry.cpu_s.append(cpu_s)
        entry.wall_s.append(wall_s)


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
    plan: FrameChoice
    threads: int

    def __getitem__(self, _: int) -> Any:
        torch.set_num_threads(self.threads)  # in a worker that exists only to be measured
        process_cache.clear()  # in a real dataset each sample is another file
        call = contenders.variants(self.contender, self.workload, self.plan, self.threads)[""]
        return call(Deadline(_TIMEOUT_S))[0]


def throughputs(workload: Workload, result: Result, cores: int) -> list[Throughput]:
    """Samples a second, for us and for upstream's faster reader.

    Workers and threads go up in powers of two, to twice the cores in all.
    """
    upstream = result.fastest("upstream")
    names = [contenders.OURS]
    if workload.kind == "video":
        names.append(contenders.FAST_UINT8)
    if upstream is not None:
        names.append(upstream.contender)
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
    """Samples a second in the second epoch. The first epoch pays for starting the workers."""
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
