"""Time this package on your own videos, images or folders of frames, beside qwen_vl_utils."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qwen_vl_safe._cli.terminal import Progress, add_part_flags, part_settings, positive_int
from qwen_vl_safe.errors import BackendUnavailableError, MediaError, RequestError

if TYPE_CHECKING:
    from qwen_vl_safe._cli.bench.results import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="videos, images, or folders of frames")
    add("--all", action="store_true", help="also time the other modes, backends and libraries")
    add("--threads", type=positive_int, default=1, help="threads for each loader (default: 1)")
    add("--rounds", type=positive_int, default=3, help="timed runs of each loader (default: 3)")
    add("--dataloader", action="store_true", help="also measure a DataLoader on the first path")
    add("-o", "--output", type=Path, metavar="DIR", help="write the table, JSON and chart here")
    add_part_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    from qwen_vl_safe._cli.bench.contenders import names_for, usual_names_for
    from qwen_vl_safe._cli.bench.measure import measure, throughputs
    from qwen_vl_safe._cli.bench.results import Run
    from qwen_vl_safe._cli.bench.workload import workload_at

    if arguments.output:
        try:
            arguments.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RequestError(f"cannot make {arguments.output}: {error.strerror}") from error
    contenders_for = names_for if arguments.all else usual_names_for
    run, progress = Run(), Progress(len(arguments.paths), "paths")
    for done, path in enumerate(arguments.paths):
        try:
            workload = workload_at(Path(path), part_settings(arguments), arguments.patch_size)
            names, on_step = contenders_for(workload), partial(progress.show, done)
            result = measure(workload, arguments.threads, arguments.rounds, names, on_step)
        except MediaError as error:  # the other paths are still worth measuring
            print(f"qwen-vl-safe: {error}", file=sys.stderr)
            continue
        run.results.append(result)
        if arguments.dataloader and not run.dataloader:
            run.dataloader = throughputs(workload, result, run.machine["cores"])
    progress.show(len(arguments.paths))
    if run.results:
        print(run.markdown())
        _save(run, arguments.output)
    return 0 if len(run.results) == len(arguments.paths) else 1


def _save(run: Run, folder: Path | None) -> None:
    from qwen_vl_safe._cli.bench.results import draw_chart

    if folder is None:
        print("No files were written; --output DIR keeps these tables, their JSON and a chart.")
        return
    tables, figures, chart = (folder / f"results.{suffix}" for suffix in ("md", "json", "png"))
    tables.write_text(run.markdown(), encoding="utf-8")
    run.save(figures)
    written = [tables, figures]
    try:
        draw_chart(run.results, chart)
        written.append(chart)
    except BackendUnavailableError as error:
        print(f"qwen-vl-safe: {error}", file=sys.stderr)
    print(f"Wrote {', '.join(path.name for path in written)} to {folder}")
