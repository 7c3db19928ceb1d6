"""Sum up a training ledger or check reports by cause, and list the records to mend."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qwen_vl_safe._records import jsonlines
from qwen_vl_safe.errors import RequestError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a ledger folder, or report files"
    )


def execute(arguments: argparse.Namespace) -> int:
    from qwen_vl_safe.check.findings import Totals
    from qwen_vl_safe.check.report import finding_from, totals_from
    from qwen_vl_safe.cli.summary import Causes, finding_line, totals_lines

    causes, totals = Causes(), Totals()
    events: Counter[str] = Counter()
    to_mend: Counter[tuple[int, str]] = Counter()
    for entry in _entries(arguments.paths):
        event = "torn" if entry is None else entry["event"]
        events[event] += 1
        if entry is None:
            continue
        if event == "progress":
            totals.add(totals_from(entry))
        elif event == "finding":
            finding = finding_from(entry)
            causes.add_finding(finding)
            to_mend[finding.record, f"{finding_line(finding)} [{finding.kind}]"] += 1
        elif entry["format"] == jsonlines.LEDGER:
            line = _ledger_line(entry)
            causes.add(
                "Skips" if event == "skip" else "Repairs", entry["kind"], entry["cause"], line
            )
            to_mend[entry["record"], line] += 1
    if not events["start"]:
        print(f"{events['skip']:,} skips and {events['repair']:,} repairs.")
    print(*causes.lines(with_examples=False), sep="\n")
    if to_mend:
        print("\nRecords to mend:")
    for (_, line), count in sorted(to_mend.items()):
        print(f"  {line}" + (f" ({count} times)" if count > 1 else ""))
    if events["start"]:
        print(*totals_lines(totals), sep="\n")
    if events["start"] > events["end"]:
        print("A check did not finish; run its command again to resume it.")
    if events["torn"]:
        print(
            f"{events['torn']} unreadable lines were left out, as a killed writer can leave them."
        )
    return 0


def _entries(paths: list[Path]) -> Iterator[dict[str, Any] | None]:
    for path in paths:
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


def _ledger_line(entry: dict[str, Any]) -> str:
    place = f"record {entry['record']}" + (
        f" (id {entry['record_id']})" if entry["record_id"] else ""
    )
    return ": ".join(filter(None, (place, entry["source"], entry["cause"]))) + f" [{entry['kind']}]"
