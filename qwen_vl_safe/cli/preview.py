"""Draw what the model will see of an image or video, with times, sizes, tokens and repairs."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from qwen_vl_safe.cli.arguments import add_part_flags, part_settings
from qwen_vl_safe.errors import RequestError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="a path or URL; several are frames"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("preview.png"),
        help="the picture to write (default: preview.png)",
    )
    add_part_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    from qwen_vl_safe.cli.contact_sheet import preview

    output, files = arguments.output, arguments.files
    if output.exists() and any(os.path.exists(name) and output.samefile(name) for name in files):
        raise RequestError(f"{output} is an input; name another with --output")
    sheet, caption = preview(files, part_settings(arguments), arguments.patch_size)
    try:
        sheet.save(output)
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot write {output}: {error}") from error
    print(*caption, f"Wrote {output}", sep="\n")
    return 0
