"""Draw what the model will see of an image or video, with times, sizes, tokens and repairs."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from qwen_vl_safe._cli.terminal import add_part_flags, part_settings
from qwen_vl_safe.errors import RequestError, safe_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a path or URL; several are frames; or a dataset"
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
    add_part_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    from qwen_vl_safe._cli.sheets import preview, preview_record

    output, files, number = arguments.output, arguments.files, arguments.record
    settings, is_usable = part_settings(arguments), True
    _refuse_to_overwrite(output, files)
    if number is None:
        sheet = preview(files, settings, arguments.patch_size)
    elif len(files) > 1 or number < 0:
        raise RequestError("--record takes one dataset, and a number from 0")
    else:
        sheet, sources, is_usable = preview_record(
            Path(files[0]), number, arguments.root, settings, arguments.patch_size
        )
        _refuse_to_overwrite(output, sources)
    try:
        sheet.picture.save(output)
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot write {output}: {error}") from error
    print(*sheet.lines, f"Wrote {safe_line(str(output))}", sep="\n")
    return 0 if is_usable else 1


def _refuse_to_overwrite(output: Path, sources: list[Any]) -> None:
    from qwen_vl_safe._request.parts import unwrap

    for source in map(unwrap, sources) if output.exists() else ():
        if isinstance(source, list):
            _refuse_to_overwrite(output, source)
        elif isinstance(source, str) and os.path.exists(source) and output.samefile(source):
            raise RequestError(f"{output} is an input; name another with --output")
