"""Skipping for code that loads a whole batch in one call, such as a collator.

The batch is first loaded as it would be without us, so a good batch keeps its bits and costs no
more. If that fails, each record is loaded alone to find the bad ones, they give way to stand-ins,
and the batch is loaded again. A batch that needed a repair is kept, and its records are loaded
alone only so that the ledger can say which of them it was.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from qwen_vl_safe._loader.nesting import Heard, OpenRecord
from qwen_vl_safe._skipping.claims import release
from qwen_vl_safe._skipping.copies import snapshot
from qwen_vl_safe._skipping.entries import Entry
from qwen_vl_safe._skipping.guard import Guard, Success, counts_as_failure
from qwen_vl_safe._skipping.origins import Origin
from qwen_vl_safe.errors import VisionError, is_machine_fault, summary_of

_Record = TypeVar("_Record")
_Batch = TypeVar("_Batch")
_Sample = TypeVar("_Sample")
StandIns = Callable[[Entry[_Record]], Iterable[Entry[_Record]]]

# A file may vanish, or a server fail, between its record's own load and the batch's.
_ROUNDS = 3
_logger = logging.getLogger("qwen_vl_safe")


class BatchGuard:
    """Applies a ``Guard`` to batches."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self._placed: set[str | None] = set()  # files whose records the ledger already names

    def load(
        self,
        load: Callable[[list[_Record]], _Batch],
        entries: list[Entry[_Record]],
        stand_ins: StandIns[_Record],
    ) -> _Batch:
        """What ``load`` makes of the records, with a stand-in for each bad one."""
        together = partial(_load_copies, load)
        if len(entries) == 1:
            return self._first_to_load(partial(_load_one, together), entries[0], stand_ins)[1]
        at_once = self._try_together(together, entries)
        if at_once is not None:
            return at_once.sample
        return self.mend(load, entries, stand_ins)

    def mend(
        self,
        load: Callable[[list[_Record]], _Batch],
        entries: list[Entry[_Record]],
        stand_ins: StandIns[_Record],
    ) -> _Batch:
        """The same, for a batch that is known to fail."""
        together = partial(_load_copies, load)
        alone = partial(self._probe, together)
        for _ in range(_ROUNDS):
            chosen: dict[int, Entry[_Record]] = {}  # a sampler may repeat a record, as GRPO's does
            for entry in entries:
                if entry.position not in chosen:
                    chosen[entry.position] = self._first_to_load(alone, entry, stand_ins)[0]
                entry.is_bad = chosen[entry.position].position != entry.position
            entries = [chosen[entry.position] if entry.is_bad else entry for entry in entries]
            outcome, _ = self.guard.try_unreported(together, [entry.record for entry in entries])
            if isinstance(outcome, Success):
                return outcome.sample
            failure = outcome
        raise failure

    def _try_together(
        self, together: Callable[[list[_Record]], _Batch], entries: list[Entry[_Record]]
    ) -> Success[_Batch] | None:
        if any(entry.is_bad for entry in entries):
            return None
        outcome, opened = self.guard.try_unreported(together, [entry.record for entry in entries])
        if not isinstance(outcome, Success):
            release(outcome)
            return None
        is_news = any(fault.source not in self._placed for fault in opened.refused)
        if is_news or any(map(self._needs_its_record, opened.heard)):
            self._find_the_records(together, entries, opened)
        else:
            self.guard.tally.count_batch(together, entries, opened.has_media)
        return outcome

    def _needs_its_record(self, heard: Heard) -> bool:
        if heard.is_noted:  # by a helper inside the dataset
            return False
        source = heard.repair.source
        is_new = source.startswith("<") or source not in self._placed  # bytes have no name
        return counts_as_failure(heard) or (heard.is_own and is_new)

    def _find_the_records(
        self,
        together: Callable[[list[_Record]], object],
        entries: list[Entry[_Record]],
        opened: OpenRecord,
    ) -> None:
        self._placed.update(heard.repair.source for heard in opened.heard)
        self._placed.update(fault.source for fault in opened.refused)
        distinct = {entry.position: entry for entry in entries}.values()
        loaded = [self.guard.attempt(partial(self._probe, together), entry) for entry in distinct]
        if not any(each is not None and each.sample for each in loaded):
            unknown = Origin(entries[0].origin().dataset, None)
            self.guard.note_repairs(opened, lambda: unknown)

    def _probe(self, together: Callable[[list[_Record]], object], record: _Record) -> bool:
        """Loads one record alone, to see whether it is bad. False if it cannot be loaded so.

        Other errors are left for the whole batch to raise, since some collators refuse a batch of
        one.
        """
        try:
            together([record])
        except Exception as error:
            is_ours = isinstance(error, VisionError) or is_machine_fault(error)
            if is_ours or self.guard.blames_the_record(error):
                raise
            _logger.debug("a record cannot be loaded alone: %s", summary_of(error))
            return False
        return True

    def _first_to_load(
        self,
        load: Callable[[_Record], _Sample],
        entry: Entry[_Record],
        stand_ins: StandIns[_Record],
    ) -> tuple[Entry[_Record], _Sample]:
        found = self.guard.first_to_load(load, entry, stand_ins(entry))
        if found is None:
            raise self.guard.give_up(f"record {entry.origin().record} failed, and no other loads")
        return found


def _load_copies(load: Callable[[list[_Record]], _Batch], records: list[_Record]) -> _Batch:
    """Collators pop keys from their records, and a record may have to be loaded again."""
    return load([snapshot(record) for record in records])


def _load_one(load: Callable[[list[_Record]], _Batch], record: _Record) -> _Batch:
    return load([record])
