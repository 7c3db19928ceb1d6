"""Sum up a training ledger or check reports by cause, and list the records to mend."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qwen_vl_safe._records import jsonlines
from qwen_vl_safe.errors import RequestError, safe_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a ledger folder, or report files"
    )
    parser.add_argument(
        "--all", action="store_true", help="list every cause and record, and each worker's loads"
    )


def execute(arguments: argparse.Namespace) -> int:
    from qwen_vl_safe.cli.tally import Tally, report_lines

    tally = Tally()
    for path in arguments.paths:
        lines_before = tally.events.total()
        for entry in _entries(path):
            tally.add(entry)
        if tally.events.total() == lines_before:
            print(
                f"{safe_line(str(path))} holds no ledger. SafeDataset and safe_map write one at "
                "the first skip or repair; `qwen-vl-safe run --ledger DIR` always does."
            )
    if tally.events:
        print(*report_lines(tally, arguments.all), sep="\n")
    return 0


def _entries(path: Path) -> Iterator[dict[str, Any] | None]:
    try:
        for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
            if _is_ours(file):
                yield from (entry for entry, _ in jsonlines.read(file))
            elif file == path:
                raise RequestError(f"{path} is neither a ledger nor a check report")
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from error


def _is_ours(file: Path) -> bool:
    with file.open("rb") as opened:
        return b'{"format": "qwen-vl-safe-'.startswith(opened.read(25))
