"""One process's count of a guard's records, and its reasons to stop a run."""

from __future__ import annotations

import os
import random
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from qwen_vl_safe._ledger.ledger import Fault, cause_group
from qwen_vl_safe._loader.nesting import OpenRecord
from qwen_vl_safe._skipping.budget import Budget, is_above_rate
from qwen_vl_safe._skipping.copies import snapshot
from qwen_vl_safe._skipping.entries import Entry
from qwen_vl_safe.errors import safe_line

_MOST_CAUSES_KEPT, _MOST_CAUSES_SHOWN = 1000, 5
# Several, since some records need no mount, and one may fail by chance.
_CANARIES, _DEAD_CANARIES_TO_STOP = 16, 4
LOST = "so a mount or a server seems to be lost"


class Canary(NamedTuple):
    """A record that once loaded. If it now fails too, the storage is at fault and not the data."""

    load: Callable[[Any], object]
    record: Any
    position: int


class _Watch:
    """The failures among some of the records, and a fair sample of those that loaded."""

    def __init__(self, rate: float) -> None:
        self.budget = Budget(rate)
        self.canaries: dict[int, Canary] = {}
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


class Candidate(NamedTuple):
    """A record that is about to be loaded, and where it will be kept as a canary if it loads."""

    canary: Canary
    slot: int | None
    media_slot: int | None


class Tally:
    def __init__(self, rate: float) -> None:
        self.pid = os.getpid()
        self._rate, self._lock = rate, threading.Lock()
        self._every = _Watch(rate)
        self._with_media = _Watch(rate)  # among much text, all these could fail within the budget
        self._causes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._explained: set[int] = set()  # the records that ``_causes`` counts

    @property
    def has_loaded_media(self) -> bool:
        return self._with_media.loads > 0

    def candidate(self, load: Callable[[Any], object], entry: Entry[Any]) -> Candidate | None:
        """It is copied now, since ``load`` may change it."""
        slot, media_slot = self._every.free_slot(), self._with_media.free_slot()
        if slot is None and media_slot is None:
            return None
        return Candidate(Canary(load, snapshot(entry.record), entry.position), slot, media_slot)

    def keep(self, candidate: Candidate, has_media: bool) -> None:
        with self._lock:
            if candidate.slot is not None:
                self._every.canaries[candidate.slot] = candidate.canary
            if candidate.media_slot is not None and has_media:
                self._with_media.canaries[candidate.media_slot] = candidate.canary

    def count(self, entry: Entry[Any], opened: OpenRecord, failure: Fault | None) -> None:
        if not entry.take_count("loaded" if failure is None else "failed"):
            return
        with self._lock:
            is_new = self._every.count(entry, failure is not None)
            if entry.among.size and not opened.is_stand_in and (is_new or not entry.is_bad):
                self._every.budget.follow_stretch(entry.is_bad)
            if opened.has_media:
                self._with_media.count(entry, failure is not None)
            if failure is not None and entry.position not in self._explained:
                self._count_cause(entry, failure)

    def count_batch(
        self, load: Callable[[list[Any]], object], entries: list[Entry[Any]], has_media: bool
    ) -> None:
        """Counts records that loaded well in one call."""
        first = entries[0]
        with self._lock:
            for entry in entries:
                if entry.take_count("loaded"):
                    self._every.count(entry, False)
            self._every.budget.follow_stretch(False)
            slot = self._every.free_slot()
            if slot is not None:
                self._every.canaries[slot] = Canary(load, [first.record], first.position)
            if not has_media:
                return
            self._with_media.count(first, False)
            slot = self._with_media.free_slot()
            if slot is not None:  # any of them may be the one with media
                records = [entry.record for entry in entries]
                self._with_media.canaries[slot] = Canary(load, records, first.position)

    def _count_cause(self, entry: Entry[Any], failure: Fault) -> None:
        group = failure.kind
        if len(self._causes) < _MOST_CAUSES_KEPT:
            group = cause_group(failure.kind, failure.cause)
        self._causes[group] += 1
        if entry.among.size:
            self._explained.add(entry.position)
        if group not in self._examples:  # in full, since the group leaves out names and numbers
            words = ": ".join(each for each in (failure.source, failure.cause) if each)
            self._examples[group] = f"record {entry.origin().record}, {words}"

    def main_causes(self) -> list[str]:
        with self._lock:
            return [
                safe_line(f"  {count} x {cause} (such as {self._examples[cause]})")
                for cause, count in self._causes.most_common(_MOST_CAUSES_SHOWN)
            ]

    def reason_to_stop(
        self, dataset_size: int, retry: Callable[[Canary], Fault | None]
    ) -> str | None:
        budget, media = self._every.budget, self._with_media
        if budget.is_spent(dataset_size):
            return (
                f"{budget.failures} of {budget.attempts} records failed in this process, which is "
                f"above max_failure_rate ({self._rate:g})"
            )
        failed = media.budget.failures
        if self._every.loads and not media.loads and is_above_rate(failed, failed, self._rate):
            return f"all {failed} records with media failed, {LOST}"
        for watch in (media, self._every):
            relapse = self._relapse(watch, retry)
            if relapse is not None:
                return f"records that loaded earlier now fail, {LOST} ({relapse.in_words()})"
        return None

    def _relapse(self, watch: _Watch, retry: Callable[[Canary], Fault | None]) -> Fault | None:
        """After a burst of failures: the fault of the canary that makes the dead ones too many."""
        with self._lock:
            canaries = list(watch.canaries.values()) if watch.budget.take_alarm() else []
        faults = filter(None, map(retry, canaries))
        for dead, fault in enumerate(faults, start=1):
            if dead == min(_DEAD_CANARIES_TO_STOP, len(canaries)):
                return fault
        return None
