"""Draw what the model will see of an image, a video or a record, with sizes, tokens and repairs."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from qwen_vl_safe._cli.dataset_flags import (
    USUAL_PATCH_SIZE,
    add_dataset_flags,
    converter_in,
    root_in,
)
from qwen_vl_safe._cli.terminal import add_part_flags, add_trainer_flags, part_settings
from qwen_vl_safe.errors import RequestError, safe_line

_DATASET_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet", ".yaml", ".yml")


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
        "--record",
        type=int,
        metavar="N",
        help="draw this record of a dataset, counted from 0 through all its files",
    )
    parser.add_argument(
        "--dataset",
        metavar="NAME",
        help="count only within this dataset of a mix, or this file as `check` names it",
    )
    add_dataset_flags(parser)
    add_trainer_flags(parser, "draw what this trainer gives the model (not for ovis or lerobot)")
    add_part_flags(parser)
    parser.set_defaults(patch_size=None)


def execute(arguments: argparse.Namespace) -> int:
    from qwen_vl_safe._check.inputs import inputs_of
    from qwen_vl_safe._check.overview import note_on_patch_size
    from qwen_vl_safe._check.settings import settings_for, trainer_and_inputs
    from qwen_vl_safe._cli.sheets import files_sheet, record_sheet

    output, files, number = arguments.output, arguments.files, arguments.record
    _refuse_to_overwrite(output, [each for each in files if not os.path.isdir(each)])
    trainer, given, _ = trainer_and_inputs(arguments.trainer, files, arguments.config)
    if not trainer.counts_tokens:
        raise RequestError(f"{trainer.title} sizes its media in a way that preview cannot draw")
    if number is not None and number < 0:
        raise RequestError("--record takes a number from 0")
    if number is None and files[0].lower().removesuffix(".gz").endswith(_DATASET_SUFFIXES):
        raise RequestError(f"{files[0]} is a dataset; choose one of its records with --record N")
    settings = settings_for(
        None,
        "load",
        arguments.patch_size or USUAL_PATCH_SIZE,
        trainer,
        arguments.processor,
        None,
        None,
        part_settings(arguments),
    )
    settings = settings.for_showing().as_trainer_loads()
    if number is None:
        sheet, sources = files_sheet(files, settings), files
    else:
        inputs = inputs_of(given, root_in(arguments), converter_in(arguments))
        sheet, sources = record_sheet(inputs, arguments.dataset, number, settings)
    _refuse_to_overwrite(output, sources)
    try:
        sheet.picture.save(output)
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot write {output}: {error}") from error
    print(*sheet.lines, sep="\n")
    if arguments.processor is None and arguments.patch_size is None:
        print(note_on_patch_size(USUAL_PATCH_SIZE))
    print(f"Wrote {safe_line(str(output))}")
    return 1 if sheet.has_error else 0


def _refuse_to_overwrite(output: Path, sources: list[Any]) -> None:
    from qwen_vl_safe._request.parts import unwrap
    from qwen_vl_safe._sources.local import path_of

    for source in map(unwrap, sources):
        if isinstance(source, list):
            _refuse_to_overwrite(output, source)
        if not isinstance(source, str) or not os.path.exists(path := path_of(source)):
            continue
        if output.exists() and output.samefile(path):
            raise RequestError(f"{output} is an input; name another with --output")
        if output.parent.exists() and output.parent.samefile(path):
            raise RequestError(f"{output} would be one of the frames; name another with --output")
