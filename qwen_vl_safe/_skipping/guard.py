"""Runs one record's loading: what may be caught, when to stop, and the ledger entries."""

from __future__ import annotations

import logging
import math
import os
import random
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from qwen_vl_safe._ledger.ledger import Ledger, cause_group, prepare_folder
from qwen_vl_safe._loader import nesting
from qwen_vl_safe._loader.nesting import Heard, OpenRecord
from qwen_vl_safe._skipping.copies import snapshot
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe.errors import (
    MediaError,
    RequestError,
    TooManyFailuresError,
    VisionError,
    cause_of,
    earlier_error,
    is_machine_fault,
    is_passing,
    safe_line,
    source_of,
    summary_of,
    without_secrets,
)

_Record = TypeVar("_Record")
_Sample = TypeVar("_Sample")
Catch = type[BaseException] | Iterable[type[BaseException]]

_FAILING_REPAIRS = ("placeholder", "dropped")
_MOST_CAUSES_KEPT, _MOST_CAUSES_SHOWN, _LONGEST_CAUSE = 1000, 5, 1000
# Several, since some records need no mount, and one may fail by chance.
_CANARIES, _DEAD_CANARIES_TO_STOP = 16, 4
_LEAST_FAILURES_TO_STOP = 20
# Chance reaches this much evidence about once in e**14, a million, tries. That leaves room for
# many workers, each of which looks after every failure.
_CONVINCING = 14.0
_RECENT_ATTEMPTS, _FAILURES_IN_A_BURST, _FAILURES_BETWEEN_ALARMS = 128, 32, 64
_SKIPS_THAT_START_A_STRETCH = 3
_logger = logging.getLogger("qwen_vl_safe")


class _Failure(NamedTuple):
    kind: str
    source: str | None
    cause: str
    passing: bool = False  # a busy server or a failed read, so the record may well be good


class _Canary(NamedTuple):
    """A record that once loaded. If it now fails too, the storage is at fault and not the data."""

    load: Callable[[Any], object]
    record: Any
    position: int


@dataclass(frozen=True)
class Success(Generic[_Sample]):
    sample: _Sample  # in a box, since it may be None


@dataclass
class _Tally:
    """One process's state."""

    ledger: Ledger | None
    budget: Budget
    pid: int = field(default_factory=os.getpid)
    lock: threading.Lock = field(default_factory=threading.Lock)
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    canaries: dict[int, _Canary] = field(default_factory=dict)
    chooser: random.Random = field(default_factory=lambda: random.Random(0))

    def canary_slot(self) -> int | None:
        """Where to keep the next record as a canary, if at all.

        Every record has an equal chance.
        """
        if len(self.canaries) < _CANARIES:
            return len(self.canaries)
        slot = self.chooser.randrange(self.budget.attempts + 1)
        return slot if slot < _CANARIES else None


class Guard:
    """A skip helper's settings. A copy, a pickle or a fork starts its counts afresh."""

    _dataset: str | None = None  # its name in the ledger; older pickles lack it

    def __init__(
        self,
        ledger: str | os.PathLike[str] | None,
        max_failure_rate: float,
        catch: Catch,
        dataset: str | None = None,
    ) -> None:
        if not (isinstance(max_failure_rate, Real) and 0 <= float(max_failure_rate) <= 1):
            raise RequestError(f"max_failure_rate must be from 0 to 1, not {max_failure_rate!r}")
        extra: tuple[Any, ...] = tuple(catch) if isinstance(catch, Iterable) else (catch,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in extra):
            raise RequestError(f"catch must hold exception classes, not {catch!r}")
        self._catch: tuple[type[Exception], ...] = (MediaError, OSError, *extra)
        self._rate: float = max_failure_rate
        self._folder: Path | None = None if ledger is None else prepare_folder(ledger)
        self._dataset = dataset
        self._counts: _Tally | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_counts": None}

    @property
    def _tally(self) -> _Tally:
        if self._counts is None or self._counts.pid != os.getpid():
            ledger = Ledger(self._folder) if self._folder else None
            self._counts = _Tally(ledger, Budget(self._rate))
        return self._counts

    def attempt(
        self,
        load: Callable[[_Record], _Sample],
        record: _Record,
        position: int,
        record_id: object = None,
        dataset_size: int = 0,
        is_stand_in: bool = False,
    ) -> Success[_Sample] | None:
        """The sample, or None if the record is bad. ``dataset_size`` is 0 for a stream."""
        tally = self._tally
        slot = tally.canary_slot()
        untouched = None if slot is None else snapshot(record)  # ``load`` may change it
        outcome, opened = self.try_unreported(load, record)
        failure = self.report(outcome, opened, position, record_id)
        error = None if isinstance(outcome, Success) else outcome
        with tally.lock:
            tally.budget.count(failure is not None)
            if dataset_size and not is_stand_in:
                tally.budget.follow_stretch(error is not None)
            if failure is None and slot is not None:
                tally.canaries[slot] = _Canary(load, untouched, position)
        if failure and (reason := self._reason_to_stop(failure, position, dataset_size)):
            raise self.give_up(reason) from _if_fit_to_show(error)
        if isinstance(outcome, Success):
            return outcome
        del outcome, error  # their traceback leads back here, and would pin what was half loaded
        return None

    def count_success(
        self, load: Callable[[_Record], object], record: _Record, position: int
    ) -> None:
        """Counts a record that loaded as part of a batch. ``load`` would load it alone."""
        tally = self._tally
        with tally.lock:
            if (slot := tally.canary_slot()) is not None:
                tally.canaries[slot] = _Canary(load, record, position)
            tally.budget.count(False)
            tally.budget.follow_stretch(False)

    def give_up(self, reason: str) -> TooManyFailuresError:
        tally = self._tally
        with tally.lock:
            causes = "".join(
                "\n" + safe_line(f"  {count} x {cause} (such as {tally.examples[cause]})")
                for cause, count in tally.causes.most_common(_MOST_CAUSES_SHOWN)
            )
        where = f"\nAll are listed by: qwen-vl-safe report {self._folder}" if self._folder else ""
        return TooManyFailuresError(f"{reason}. The main causes:{causes}{where}")

    def blames_the_record(self, error: Exception) -> bool:
        is_setup = isinstance(error, VisionError) and not isinstance(error, MediaError)
        return isinstance(error, self._catch) and not (is_setup or is_machine_fault(error))

    def try_unreported(
        self, load: Callable[[_Record], _Sample], record: _Record
    ) -> tuple[Success[_Sample] | Exception, OpenRecord]:
        """The sample, or the error that blames the record; and the repairs that were made."""
        with nesting.loading_record() as opened:
            try:
                return Success(load(record)), opened
            except Exception as error:
                if not self.blames_the_record(error):
                    raise
                return error, opened

    def report(
        self,
        outcome: Success[Any] | Exception,
        opened: OpenRecord,
        position: int,
        record_id: object,
    ) -> _Failure | None:
        """Tells the log, the ledger and any helper around this one, and gives the failure."""
        skipped = isinstance(outcome, Exception)
        # A skipped record's own repairs are of no use to anyone.
        heard = [each for each in opened.heard if not (skipped and each.is_own)]
        for each in heard:
            if self._folder not in each.written_to:
                self._write_repair(each, position, record_id)
        if opened.outer is not None:
            opened.outer.heard += [
                each._replace(written_to=(*each.written_to, self._folder)) for each in heard
            ]
        if not isinstance(outcome, Exception):
            return _first_failure(heard)
        failure = _failure_of(outcome)
        _logger.warning("skipped record %d: %s", position, _in_words(failure))
        self._write("skip", position, record_id, failure, 1.0)
        return failure

    def _write_repair(self, heard: Heard, position: int | None, record_id: object) -> None:
        if not heard.is_own:
            position = record_id = None
        self._write("repair", position, record_id, _described(heard), heard.repair.lost)

    def _write(
        self, event: str, position: int | None, record_id: object, what: _Failure, lost: float
    ) -> None:
        if (ledger := self._tally.ledger) is not None:
            identity = {"record": position, "record_id": _id_without_secrets(record_id)}
            fault = {"kind": what.kind, "source": what.source, "cause": what.cause, "lost": lost}
            optional = {"dataset": self._dataset, "passing": what.passing}
            given = {name: value for name, value in optional.items() if value}
            ledger.write(event=event, **identity, **fault, **given)

    def _reason_to_stop(self, failure: _Failure, position: int, dataset_size: int) -> str | None:
        tally, (kind, source, cause, _) = self._tally, failure
        with tally.lock:
            group = cause_group(kind, cause) if len(tally.causes) < _MOST_CAUSES_KEPT else kind
            tally.causes[group] += 1
            tally.examples.setdefault(group, f"record {position}{f', {source}' if source else ''}")
            if tally.budget.is_spent(dataset_size):
                return (
                    f"{tally.budget.failures} of {tally.budget.attempts} records failed in this "
                    f"process, which is above max_failure_rate ({self._rate:g})"
                )
            canaries = list(tally.canaries.values()) if tally.budget.take_alarm() else []
        dead = 0
        for canary in canaries:
            if (relapse := self._retry(canary)) is not None:
                dead += 1
                if dead == min(_DEAD_CANARIES_TO_STOP, len(canaries)):
                    return (
                        "records that loaded earlier now fail, so a mount or a server seems to be "
                        f"lost (record {canary.position}: {_in_words(relapse)})"
                    )
        return None

    def _retry(self, canary: _Canary) -> _Failure | None:
        """Loads a canary again. It is not counted or written down, since no model gets it."""
        try:
            outcome, opened = self.try_unreported(canary.load, snapshot(canary.record))
        except Exception as error:  # it loaded once, so it may be of a kind that loads only once
            if isinstance(error, VisionError) or is_machine_fault(error):
                raise
            _logger.warning("cannot try record %d again: %s", canary.position, summary_of(error))
            return None
        return (
            _failure_of(outcome) if isinstance(outcome, Exception) else _first_failure(opened.heard)
        )


def counts_as_failure(heard: Heard) -> bool:
    return heard.repair.kind in _FAILING_REPAIRS


def _first_failure(heard: Iterable[Heard]) -> _Failure | None:
    return next(map(_described, filter(counts_as_failure, heard)), None)


def _described(heard: Heard) -> _Failure:
    return _Failure(heard.repair.kind, heard.repair.source, without_secrets(heard.repair.detail))


def _failure_of(error: Exception) -> _Failure:
    source, cause = source_of(error), without_secrets(cause_of(error))
    if not isinstance(error, MediaError):
        # A bare assert says nothing, but it may have been raised while handling the real error.
        if earlier := earlier_error(error) or error.__context__:
            source = source or source_of(earlier)
            if str(earlier) != str(error):
                cause = f"{cause} (after {summary_of(earlier)})"
        source = None if source is None else describe(source)
    cause = " ".join(cause.split())[:_LONGEST_CAUSE]
    return _Failure(type(error).__name__, source, cause, is_passing(error))


def _in_words(failure: _Failure) -> str:
    return ": ".join(safe_line(words) for words in failure[:3] if words)


def _id_without_secrets(record_id: object) -> str | None:
    if record_id is None:
        return None
    text = str(record_id)
    return describe(text) if "://" in text else without_secrets(text)


def _if_fit_to_show(error: Exception | None) -> Exception | None:
    """The error, if its text is safe to show.

    A traceback prints a cause as it stands, with any secrets and escape codes.
    """
    if error is None:
        return None
    lines = "".join(traceback.format_exception(error)).split("\n")
    is_clean = "\n" not in str(error) and all(safe_line(line) == line for line in lines)
    return error if is_clean else None


def is_above_rate(failures: int, attempts: int, rate: float) -> bool:
    """Whether so many failures are convincing evidence that their true rate is above ``rate``."""
    if failures < _LEAST_FAILURES_TO_STOP or failures <= rate * attempts:
        return False
    if rate == 0:
        return True
    # The log of how much likelier the counts are at the rate seen than at the rate allowed.
    counts = ((failures, rate), (attempts - failures, 1 - rate))
    evidence = sum(seen * math.log(seen / (attempts * share)) for seen, share in counts if seen)
    return evidence > _CONVINCING


class Budget:
    """One process's attempts and failures."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self.attempts = self.failures = 0
        self._recent: deque[bool] = deque(maxlen=_RECENT_ATTEMPTS)
        self._next_alarm_at = 0  # a number of failures
        self._skips_in_a_row = self._skips_in_stretches = 0

    def count(self, failed: bool) -> None:
        self.attempts += 1
        self.failures += failed
        self._recent.append(failed)

    def follow_stretch(self, skipped: bool) -> None:
        """Tracks runs of bad neighbours. Call it for requested records, and not for stand-ins."""
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        self._skips_in_stretches += self._skips_in_a_row > _SKIPS_THAT_START_A_STRETCH

    def is_spent(self, dataset_size: int = 0) -> bool:
        """A stretch of bad neighbours says little about the rest of a dataset; their stand-ins,
        which are drawn from all of it, do. So stretches are excused while it has room for them.
        """
        excused = self._skips_in_stretches if self.failures <= self._rate * dataset_size else 0
        return is_above_rate(self.failures - excused, self.attempts - excused, self._rate)

    def take_alarm(self) -> bool:
        """Whether there is a burst of failures, which a long good run would otherwise hide."""
        if self.failures < self._next_alarm_at or sum(self._recent) < _FAILURES_IN_A_BURST:
            return False
        unbroken = all(list(self._recent)[-_FAILURES_IN_A_BURST:])
        if not (unbroken or is_above_rate(sum(self._recent), len(self._recent), self._rate)):
            return False
        self._next_alarm_at = self.failures + _FAILURES_BETWEEN_ALARMS
        return True
