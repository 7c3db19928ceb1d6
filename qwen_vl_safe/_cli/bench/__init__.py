"""Time this package on your own videos, beside the other loaders that are installed."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path

from qwen_vl_safe._cli.terminal import Progress, add_part_flags, part_settings, positive_int
from qwen_vl_safe.errors import BackendUnavailableError, MediaError, RequestError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="video files")
    add("--threads", type=positive_int, default=1, help="threads for each loader (default: 1)")
    add("--rounds", type=positive_int, default=3, help="timed runs of each loader (default: 3)")
    add("--dataloader", action="store_true", help="also measure a DataLoader on the first file")
    add("-o", "--output", type=Path, metavar="DIR", help="write the table, JSON and chart here")
    add_part_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    from qwen_vl_safe._cli.bench.measure import measure, throughputs
    from qwen_vl_safe._cli.bench.results import Run, draw_chart
    from qwen_vl_safe._cli.bench.workload import Workload

    if arguments.output:
        try:
            arguments.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RequestError(f"cannot make {arguments.output}: {error.strerror}") from error
    run, progress = Run(), Progress(len(arguments.files), "files")
    for done, name in enumerate(arguments.files):
        part = {"video": str(Path(name).absolute()), **part_settings(arguments)}
        workload = Workload(Path(name).name, part, arguments.patch_size)
        try:
            on_step = partial(progress.show, done)
            run.results.append(
                measure(workload, arguments.threads, arguments.rounds, None, on_step)
            )
        except MediaError as error:  # the other files are still worth measuring
            print(f"qwen-vl-safe: {error}", file=sys.stderr)
            continue
        if arguments.dataloader and not run.dataloader:
            run.dataloader = throughputs(workload, run.results[-1], run.machine["cores"])
    progress.show(len(arguments.files))
    print(run.markdown())
    if arguments.output and run.results:
        run.save(arguments.output / "results.json")
        (arguments.output / "results.md").write_text(run.markdown())
        try:
            draw_chart(run.results, arguments.output / "results.png")
        except BackendUnavailableError as error:
            print(f"qwen-vl-safe: {error}", file=sys.stderr)
    return 0 if len(run.results) == len(arguments.files) else 1
