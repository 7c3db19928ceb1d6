"""The loading benchmark: python -m benchmarks.suite [--footage FILE] [--photos DIR]"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks import tables, workloads
from benchmarks.model_inputs import ONE_THREAD, SuiteBench, names_for
from benchmarks.workloads import H264, LISTS, LONG, RANGES, SHORT
from qwen_vl_safe._cli.bench.contenders import FAST, FAST_UINT8, OURS, PLAIN, TOLERANT
from qwen_vl_safe._cli.bench.measure import measure, throughputs
from qwen_vl_safe._cli.bench.results import Run, draw_chart
from qwen_vl_safe._cli.bench.workload import Workload
from qwen_vl_safe._cli.terminal import Progress

LONG_ROUNDS = 3  # one round of the 10-minute clip takes half a minute
# Short rounds are the noisiest, and more of them cost little.
IMAGE_ROUNDS_FACTOR, LIST_ROUNDS_FACTOR = 9, 3
# The first use of the package and of its main backend, after torch is loaded.
IMPORT_PROBE = """
import time, torch
start = time.perf_counter()
from qwen_vl_safe import process_vision_info
import qwen_vl_safe._video.pyav.reader
print(time.perf_counter() - start)
"""


def import_seconds(rounds: int) -> float:
    command = [sys.executable, "-c", IMPORT_PROBE]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(rounds))


def contenders_for(workload: Workload, threads: int, everything: bool) -> list[str]:
    """Unless ``everything``, only those that a target or a table in the docs needs."""
    name, every = workload.name, names_for(workload)
    if threads > 1:
        return [OURS, OURS + ONE_THREAD]
    if name in RANGES:
        return [OURS]
    if everything:  # our decord backend would decode all 15,000 frames of the long clip in order
        return [each for each in every if (name, each) != (LONG, "ours on decord")]
    if name == LONG:
        return [OURS, TOLERANT, "upstream torchcodec"]
    unneeded = {FAST_UINT8, TOLERANT}
    if name in SHORT:  # on a video file, fast mode is the default mode's code
        unneeded |= {FAST} if name == H264[0] else {FAST, PLAIN}
    return [each for each in every if each not in unneeded and not each.startswith("ours on")]


def jobs_for(names: list[str], arguments: argparse.Namespace) -> list[tuple[str, int]]:
    threaded = (*SHORT, *LISTS) if arguments.all else (H264[0], *LISTS)
    paired = [] if arguments.contenders else [name for name in names if name in threaded]
    return [(name, 1) for name in names] + [(name, 2) for name in paired]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--footage", type=Path, help="encode the clips from this video (default: generated)"
    )
    parser.add_argument(
        "--photos", type=Path, help="take the photos from this folder (default: the footage)"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--contenders", default="", help="just those whose name matches this, on one thread"
    )
    parser.add_argument("--only", default="", help="just the workloads whose name matches this")
    parser.add_argument(
        "--all", action="store_true", help="also the other backends and modes, and a DataLoader"
    )
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    os.environ.setdefault("SVT_LOG", "0")
    arguments.output.mkdir(parents=True, exist_ok=True)

    media = workloads.Media(Path("build/bench-media"), arguments.footage, arguments.photos)
    every = media.workloads()
    chosen = {name: workload for name, workload in every.items() if re.search(arguments.only, name)}
    if not chosen:
        parser.error(f"no workload's name matches {arguments.only!r}; they are {list(every)}")
    jobs = jobs_for(list(chosen), arguments)
    run, progress = Run(), Progress(len(jobs), "workloads")
    for done, (name, threads) in enumerate(jobs):
        names = contenders_for(chosen[name], threads, arguments.all or bool(arguments.contenders))
        if not (names := [each for each in names if re.search(arguments.contenders, each)]):
            parser.error(f"no contender on {name!r} matches {arguments.contenders!r}")
        rounds = min(arguments.rounds, LONG_ROUNDS) if name == LONG else arguments.rounds
        if chosen[name].kind == "image":
            rounds *= IMAGE_ROUNDS_FACTOR
        elif name in LISTS and threads > 1:
            rounds *= LIST_ROUNDS_FACTOR
        on_step = partial(progress.show, done)
        run.results.append(measure(chosen[name], threads, rounds, names, on_step, SuiteBench))
        run.save(arguments.output / "results.json")  # an interrupted run keeps what it measured
        if (name, threads) == (H264[1], 1) and arguments.all and not arguments.contenders:
            run.dataloader = throughputs(chosen[name], run.results[-1], run.machine["cores"])
    progress.show(len(jobs))
    run.extras = {
        "footage": arguments.footage.name if arguments.footage else "generated",
        "photos": {name: Path(every[name].part["image"]).name for name in workloads.PHOTO_KINDS},
        "import_s": import_seconds(min(arguments.rounds, 3)),
    }

    run.save(arguments.output / "results.json")
    summary = "\n\n".join(tables.sections(run).values())
    (arguments.output / "results.md").write_text(report := f"{run.markdown()}\n{summary}\n")
    if tables.shown(run) and not arguments.contenders:
        draw_chart(tables.shown(run), arguments.output / "results.png")
    print(f"{report}\nThe results are in {arguments.output}")


if __name__ == "__main__":
    main()
