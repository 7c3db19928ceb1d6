"""Sum up a training ledger or check reports by cause, and list the records to mend."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from qwen_vl_safe._check.overview import place_of
from qwen_vl_safe._check.report import finding_from, totals_from
from qwen_vl_safe._cli.summary import Causes, problem_line, totals_lines
from qwen_vl_safe._cli.terminal import counted, counted_media
from qwen_vl_safe._datasets.findings import Totals
from qwen_vl_safe._ledger import jsonlines
from qwen_vl_safe.errors import RequestError, safe_line

_HEADINGS = {
    "error": "Errors",
    "refusal": "Refusals",
    "skip": "Skips",
    "repair": "Repairs",
    "repaired": "Repairs",
    "unchecked": "Unchecked",
}
# Before version 3, a line's "dataset" was no name but one of these.
_KINDS_OF_DATASET = {"stream": None, "evaluation": "the evaluation set"}
_MOST_CAUSES, _MOST_PROBLEMS, _LONGEST_LINE = 10, 20, 400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a ledger folder, or report files"
    )
    parser.add_argument(
        "--all", action="store_true", help="list every cause and record, and each worker's loads"
    )


def execute(arguments: argparse.Namespace) -> int:
    tally = _Tally()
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
        print(*_report_lines(tally, arguments.all), sep="\n")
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


class _Problem(NamedTuple):
    record: int  # -1 if it is not known
    place: str
    source: str
    cause: str
    kind: str
    heading: str
    identity: str  # the same for every line about one record, whichever epoch or rank wrote it
    within: str = ""  # what ``record`` counts in, if that is not the one dataset
    may_be_good: bool = False  # a server or a mount was at fault


@dataclass
class _Tally:
    events: Counter[str] = field(default_factory=Counter)
    problems: dict[tuple[str, ...], _Problem] = field(default_factory=dict)
    checked: Totals = field(default_factory=Totals)
    loaded: Counter[tuple[int, int]] = field(default_factory=Counter)  # by rank and worker

    def add(self, entry: dict[str, Any] | None) -> None:
        try:
            event = "unreadable" if entry is None else self._take_in(entry)
        except (KeyError, TypeError, ValueError):  # a field is missing, or of the wrong type
            event = "unreadable"
        self.events[event] += 1

    def _take_in(self, entry: dict[str, Any]) -> str:
        event = str(entry["event"])
        if event == "progress":
            self.checked.add(totals_from(entry))
        elif event == "loaded":
            worker = -1 if entry["worker"] is None else int(entry["worker"])
            self.loaded[int(entry["rank"]), worker] += int(entry["items"])
        elif event == "finding":
            self._keep(_finding_problem(entry))
        elif event in _HEADINGS:
            self._keep(_ledger_problem(entry))
        return event

    def _keep(self, problem: _Problem) -> None:
        key = (problem.heading, problem.identity, problem.source, problem.kind, problem.cause)
        # Of the lines about one fault, the fullest place is kept: only some have the record's id.
        if key not in self.problems or len(problem.place) > len(self.problems[key].place):
            self.problems[key] = problem


def _without_repeats(problems: Collection[_Problem]) -> list[_Problem]:
    """Drops the line that ``run`` wrote for a file, if a skip helper wrote one for its record."""
    numbered = [problem for problem in problems if problem.record >= 0]
    skipped = {problem.source for problem in numbered if problem.heading == "Skips"}
    repaired = {(problem.source, problem.kind) for problem in numbered}
    return numbered + [
        problem
        for problem in problems
        if problem.record < 0
        and problem.source not in skipped
        and (problem.source, problem.kind) not in repaired
    ]


def _report_lines(tally: _Tally, everything: bool) -> Iterator[str]:
    events, problems = tally.events, _without_repeats(tally.problems.values())
    yield from _load_lines(tally, everything)
    if not events["start"] or events["skip"] or events["repair"] or events["refusal"]:
        records = Counter(heading for heading, _ in {(p.heading, p.identity) for p in problems})
        shows_refusals = records["Refusals"] or tally.loaded
        refusals = f"{counted(records['Refusals'], 'refusal')}, " if shows_refusals else ""
        skips, repairs = counted(records["Skips"], "skip"), counted(records["Repairs"], "repair")
        yield f"{refusals}{skips} and {repairs}."
    causes = Causes()
    distinct = {(p.heading, p.identity, p.kind): p for p in problems}.values()
    for cause, count in Counter((p.heading, p.kind, p.cause) for p in distinct).items():
        causes.add(*cause, example="", count=count)
    yield from causes.lines(with_examples=False, most=None if everything else _MOST_CAUSES)
    for title, may_be_good in (("Records to mend", False), ("Records to check again", True)):
        listed = [problem for problem in problems if problem.may_be_good == may_be_good]
        yield from _problem_lines(title, listed, everything)
    if events["start"]:
        yield from totals_lines(tally.checked)
    if events["start"] > events["end"]:
        yield "A check did not finish; run its command again to resume it."
    if count := events["unreadable"]:
        yield f"Left out {counted(count, 'unreadable line')}, such as a killed process can leave."


def _load_lines(tally: _Tally, everything: bool) -> Iterator[str]:
    if tally.loaded:
        where = counted(tally.events["loaded"], "process", "processes")
        yield f"Loaded {counted_media(tally.loaded.total())} in {where}."
        for (rank, worker), items in sorted(tally.loaded.items()) if everything else ():
            yield f"{items:>7,}  rank {rank}, {'main' if worker < 0 else f'worker {worker}'}"
    elif tally.events["run"] and not (tally.events["repair"] or tally.events["refusal"]):
        yield (
            "Nothing was ever loaded through qwen-vl-safe. If the command did read images or "
            "video, no adapter reached its loader: see `qwen-vl-safe doctor`."
        )


def _problem_lines(title: str, problems: list[_Problem], everything: bool) -> Iterator[str]:
    worst_first = sorted(problems, key=lambda problem: (problem.heading == "Repairs", problem))
    shown = worst_first if everything else worst_first[:_MOST_PROBLEMS]
    if shown:
        yield f"\n{title}:"
    for problem in shown:
        line = problem_line(problem.place, problem.source, problem.cause)
        if not everything and len(line) > _LONGEST_LINE:
            line = f"{line[:_LONGEST_LINE]}..."
        yield f"  {line} [{safe_line(problem.kind)}]{safe_line(problem.within)}"
    if len(shown) < len(problems):
        yield f"  and {len(problems) - len(shown):,} more; --all lists them"


def _finding_problem(entry: dict[str, Any]) -> _Problem:
    finding = finding_from(entry)
    texts = (place_of(finding), finding.source or "", finding.detail, finding.kind)
    place, source, cause, kind = map(str, texts)
    heading = _HEADINGS[finding.severity]
    return _Problem(
        int(finding.record),
        place,
        source,
        cause,
        kind,
        heading,
        place,
        may_be_good=heading == "Unchecked",
    )


def _ledger_problem(entry: dict[str, Any]) -> _Problem:
    source, cause, kind = map(str, (entry["source"] or "", entry["cause"], entry["kind"]))
    heading, dataset = _HEADINGS[entry["event"]], entry.get("dataset")
    if entry["record"] is None:
        return _Problem(-1, "", source, cause, kind, heading, source)
    record, record_id = int(entry["record"]), entry["record_id"]
    place = f"record {record}"
    is_stream = bool(entry.get("stream")) or dataset == "stream"
    dataset = _KINDS_OF_DATASET.get(str(dataset), dataset)
    within = f" in {dataset}" if dataset else ""
    if is_stream:
        worker = "" if entry["worker"] is None else f", worker {entry['worker']}"
        stream = f" in the stream of rank {entry['rank']}{worker}"
        # A stream's order may change with each epoch, so any name is better than the position.
        is_named = source and not source.startswith("<")
        identity = f"{record_id or (source if is_named else place + stream)}{within}"
        within += stream.replace(" in", ",", 1) if within else stream
    else:
        # A record is skipped for one file. Another file means another dataset of the same name.
        identity = place + within + (source if heading == "Skips" else "")
    place += f" (id {record_id})" if record_id else ""
    return _Problem(
        record, place, source, cause, kind, heading, identity, within, bool(entry.get("passing"))
    )
