"""Runs the contenders in turns, so that a noisy moment falls on all of them alike."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

from qwen_vl_safe._bench import contenders
from qwen_vl_safe._bench.workload import Entry, Result, Workload
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.processes import Child, ChildDiedError
from qwen_vl_safe.errors import DecodeError, MediaTimeoutError
from qwen_vl_safe.options import Options

_LEAST_PATIENCE_S = 120.0


class _ContenderError(Exception):
    """A contender raised, hung or crashed."""


class _Runner:
    def __init__(self, workload: Workload, threads: int) -> None:
        self._start = ("start", workload, threads)
        self._patience_s = max(Options().timeout_s, _LEAST_PATIENCE_S)
        self._child: Child | None = None

    def ask(self, *request: Any) -> Any:
        if self._child is None:
            self._child = Child("qwen_vl_safe._bench.worker")
            self.ask(*self._start)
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
) -> Result:
    runner = _Runner(workload, threads)
    try:
        shape, entries = runner.ask("shape"), []
        for name in only or contenders.names_for(workload):
            on_step(f"{workload.name}: checking {name}")
            entries.append(_qualified(runner, name))
        # What ran just before decides how dear fresh memory is, so no one has a fixed neighbour.
        chance = random.Random(workload.name)
        for number in range(rounds):
            on_step(f"{workload.name}: round {number + 1} of {rounds}")
            for entry in chance.sample(entries, len(entries)):
                _time(runner, entry)
        return Result(workload.name, threads, shape, entries, runner.ask("stages"))
    except _ContenderError as error:  # we ourselves cannot load it
        raise DecodeError(f"{workload.name}: {error}") from error
    finally:
        runner.close()


def _qualified(runner: _Runner, name: str) -> Entry:
    try:
        entry: Entry = runner.ask("qualify", name)
        if entry.problem is None:
            entry.peak_bytes = runner.ask("peak_memory", name, entry.variant)
    except _ContenderError as error:
        return Entry(name, str(error))
    return entry


def _time(runner: _Runner, entry: Entry) -> None:
    if entry.problem is not None:
        return
    try:
        cpu_s, wall_s = runner.ask("time", entry.contender, entry.variant)
    except _ContenderError as error:
        entry.problem, entry.cpu_s, entry.wall_s = str(error), [], []
    else:
        entry.cpu_s.append(cpu_s)
        entry.wall_s.append(wall_s)
