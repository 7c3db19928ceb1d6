"""Check that every image and video of a dataset loads, before training starts."""

from __future__ import annotations

import argparse
import os

from qwen_vl_safe._cli.dataset_flags import (
    USUAL_PATCH_SIZE,
    add_dataset_flags,
    converter_in,
    root_in,
)
from qwen_vl_safe._cli.terminal import (
    Progress,
    add_part_flags,
    add_trainer_flags,
    part_settings,
    positive_int,
)
from qwen_vl_safe.errors import safe_line

_DEPTHS = {
    "quick": "read only the headers, which misses most damage",
    "full": "decode every frame, and not only those that training samples",
}


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 0 to N - 1, not {text!r}")
    return int(index), int(count)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a JSON, JSON Lines, CSV or Parquet file, a folder of such shards, a pattern, a mix, "
        "a LeRobot folder, a folder of media, or LLaMA-Factory's training YAML",
    )
    add_trainer_flags(parser, "judge each record as this trainer would by itself, without `run`")
    add_dataset_flags(parser)
    add(
        "--html",
        metavar="PAGE",
        help="write a page that shows the datasets, the findings and what the model will learn",
    )
    add(
        "--report",
        metavar="FILE",
        help="write the findings to this file; if it holds an unfinished check, resume that",
    )
    add(
        "--write-clean",
        metavar="FILE",
        help="copy the usable records to this file, or with several to this folder or mix",
    )
    add(
        "--write-repaired",
        metavar="DIR",
        help="write repaired copies of damaged media to this folder",
    )
    add(
        "--max-tokens",
        type=positive_int,
        metavar="N",
        help="count a record of more than N tokens as unusable, even if ChatDataset's max_tokens "
        "would shrink it (needs --processor)",
    )
    add(
        "--lengths",
        metavar="FILE",
        help="write each record's number of tokens to this file (needs --processor)",
    )
    depth = parser.add_mutually_exclusive_group()
    for name, text in _DEPTHS.items():
        depth.add_argument(f"--{name}", dest="depth", action="store_const", const=name, help=text)
    add(
        "--shard",
        type=_shard,
        default=(0, 1),
        metavar="I/N",
        help="check only part I of N, counted from 0: the records I, I + N, I + 2N and so on",
    )
    add(
        "--workers",
        type=positive_int,
        help="how many processes to use (default: one for each core)",
    )
    add(
        "--ray",
        nargs="?",
        const=True,
        default=False,
        metavar="ADDRESS",
        help="run on a Ray cluster (default: the one that Ray finds, or a new local one)",
    )
    add_part_flags(parser)
    parser.set_defaults(patch_size=None)


def execute(arguments: argparse.Namespace) -> int:
    from qwen_vl_safe._check.inputs import inputs_of
    from qwen_vl_safe._check.overview import (
        advice,
        cells_of,
        dataset_rows,
        headings,
        note_on_patch_size,
    )
    from qwen_vl_safe._check.run import CheckRun, Outputs
    from qwen_vl_safe._check.settings import settings_for, trainer_and_inputs
    from qwen_vl_safe._cli.summary import Causes, table_lines, totals_lines
    from qwen_vl_safe._datasets.findings import UNREAD_REST

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    trainer, given, configs = trainer_and_inputs(
        arguments.trainer, arguments.paths, arguments.config
    )
    settings = settings_for(
        None,
        arguments.depth or "load",
        arguments.patch_size or USUAL_PATCH_SIZE,
        trainer,
        arguments.processor,
        arguments.max_tokens,
        arguments.write_repaired,
        part_settings(arguments),
    )
    inputs = inputs_of(given, root_in(arguments), converter_in(arguments), configs)
    files = Outputs(arguments.report, arguments.write_clean, arguments.lengths, arguments.html)
    run = CheckRun(inputs, settings, files, arguments.shard)
    progress, causes = Progress(run.record_count(), "records"), Causes()
    for finding in run.findings(
        arguments.workers,
        arguments.ray,
        lambda totals: progress.show(totals.records, f"{totals.unusable:,} unusable"),
    ):
        causes.add_finding(finding)
    rows = dataset_rows(inputs, run.totals)
    table = [headings(settings), *(cells_of(row, settings) for row in rows)]
    print(*causes.lines(with_examples=True), *table_lines(table), sep="\n")
    columns_shown = {column for row in rows for column in row.tally.unread}
    print(*totals_lines(run.totals, list(advice(rows, run.totals)), columns_shown), sep="\n")
    if trainer.name is not None:
        print(safe_line(trainer.basis()))
    if run.totals.tokens and arguments.processor is None:
        counted_at = f"Tokens were counted at patch size {arguments.patch_size}."
        print(counted_at if arguments.patch_size else note_on_patch_size(USUAL_PATCH_SIZE))
    for flaw in run.flaws:
        if flaw.kind == UNREAD_REST:
            source = safe_line(str(flaw.source))
            print(f"The rest of {source} cannot be read, so no copy or lengths are written.")
    kept = "usable and unchecked" if run.totals.unchecked else "usable"
    if run.clean_copy is not None:
        print(f"The {kept} records are in {safe_line(str(run.clean_copy))}.")
        if trainer.name is None and (note := run.note_on_roots()):
            print(safe_line(note))
    if arguments.html is not None:
        print(f"The page is {safe_line(arguments.html)}.")
    return 1 if run.totals.unusable or run.totals.unchecked or run.flaws else 0
