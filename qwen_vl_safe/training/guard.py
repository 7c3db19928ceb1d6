"""Runs one record's loading: what may be caught, the failure budget and the ledger entries."""

from __future__ import annotations

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from qwen_vl_safe._engine import scope
from qwen_vl_safe._records.causes import cause_group
from qwen_vl_safe._records.ledger import Ledger, prepare_folder
from qwen_vl_safe._sources.describe import describe
from qwen_vl_safe.errors import (
    MediaError,
    RequestError,
    TooManyFailuresError,
    VisionError,
    cause_of,
    source_of,
    summary_of,
)
from qwen_vl_safe.repairs import Repair

_Sample = TypeVar("_Sample")
Catch = type[BaseException] | Iterable[type[BaseException]]

_LEAST_FAILURES_TO_STOP = 20
_FAILING_REPAIRS = ("placeholder", "dropped")
_MOST_CAUSES_KEPT, _MOST_CAUSES_SHOWN, _LONGEST_CAUSE = 1000, 5, 1000
_logger = logging.getLogger("qwen_vl_safe")


@dataclass
class _Tally:
    """One process's counts."""

    ledger: Ledger | None
    pid: int = field(default_factory=os.getpid)
    lock: threading.Lock = field(default_factory=threading.Lock)
    attempts: int = 0
    failures: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)


class Guard:
    def __init__(
        self, ledger: str | os.PathLike[str] | None, max_failure_rate: float, catch: Catch
    ) -> None:
        if not (isinstance(max_failure_rate, Real) and 0 <= float(max_failure_rate) <= 1):
            raise RequestError(f"max_failure_rate must be from 0 to 1, not {max_failure_rate!r}")
        extra: tuple[Any, ...] = tuple(catch) if isinstance(catch, Iterable) else (catch,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in extra):
            raise RequestError(f"catch must hold exception classes, not {catch!r}")
        self._catch: tuple[type[Exception], ...] = (MediaError, OSError, *extra)
        self._rate: float = max_failure_rate
        self._folder: Path | None = None if ledger is None else prepare_folder(ledger)
        self._counts: _Tally | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_counts": None}

    @property
    def _tally(self) -> _Tally:
        if self._counts is None or self._counts.pid != os.getpid():
            self._counts = _Tally(Ledger(self._folder) if self._folder else None)
        return self._counts

    def attempt(
        self, load: Callable[[], _Sample], record: int, record_id: object = None
    ) -> list[_Sample]:
        """The sample in a list, or an empty list if the record is bad."""
        repairs: list[Repair] = []
        identity = {"record": record, "record_id": None if record_id is None else str(record_id)}
        try:
            with scope.listening(repairs.append):
                sample = load()
        except self._catch as error:
            if isinstance(error, VisionError) and not isinstance(error, MediaError):
                raise
            kind, source, cause = type(error).__name__, *_source_and_cause(error)
            _logger.warning(
                "skipped record %d: %s: %s%s", record, kind, f"{source}: " if source else "", cause
            )
            self._write("skip", identity, kind, source, cause, 1.0)
            self._count(record, (kind, source, cause), error)
            return []
        for repair in repairs:
            self._write("repair", identity, repair.kind, repair.source, repair.detail, repair.lost)
        failures = ((r.kind, r.source, r.detail) for r in repairs if r.kind in _FAILING_REPAIRS)
        self._count(record, next(failures, None))
        return [sample]

    def give_up(self, reason: str) -> TooManyFailuresError:
        tally = self._tally
        causes = "".join(
            f"\n  {count} x {cause} (such as {tally.examples[cause]})"
            for cause, count in tally.causes.most_common(_MOST_CAUSES_SHOWN)
        )
        where = f"\nAll are listed by: qwen-vl-safe report {self._folder}" if self._folder else ""
        return TooManyFailuresError(f"{reason}. The main causes:{causes}{where}")

    def _write(
        self,
        event: str,
        identity: dict[str, Any],
        kind: str,
        source: str | None,
        cause: str,
        lost: float,
    ) -> None:
        if (ledger := self._tally.ledger) is not None:
            ledger.write(event=event, **identity, kind=kind, source=source, cause=cause, lost=lost)

    def _count(
        self,
        record: int,
        failure: tuple[str, str | None, str] | None,
        error: Exception | None = None,
    ) -> None:
        tally = self._tally
        with tally.lock:
            tally.attempts += 1
            if failure is None:
                return
            kind, source, cause = failure
            tally.failures += 1
            group = cause_group(kind, cause) if len(tally.causes) < _MOST_CAUSES_KEPT else kind
            tally.causes[group] += 1
            tally.examples.setdefault(group, f"record {record}" + (f", {source}" if source else ""))
            if (
                tally.failures >= _LEAST_FAILURES_TO_STOP
                and tally.failures > self._rate * tally.attempts
            ):
                raise self.give_up(
                    f"{tally.failures} of {tally.attempts} records failed in this process, "
                    f"which is past max_failure_rate ({self._rate:g})"
                ) from error


def _source_and_cause(error: Exception) -> tuple[str | None, str]:
    source, cause = source_of(error), cause_of(error)
    # A bare assert says nothing, but it may have been raised while handling the real error.
    if not isinstance(error, MediaError) and (earlier := error.__cause__ or error.__context__):
        source, cause = source or source_of(earlier), f"{cause} (after {summary_of(earlier)})"
    if source is not None and not isinstance(error, MediaError):
        source = describe(source)
    return source, " ".join(cause.split())[:_LONGEST_CAUSE]
