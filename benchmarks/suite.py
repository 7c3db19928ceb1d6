"""The loading benchmark: python -m benchmarks.suite [--footage FILE]"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks import targets, workloads
from qwen_vl_safe._bench import chart, dataloader
from qwen_vl_safe._bench.contenders import FAST, FLOOR, ONE_THREAD, OURS, names_for
from qwen_vl_safe._bench.measure import measure
from qwen_vl_safe._bench.results import Run, table
from qwen_vl_safe.cli.progress import Progress

LONG_ROUNDS = 3  # one round of the 10-minute clip takes minutes
# The first use of the package and of its main backend, after torch is loaded.
IMPORT_PROBE = """
import time, torch
start = time.perf_counter()
from qwen_vl_safe import process_vision_info
import qwen_vl_safe._video.backends.pyav.reader
print(time.perf_counter() - start)
"""


def import_seconds(rounds: int) -> float:
    command = [sys.executable, "-c", IMPORT_PROBE]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(rounds))


def contenders_for(name: str, workload, threads: int) -> list[str]:
    every = names_for(workload)
    if name in workloads.RANGES:
        return [OURS, FAST, FLOOR]
    if threads > 1:
        paired = [each for each in every if each in (OURS, FLOOR)]
        upstream = [each for each in every if each in ("upstream", "upstream torchcodec")]
        return paired + [each + ONE_THREAD for each in paired] + upstream
    # Our decord backend decodes all 15,000 frames in order, which would take minutes to time.
    return [each for each in every if (name, each) != (workloads.LONG, "ours on decord")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--footage", type=Path, help="encode the clips from this video (default: generated)"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--contenders", default="", help="just those whose name matches this, on one thread"
    )
    parser.add_argument("--only", default="", help="just the workloads whose name matches this")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    os.environ.setdefault("SVT_LOG", "0")
    arguments.output.mkdir(parents=True, exist_ok=True)

    every = workloads.Media(Path("build/bench-media"), arguments.footage).workloads()
    chosen = {name: workload for name, workload in every.items() if re.search(arguments.only, name)}
    if not chosen:
        parser.error(f"no workload's name matches {arguments.only!r}; they are {list(every)}")
    jobs = [(name, 1) for name in chosen] + [
        (name, 2) for name in chosen if name in workloads.THREADED and not arguments.contenders
    ]
    run, progress = Run(), Progress(len(jobs), "workloads")
    for done, (name, threads) in enumerate(jobs):
        names = contenders_for(name, chosen[name], threads)
        if not (names := [each for each in names if re.search(arguments.contenders, each)]):
            parser.error(f"no contender on {name!r} matches {arguments.contenders!r}")
        rounds = min(arguments.rounds, LONG_ROUNDS) if name == workloads.LONG else arguments.rounds
        on_step = partial(progress.show, done)
        run.results.append(measure(chosen[name], threads, rounds, names, on_step))
        run.save(arguments.output / "results.json")  # an interrupted run keeps what it measured
        if (name, threads) == (workloads.H264[1], 1) and not arguments.contenders:
            run.dataloader = dataloader.throughputs(
                chosen[name], run.results[-1], run.machine["cores"]
            )
    progress.show(len(jobs))
    run.extras = {
        "footage": arguments.footage.name if arguments.footage else "generated",
        "import_s": import_seconds(arguments.rounds),
    }

    verdicts = "\n".join(table(("Work", "Target", "Measured", "Met"), list(targets.rows(run))))
    run.save(arguments.output / "results.json")
    (arguments.output / "results.md").write_text(report := f"{verdicts}\n\n{run.markdown()}")
    charted = [
        each for each in run.results if each.threads == 1 and each.workload not in workloads.RANGES
    ]
    if charted and not arguments.contenders:
        chart.draw(charted, arguments.output / "results.png")
    print(f"{report}\nThe results are in {arguments.output}")


if __name__ == "__main__":
    main()
