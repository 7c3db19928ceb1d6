"""Draw what the model will see of an image, a video or a record, with sizes, tokens and repairs."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from qwen_vl_safe._cli.terminal import add_part_flags, add_trainer_flags, part_settings
from qwen_vl_safe.errors import RequestError, safe_line

_DATASET_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="an image or video, the frames of one video, or with --record a dataset",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("preview.png"),
        help="the picture to write (default: preview.png)",
    )
    parser.add_argument(
        "--record", type=int, metavar="N", help="draw this record of a dataset, counted from 0"
    )
    parser.add_argument(
        "--root", type=Path, metavar="DIR", help="the folder that the record's paths start from"
    )
    add_trainer_flags(parser, "draw what this trainer gives the model (not for ovis or lerobot)")
    add_part_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    from qwen_vl_safe._check.settings import settings_for, trainer_and_inputs
    from qwen_vl_safe._cli.sheets import files_sheet, record_sheet
    from qwen_vl_safe.options import Options

    output, files, number = arguments.output, arguments.files, arguments.record
    _refuse_to_overwrite(output, files)
    trainer, paths = trainer_and_inputs(arguments.host, files, arguments.config)
    if not trainer.counts_tokens:
        raise RequestError(f"{trainer.title} sizes its media in a way that preview cannot draw")
    if number is not None and (len(paths) > 1 or number < 0):
        raise RequestError("--record takes one dataset, and a number from 0")
    if number is None and files[0].lower().removesuffix(".gz").endswith(_DATASET_SUFFIXES):
        raise RequestError(f"{files[0]} is a dataset; choose one of its records with --record N")
    settings = settings_for(
        replace(Options(), dtype="uint8"),
        "load",
        arguments.patch_size,
        trainer,
        arguments.processor,
        None,
        None,
        part_settings(arguments),
    ).as_trainer_loads()
    if number is None:
        sheet = files_sheet(files, settings)
    else:
        sheet, sources = record_sheet(paths[0], number, arguments.root, settings)
        _refuse_to_overwrite(output, sources)
    try:
        sheet.picture.save(output)
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot write {output}: {error}") from error
    print(*sheet.lines, f"Wrote {safe_line(str(output))}", sep="\n")
    return 1 if sheet.has_error else 0


def _refuse_to_overwrite(output: Path, sources: list[Any]) -> None:
    from qwen_vl_safe._request.parts import unwrap

    for source in map(unwrap, sources) if output.exists() else ():
        if isinstance(source, list):
            _refuse_to_overwrite(output, source)
        elif isinstance(source, str) and os.path.exists(source) and output.samefile(source):
            raise RequestError(f"{output} is an input; name another with --output")
