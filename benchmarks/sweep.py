"""Every public function and command beside its best peer: python -m benchmarks.sweep

Each figure is the median CPU time, children included, of rounds in which the sides take turns, on
one thread with reuse off. A ratio is our time over the fastest peer's, so under 1 is faster.
"""

from __future__ import annotations

import argparse
import os
import re
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import sweep_commands, sweep_functions  # noqa: F401  (they add the rows)
from benchmarks.sweep_cases import WORK, Case
from benchmarks.sweep_inputs import Inputs
from qwen_vl_safe._cli.bench.results import table
from qwen_vl_safe._cli.bench.worker import keep_memory_warm

MEDIA = Path("build/bench-media/sweep")
SETTINGS = {"QWEN_VL_SAFE_THREADS": "1", "QWEN_VL_SAFE_REUSE_BYTES": "0", "OMP_NUM_THREADS": "1"}
HEADING = ("Work: small; large", "Best peer", "Small, ms", "Ratio", "Large, ms", "Ratio")
LEAST_TURN_S = 0.01
OURS = "ours"


class Timing(NamedTuple):
    seconds: float
    peer: str | None = None
    peer_seconds: float = 0.0

    def cells(self) -> tuple[str, str]:
        milliseconds = 1000 * self.seconds
        shown = f"{milliseconds:,.0f}" if milliseconds >= 10 else f"{milliseconds:.2g}"
        return shown, f"{self.seconds / self.peer_seconds:.2f}" if self.peer else ""


def cpu_seconds() -> float:
    """Unlike ``os.times``, this counts the children that have ended to the microsecond."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def turn(call: Callable[[], object]) -> tuple[float, object]:
    """The seconds of one call, and its result."""
    calls, start = 1, cpu_seconds()
    while True:
        for _ in range(calls):
            result = call()
        spent = cpu_seconds() - start
        if spent >= LEAST_TURN_S:
            return spent / calls, result
        calls, start = 4 * calls, cpu_seconds()


def measure(case: Case, budget_s: float) -> Timing:
    """The first round compares the results. It counts only if a call's work is all in a child."""
    sides = {OURS: case.ours, **case.peers}
    first = {name: turn(call) for name, call in sides.items()}
    if case.compare is not None:
        for name in case.peers:
            case.compare(first[OURS][1], first[name][1])
    rounds = []
    if first[OURS][1] is None:
        rounds.append({name: seconds for name, (seconds, _) in first.items()})
    del first
    end = cpu_seconds() + budget_s - sum(sum(each.values()) for each in rounds)
    while not rounds or cpu_seconds() < end:
        rounds.append({name: turn(call)[0] for name, call in sides.items()})
    medians = {name: statistics.median(each[name] for each in rounds) for name in sides}
    if not case.peers:
        return Timing(medians[OURS])
    best = min(case.peers, key=medians.get)
    return Timing(medians[OURS], best, medians[best])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--real", type=Path, nargs="+", default=[], metavar="DIR", help="real images and videos")
    add("--only", default="", metavar="PATTERN", help="the rows whose title matches")
    add("--seconds", type=float, default=0.4, help="CPU time for the rounds of each input")
    arguments = parser.parse_args()
    os.environ.update(SETTINGS)
    warnings.simplefilter("ignore")  # librosa warns of every video
    torch.set_num_threads(1)
    keep_memory_warm(1 << 28)
    MEDIA.mkdir(parents=True, exist_ok=True)
    inputs, rows = Inputs(MEDIA.absolute(), arguments.real), []
    for title, work in WORK.items():
        if re.search(arguments.only, title):
            timings = [measure(work.make(inputs, size), arguments.seconds) for size in work.sizes]
            peers = "; ".join(dict.fromkeys(each.peer or "none" for each in timings))
            cells = [title, peers, *(cell for each in timings for cell in each.cells())]
            rows.append(cells + [""] * (len(HEADING) - len(cells)))
            print(*cells, sep=" | ", file=sys.stderr)
    print(*table(HEADING, rows), sep="\n")


if __name__ == "__main__":
    main()
