"""Loads a record or its stand-in: what may be caught, what is said about it, and when to stop."""

from __future__ import annotations

import logging
import os
import random
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from qwen_vl_safe._ledger import run_ledger
from qwen_vl_safe._ledger.ledger import Fault, cause_group, prepare_folder
from qwen_vl_safe._loader import nesting
from qwen_vl_safe._loader.nesting import Heard, OpenRecord
from qwen_vl_safe._skipping.budget import Budget, is_above_rate
from qwen_vl_safe._skipping.claims import Need, current_fetch
from qwen_vl_safe._skipping.copies import snapshot
from qwen_vl_safe._skipping.hooks import watch_loaders
from qwen_vl_safe._skipping.notes import Note, tell
from qwen_vl_safe._skipping.origins import Origin, id_of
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
    is_passing,
    safe_line,
    source_of,
    summary_of,
)

_Record = TypeVar("_Record")
_Sample = TypeVar("_Sample")
Catch = type[BaseException] | Iterable[type[BaseException]]

_MOST_LOST = 0.25  # of an item. A repair that loses more counts as a failure.
_MOST_CAUSES_KEPT, _MOST_CAUSES_SHOWN = 1000, 5
# Several, since some records need no mount, and one may fail by chance.
_CANARIES, _DEAD_CANARIES_TO_STOP = 16, 4
_logger = logging.getLogger("qwen_vl_safe")


class Records(NamedTuple):
    """A dataset or a stream, as a guard needs to know it."""

    size: int  # 0 for a stream
    need: Need
    origin: Callable[[int], Origin]

    # Whether a bad record is raised to the DataLoader, which then finds the stand-in.
    hands_up: Callable[[], bool] = lambda: False
    no_stand_in: str | None = None  # why a bad record must raise its error


@dataclass
class Entry(Generic[_Record]):
    """One record of those."""

    record: _Record
    position: int
    among: Records
    record_id: object = None
    is_bad: bool = False  # it has failed, and has been counted and noted
    is_counted: bool = False  # as a stream made it; to be collated is no second success

    def origin(self) -> Origin:
        return self.among.origin(self.position).with_id(self.record_id)


@dataclass(frozen=True)
class Success(Generic[_Sample]):
    sample: _Sample  # in a box, since it may be None


class _Canary(NamedTuple):
    """A record that once loaded. If it now fails too, the storage is at fault and not the data."""

    load: Callable[[Any], object]
    record: Any
    position: int


class _Watch:
    """The failures among some of the records, and a fair sample of those that loaded."""

    def __init__(self, rate: float) -> None:
        self.budget = Budget(rate)
        self.canaries: dict[int, _Canary] = {}
        self.loads = 0  # that went well
        self._chooser = random.Random(0)

    def free_slot(self) -> int | None:
        """Where to keep the next record as a canary, if at all."""
        if len(self.canaries) < _CANARIES:
            return len(self.canaries)
        slot = int(self._chooser.random() * (self.loads + 1))
        return slot if slot < _CANARIES else None

    def count(self, entry: Entry[Any], failed: bool) -> bool:
        self.loads += not failed
        size = entry.among.size
        return self.budget.count(failed, entry.position % size if size else None, size)


@dataclass
class _Tally:
    """One process's state."""

    every: _Watch
    with_media: _Watch  # among much text, all of these could fail within the budget
    pid: int = field(default_factory=os.getpid)
    lock: threading.Lock = field(default_factory=threading.Lock)
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    explained: set[int] = field(default_factory=set)  # the records that ``causes`` counts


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
        self._counts: _Tally | None = None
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
    def _tally(self) -> _Tally:
        if self._counts is None or self._counts.pid != os.getpid():
            self._counts = _Tally(_Watch(self._rate), _Watch(self._rate))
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
        tally = self._tally
        slots = (tally.every.free_slot(), tally.with_media.free_slot())
        untouched = None if slots == (None, None) else snapshot(entry.record)  # load may change it
        is_asked_for = entry.among.need == Need.NOTHING
        outcome, opened = self.try_unreported(load, entry.record, is_stand_in, is_asked_for)
        if self.settle(entry, outcome, opened):
            canary = _Canary(load, untouched, entry.position)
            if slots[0] is not None:
                tally.every.canaries[slots[0]] = canary
            if slots[1] is not None and opened.has_media:
                tally.with_media.canaries[slots[1]] = canary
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
            return self._serves_a_loader and handed_up[1] is not None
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
        self._settle_error(entry, outcome, opened)
        return False

    def _settle_error(self, entry: Entry[Any], error: Exception, opened: OpenRecord) -> None:
        fetch, handed_up, among = current_fetch(), _handed_up(error), entry.among
        need = among.need if handed_up is None else handed_up[1]
        if handed_up is None:
            failure = _fault_of(error)
            # A skipped record's own repairs are of no use to anyone.
            opened.heard[:] = [each for each in opened.heard if not each.is_own]
            opened.refused.clear()
            self.note_repairs(opened, entry.origin)
            no_stand_in = "max_failure_rate is 0" if self._rate == 0 else among.no_stand_in
            event = "skip" if no_stand_in is None else "refusal"
            tell(Note(event, entry.origin(), failure, self._folders()))
            if no_stand_in is not None:
                add_advice(error, f"No record stands in for it, since {no_stand_in}.")
                if fetch is not None and not (opened.outer and opened.outer.is_asked_for):
                    fetch.handed_up.append((error, None))
                raise error
        if fetch is not None and need is not None:
            fetch.add_claim(error, Need.NOTHING if opened.is_asked_for else need)
        if handed_up is None:
            self._count(entry, opened, failure, error)
        if fetch is not None and among.hands_up():
            fetch.handed_up.append((error, need))
            raise error
        if fetch is None or fetch.claim is None or fetch.claim.error is not error:
            drop_tracebacks(error)

    def count_batch(
        self,
        load: Callable[[list[_Record]], object],
        entries: list[Entry[_Record]],
        opened: OpenRecord,
    ) -> None:
        """Counts records that loaded well in one call. Together they make one canary."""
        tally = self._tally
        watches = (tally.every, tally.with_media) if opened.has_media else (tally.every,)
        with tally.lock:
            for entry in entries:
                if not entry.is_counted:
                    tally.every.count(entry, False)
            tally.every.budget.follow_stretch(False)
            if opened.has_media:
                tally.with_media.count(entries[0], False)
            for watch in watches:
                slot = watch.free_slot()
                if slot is None:
                    continue
                # Any of them may be the one with media.
                kept = entries if watch is tally.with_media else entries[:1]
                records = [entry.record for entry in kept]
                watch.canaries[slot] = _Canary(load, records, entries[0].position)

    def give_up(self, reason: str) -> TooManyFailuresError:
        tally = self._tally
        with tally.lock:
            causes = "".join(
                "\n" + safe_line(f"  {count} x {cause} (such as {tally.examples[cause]})")
                for cause, count in tally.causes.most_common(_MOST_CAUSES_SHOWN)
            )
        text = f"{reason}. The main causes:{causes}" if causes else reason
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
        if failure is None and entry.is_counted:
            return
        tally = self._tally
        with tally.lock:
            is_new = tally.every.count(entry, failure is not None)
            if entry.among.size and not opened.is_stand_in and (is_new or error is None):
                tally.every.budget.follow_stretch(error is not None)
            if opened.has_media:
                tally.with_media.count(entry, failure is not None)
            if failure is None:
                return
            if not entry.among.size or entry.position not in tally.explained:
                self._count_cause(entry, failure)
        reason = self._spent_budget(entry.among.size) or self._lost_mount()
        if reason is not None:
            raise self.give_up(reason) from _if_fit_to_show(error)

    def _count_cause(self, entry: Entry[Any], failure: Fault) -> None:
        tally, group = self._tally, failure.kind
        if len(tally.causes) < _MOST_CAUSES_KEPT:
            group = cause_group(failure.kind, failure.cause)
        tally.causes[group] += 1
        if entry.among.size:
            tally.explained.add(entry.position)
        if group not in tally.examples:  # in full, since the group leaves out names and numbers
            words = ": ".join(each for each in (failure.source, failure.cause) if each)
            tally.examples[group] = f"record {entry.origin().record}, {words}"

    def _spent_budget(self, dataset_size: int) -> str | None:
        budget = self._tally.every.budget
        if not budget.is_spent(dataset_size):
            return None
        return (
            f"{budget.failures} of {budget.attempts} records failed in this process, which is "
            f"above max_failure_rate ({self._rate:g})"
        )

    def _lost_mount(self) -> str | None:
        tally = self._tally
        media = tally.with_media
        failed, has_text = media.budget.failures, tally.every.loads > 0
        if has_text and not media.loads and is_above_rate(failed, failed, self._rate):
            return (
                f"all {failed} records with media failed, so a mount or a server seems to be lost"
            )
        for watch in (media, tally.every):
            with tally.lock:
                canaries = list(watch.canaries.values()) if watch.budget.take_alarm() else []
            dead = 0
            for canary in canaries:
                relapse = self._retry(canary)
                dead += relapse is not None
                if relapse is not None and dead == min(_DEAD_CANARIES_TO_STOP, len(canaries)):
                    return (
                        "records that loaded earlier now fail, so a mount or a server seems to be "
                        f"lost ({relapse.in_words()})"
                    )
        return None

    def _retry(self, canary: _Canary) -> Fault | None:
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


def _handed_up(error: Exception) -> tuple[Exception, Need | None] | None:
    fetch = current_fetch()
    if fetch is None:
        return None
    return next((each for each in fetch.handed_up if each[0] is error), None)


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
    return Fault.cleaned(type(error).__name__, source, cause, 1.0, is_passing(error))


def _if_fit_to_show(error: Exception | None) -> Exception | None:
    """The error, if its text is safe to show.

    A traceback prints a cause as it stands, with any secrets and escape codes.
    """
    if error is None:
        return None
    lines = "".join(traceback.format_exception(error)).split("\n")
    is_clean = "\n" not in str(error) and all(safe_line(line) == line for line in lines)
    return error if is_clean else None
