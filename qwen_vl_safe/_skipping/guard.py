"""Loads a record or its stand-in: what may be caught, what is said about it, and when to stop."""

from __future__ import annotations

import logging
import os
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any, Generic, TypeVar

from qwen_vl_safe._ledger import run_ledger
from qwen_vl_safe._ledger.ledger import Fault, current_worker, prepare_folder
from qwen_vl_safe._loader import nesting
from qwen_vl_safe._loader.nesting import Heard, OpenRecord
from qwen_vl_safe._skipping.claims import HandedUp, Need, current_fetch, release
from qwen_vl_safe._skipping.copies import snapshot
from qwen_vl_safe._skipping.entries import Entry
from qwen_vl_safe._skipping.hooks import watch_loaders
from qwen_vl_safe._skipping.notes import Note, tell
from qwen_vl_safe._skipping.origins import Origin, id_of
from qwen_vl_safe._skipping.tally import Canary, Tally
from qwen_vl_safe._skipping.totals import Failure
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe.errors import (
    MediaError,
    RequestError,
    TooManyFailuresError,
    VisionError,
    add_advice,
    cause_of,
    drop_tracebacks,
    earlier_error,
    is_machine_fault,
    is_temporary,
    safe_line,
    source_of,
    summary_of,
)

_Record = TypeVar("_Record")
_Sample = TypeVar("_Sample")
Catch = type[BaseException] | Iterable[type[BaseException]]

_MOST_LOST = 0.25  # of an item. A repair that loses more counts as a failure.
_logger = logging.getLogger("qwen_vl_safe")


@dataclass(frozen=True)
class Success(Generic[_Sample]):
    sample: _Sample  # in a box, since it may be None


class Guard:
    """A skip helper's settings. A copy, a pickle or a fork starts its counts afresh."""

    _serves_a_loader = False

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
        self._counts: Tally | None = None
        watch_loaders()

    @classmethod
    def for_a_loader(cls, max_failure_rate: float | None) -> Guard:
        """The guard of ``run --skip``. Without a rate, it replaces only what a helper hands up."""
        guard = cls(None, 1 if max_failure_rate is None else max_failure_rate, ())
        guard._serves_a_loader = True
        if max_failure_rate is None:
            guard._catch = ()
        return guard

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_counts": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        watch_loaders()

    @property
    def tally(self) -> Tally:
        if self._counts is None or self._counts.pid != os.getpid():
            self._counts = Tally(self._rate)
        return self._counts

    def first_to_load(
        self,
        load: Callable[[_Record], _Sample],
        wanted: Entry[_Record],
        stand_ins: Iterable[Entry[_Record]],
    ) -> tuple[Entry[_Record], _Sample] | None:
        """The wanted record and its sample, or else those of the first stand-in that loads."""
        for entry in chain([wanted], stand_ins):
            loaded = self.attempt(load, entry, is_stand_in=entry is not wanted)
            if loaded is not None:
                return entry, loaded.sample
        return None

    def attempt(
        self, load: Callable[[_Record], _Sample], entry: Entry[_Record], is_stand_in: bool = False
    ) -> Success[_Sample] | None:
        """The sample, or None if the record is bad."""
        if entry.is_bad:
            return None
        tally = self.tally
        candidate = tally.candidate(load, entry)
        is_asked_for = entry.among.need == Need.NOTHING
        outcome, opened = self.try_unreported(load, entry.record, is_stand_in, is_asked_for)
        is_well = self.settle(entry, outcome, opened)
        if is_well and candidate is not None:
            tally.keep(candidate, opened.has_media)
        if isinstance(outcome, Success):
            return outcome
        return None

    def try_unreported(
        self,
        load: Callable[[_Record], _Sample],
        record: _Record,
        is_stand_in: bool = False,
        is_asked_for: bool = False,
    ) -> tuple[Success[_Sample] | Exception, OpenRecord]:
        """The sample, or the error that blames the record; and the repairs that were made."""
        with nesting.loading_record() as opened:
            is_inside_one = opened.outer is not None and opened.outer.is_stand_in
            opened.is_stand_in = is_stand_in or is_inside_one
            opened.is_asked_for = is_asked_for or bool(opened.outer and opened.outer.is_asked_for)
            try:
                return Success(load(record)), opened
            except Exception as error:
                if self.blames_the_record(error):
                    return error, opened
                if _handed_up(error) is None:
                    run_ledger.note_faults("refusal", opened.refused)
                raise

    def blames_the_record(self, error: Exception) -> bool:
        handed_up = _handed_up(error)
        if handed_up is not None:
            return self._serves_a_loader and handed_up.may_be_replaced
        is_setup = isinstance(error, VisionError) and not isinstance(error, MediaError)
        return isinstance(error, self._catch) and not (is_setup or is_machine_fault(error))

    def settle(
        self, entry: Entry[Any], outcome: Success[Any] | Exception, opened: OpenRecord
    ) -> bool:
        """Notes and counts one record's load, and tells whether all was well with it.

        Raises:
            TooManyFailuresError: The run is to stop.
            Exception: The record's own, if this guard's caller may not replace it.
        """
        if entry.record_id is None:
            entry.record_id = opened.record_id
        if isinstance(outcome, Success):
            if entry.record_id is None and (opened.heard or opened.refused):
                entry.record_id = id_of(outcome.sample)
            self.note_repairs(opened, entry.origin)
            failure = _first_failure(opened.heard)
            self._count(entry, opened, failure, None)
            return failure is None
        entry.is_bad = True
        if _handed_up(outcome) is None:  # or else a helper inside has noted, counted and claimed it
            self._settle_error(entry, outcome, opened)
        release(outcome)
        return False

    def _settle_error(self, entry: Entry[Any], error: Exception, opened: OpenRecord) -> None:
        fetch = current_fetch()
        no_stand_in = "max_failure_rate is 0" if self._rate == 0 else entry.among.no_stand_in
        failure = self._note_error("refusal" if no_stand_in else "skip", entry, error, opened)
        if no_stand_in is not None:
            add_advice(error, f"No record stands in for it, since {no_stand_in}.")
            if fetch is not None and not (opened.outer and opened.outer.is_asked_for):
                fetch.handed_up.append(HandedUp(error, may_be_replaced=False))
            raise error
        if fetch is not None:
            fetch.add_claim(error, Need.NOTHING if opened.is_asked_for else entry.among.need)
        self._count(entry, opened, failure, error)
        if fetch is not None and entry.among.hands_up():
            fetch.handed_up.append(HandedUp(error, may_be_replaced=True))
            raise error

    def _note_error(
        self, event: str, entry: Entry[Any], error: Exception, opened: OpenRecord
    ) -> Fault:
        failure, find_id = _fault_of(error), entry.among.id_by_source
        if entry.record_id is None and failure.source and find_id is not None:
            entry.record_id = find_id(entry.position, failure.source)
        # A bad record's own repairs are of no use to anyone.
        opened.heard[:] = [each for each in opened.heard if not each.is_own]
        opened.refused.clear()
        self.note_repairs(opened, entry.origin)
        tell(Note(event, entry.origin(), failure, self._folders()))
        return failure

    def give_up(self, reason: str) -> TooManyFailuresError:
        causes = self.tally.main_causes()
        text = "\n".join([f"{reason}. The main causes:", *causes]) if causes else reason
        for folder in self._folders()[:1]:
            text += f"\nAll are listed by: qwen-vl-safe report {folder}"
        return TooManyFailuresError(text)

    def _folders(self) -> tuple[Path, ...]:
        """Its own ledger and the run's, which leaves to a guard all that happens in a record."""
        both = (self._folder, run_ledger.run_folder())
        return tuple(dict.fromkeys(folder for folder in both if folder is not None))

    def note_repairs(self, opened: OpenRecord, origin_of: Callable[[], Origin]) -> None:
        """Tells the log, the ledgers and any helper around this one."""
        if not (opened.heard or opened.refused):
            return
        origin, folders = origin_of(), self._folders()
        unknown = Origin(origin.dataset, None)
        if opened.may_be_of_others:
            origin = unknown
        for heard in opened.heard:
            unwritten = tuple(folder for folder in folders if folder not in heard.written_to)
            whose = origin if heard.is_own else unknown
            tell(Note("repair", whose, Fault.of_repair(heard.repair), unwritten, heard.line))
            if opened.outer is not None:
                written_to = (*heard.written_to, *unwritten)
                opened.outer.heard.append(
                    heard._replace(line=None, written_to=written_to, is_noted=True)
                )
        for fault in opened.refused:  # the dataset has dealt with these itself
            tell(Note("refusal", origin, fault, folders))

    def _count(
        self, entry: Entry[Any], opened: OpenRecord, failure: Fault | None, error: Exception | None
    ) -> None:
        tally = self.tally
        tally.count(entry, opened, failure)
        if failure is None:
            return
        fetch, size = current_fetch(), entry.among.size
        if fetch is not None and size and current_worker() is not None:
            is_dead = opened.has_media and not tally.has_loaded_media
            fetch.failures.append(Failure(entry.origin(), failure, size, self._rate, is_dead))
        reason = tally.reason_to_stop(size, self._retry)
        if reason is not None:
            raise self.give_up(reason) from _if_fit_to_show(error)

    def _retry(self, canary: Canary) -> Fault | None:
        """Loads a canary again. It is not counted or written down, since no model gets it."""
        try:
            outcome, opened = self.try_unreported(canary.load, snapshot(canary.record))
        except Exception as error:  # it loaded once, so it may be of a kind that loads only once
            if isinstance(error, VisionError) or is_machine_fault(error):
                raise
            _logger.warning("cannot try record %d again: %s", canary.position, summary_of(error))
            return None
        if isinstance(outcome, Success):
            return _first_failure(opened.heard)
        drop_tracebacks(outcome)
        return _fault_of(outcome)


def _handed_up(error: Exception) -> HandedUp | None:
    fetch = current_fetch()
    if fetch is None:
        return None
    return next((each for each in fetch.handed_up if each.error is error), None)


def counts_as_failure(heard: Heard) -> bool:
    return heard.item_lost > _MOST_LOST


def _first_failure(heard: Iterable[Heard]) -> Fault | None:
    for each in heard:
        if counts_as_failure(each):
            return Fault.of_repair(each.repair)
    return None


def _fault_of(error: Exception) -> Fault:
    source, cause = source_of(error), cause_of(error)
    if not isinstance(error, MediaError):
        # A bare assert says nothing, but it may have been raised while handling the real error.
        if earlier := earlier_error(error) or error.__context__:
            source = source or source_of(earlier)
            if str(earlier) != str(error):
                cause = f"{cause} (after {summary_of(earlier)})"
        source = None if source is None else describe(source)
    return Fault.cleaned(type(error).__name__, source, cause, 1.0, is_temporary(error))


def _if_fit_to_show(error: Exception | None) -> Exception | None:
    """The error, if its text is safe to show.

    A traceback prints a cause as it stands, with any secrets and escape codes.
    """
    if error is None:
        return None
    lines = "".join(traceback.format_exception(error)).split("\n")
    is_clean = "\n" not in str(error) and all(safe_line(line) == line for line in lines)
    return error if is_clean else None
