"""The check report: a header, findings, and progress marks from which a run can resume."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from qwen_vl_safe._datasets.findings import (
    BatchResult,
    Copy,
    Finding,
    Outcome,
    RecordId,
    Tally,
    Totals,
)
from qwen_vl_safe._ledger import jsonlines
from qwen_vl_safe.errors import RequestError

_MARK_EVERY_S = 0.5
_HISTOGRAMS = ("seconds", "tokens", "lengths", "remarks")
# Older lines lack these.
_ADDED_LATER: dict[str, Any] = {
    "dataset": None,
    "lengths": [],
    "remarks": [],
    "examples": {},
    "unchecked": 0,
    "retried": 0,
    "unread": [],
    "datasets": {},
}


def finding_from(entry: dict[str, Any]) -> Finding:
    entry = _ADDED_LATER | entry
    values = {field.name: entry[field.name] for field in fields(Finding)}
    return Finding(**{**values, "episodes": tuple(values["episodes"])})


def totals_from(entry: dict[str, Any]) -> Totals:
    entry = _ADDED_LATER | entry
    values = {field.name: entry[field.name] for field in fields(Totals)}
    values["datasets"] = {name: Tally(**each) for name, each in dict(values["datasets"]).items()}
    return Totals(**{**values, **{name: Counter(dict(values[name])) for name in _HISTOGRAMS}})


def _outcome_from(row: list[Any]) -> Outcome:
    outcome = Outcome(*row)
    return outcome._replace(copies=[Copy(tuple(at), path) for at, path in outcome.copies])


def _is_same_run(stored: Any, header: dict[str, Any]) -> bool:
    if isinstance(stored, dict) and "fingerprints" not in stored:  # it is older than they are
        header = {**header, "fingerprints": None}
    return bool(_without_nulls(stored) == _without_nulls(header))


def _without_nulls(header: Any) -> Any:
    """Drops unset settings, so that they match a report written before they existed."""
    if not isinstance(header, dict):
        return header
    return {key: _without_nulls(value) for key, value in header.items() if value is not None}


class Report:
    """The report file.

    Opening it resumes an unfinished run that has the same header, and replaces any other report.
    """

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._path, self.resumed = path, Totals()
        self._unmarked, self._marked_at = Totals(), time.monotonic()
        self.postponed: list[RecordId] = []  # by the part of the run that is resumed
        self._outcomes: list[Outcome] = []
        self._unmarked_postponed: list[RecordId] = []
        try:
            keep = self._resumable_bytes(header) if path.exists() else 0
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab")
            self._file.truncate(keep)
        except OSError as error:
            raise RequestError(f"cannot write the report {path}: {error.strerror}") from error
        if not keep:
            self._write({"event": "start", "run": header})
            self._file.flush()

    def _resumable_bytes(self, header: dict[str, Any]) -> int:
        entries, totals, keep = jsonlines.read(self._path), Totals(), 0
        first, _ = next(entries, ({"format": jsonlines.CHECK}, 0))
        if first is None or first["format"] != jsonlines.CHECK:
            raise RequestError(f"{self._path} exists and is not a check report; it is left alone")
        if not _is_same_run(first.get("run"), header):
            return 0
        postponed: list[RecordId] = []
        for entry, offset in entries:
            if entry is None:
                break
            if entry["event"] == "end":
                return 0
            if entry["event"] == "progress" and self._ends_a_line(offset):
                totals.add(totals_from(entry))
                postponed += map(tuple, entry.get("postponed", ()))
                keep = offset
        self.resumed, self.postponed = totals, postponed
        return keep

    def _ends_a_line(self, offset: int) -> bool:
        with self._path.open("rb") as file:
            file.seek(offset - 1)
            return file.read(1) == b"\n"

    def earlier_results(self) -> Iterator[BatchResult]:
        """The findings and outcomes of the run being resumed. Its counts are in ``resumed``."""
        for entry, _ in jsonlines.read(self._path):
            if entry and entry["event"] == "finding":
                yield BatchResult([finding_from(entry)], Totals(), [])
            elif entry and entry.get("outcomes"):
                yield BatchResult([], Totals(), list(map(_outcome_from, entry["outcomes"])))

    def add(self, result: BatchResult) -> None:
        for finding in result.findings:
            self._write({"event": "finding", **asdict(finding)})
        self._unmarked.add(result.totals)
        self._outcomes += result.outcomes
        self._unmarked_postponed += result.postponed
        if time.monotonic() - self._marked_at >= _MARK_EVERY_S:
            self._mark()

    def finish(self, flaws: list[Finding]) -> None:
        self._mark()
        for finding in flaws:  # after the last mark, so that a resumed run cannot repeat them
            self._write({"event": "finding", **asdict(finding)})
        self._write({"event": "end"})
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _mark(self) -> None:
        counts = vars(self._unmarked)
        histograms = {name: sorted(counts[name].items()) for name in _HISTOGRAMS}
        lists = {"outcomes": self._outcomes, "postponed": self._unmarked_postponed}
        tallies = {"datasets": {name: vars(each) for name, each in counts["datasets"].items()}}
        self._write({"event": "progress", **counts, **histograms, **tallies, **lists})
        self._outcomes, self._unmarked_postponed = [], []
        self._file.flush()
        self._unmarked, self._marked_at = Totals(), time.monotonic()

    def _write(self, entry: dict[str, Any]) -> None:
        self._file.write(jsonlines.encode(jsonlines.CHECK, entry))
