"""Skipping for code that loads a whole batch in one call, such as a collator.

The batch is first loaded as it would be without us, so a good batch keeps its bits and costs no
more. If that fails, each record is loaded alone to find the bad ones, they give way to stand-ins,
and the batch is loaded again. A batch that needed a repair is kept, and its records are loaded
alone only so that the ledger can say which of them it was.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from qwen_vl_safe._loader.nesting import Heard
from qwen_vl_safe._skipping.copies import snapshot
from qwen_vl_safe._skipping.dataset import shuffled_for
from qwen_vl_safe._skipping.guard import Guard, Success, counts_as_failure
from qwen_vl_safe.errors import VisionError, is_machine_fault, summary_of

_Record = TypeVar("_Record")
_Batch = TypeVar("_Batch")
_Sample = TypeVar("_Sample")

# A file may vanish, or a server fail, between its record's own load and the batch's.
_ROUNDS = 3
_logger = logging.getLogger("qwen_vl_safe")


@dataclass
class Entry(Generic[_Record]):
    """One record of a batch."""

    record: _Record
    position: int
    record_id: object = None
    is_bad: bool = False  # it has failed, and has been counted and written down


StandIns = Callable[[Entry[_Record]], Iterable[Entry[_Record]]]


def stand_ins_among(
    indices: Sequence[int], entry_at: Callable[[int], Entry[_Record]], bad: Entry[_Record]
) -> Iterator[Entry[_Record]]:
    """The stand-ins that ``SafeDataset`` would try, in its order."""
    others = (indices[place] for place in shuffled_for(bad.position, len(indices)))
    return (entry_at(other) for other in others if other != bad.position)


class BatchGuard:
    """Applies a ``Guard`` to batches. ``dataset_size`` is 0 for a stream."""

    def __init__(self, guard: Guard, dataset_size: int = 0) -> None:
        self.guard, self._dataset_size = guard, dataset_size
        self._placed: set[str] = set()  # repaired files whose records are already in the ledger

    def load(
        self,
        load: Callable[[list[_Record]], _Batch],
        entries: list[Entry[_Record]],
        stand_ins: StandIns[_Record],
    ) -> _Batch:
        """What ``load`` makes of the records, with a stand-in for each bad one."""
        together = partial(_load_copies, load)
        if len(entries) == 1:
            one = partial(_load_one, together)
            loaded = self._attempt(one, entries[0]) or self._stand_in(one, entries[0], stand_ins)[1]
            return loaded.sample
        alone = partial(self._probe, together)
        if (at_once := self._try_together(together, entries, alone)) is not None:
            return at_once.sample
        for round_number in range(_ROUNDS):
            for entry in entries:
                self._attempt(alone, entry)
            entries = [self._stand_in(alone, e, stand_ins)[0] if e.is_bad else e for e in entries]
            outcome, _ = self.guard.try_unreported(together, [entry.record for entry in entries])
            if isinstance(outcome, Success):
                return outcome.sample
            failure = outcome
            _logger.debug("round %d of a batch failed: %s", round_number, summary_of(failure))
        raise failure

    def _try_together(
        self,
        together: Callable[[list[_Record]], _Batch],
        entries: list[Entry[_Record]],
        alone: Callable[[_Record], None],
    ) -> Success[_Batch] | None:
        if any(entry.is_bad for entry in entries):
            return None
        outcome, opened = self.guard.try_unreported(together, [entry.record for entry in entries])
        if not isinstance(outcome, Success):
            return None
        if any(map(self._needs_its_record, opened.heard)):
            self._placed.update(heard.repair.source for heard in opened.heard)
            for entry in entries:
                self._attempt(alone, entry)
        else:
            for entry in entries:
                self.guard.count_success(alone, entry.record, entry.position)
        return outcome

    def _needs_its_record(self, heard: Heard) -> bool:
        is_new = heard.is_own and heard.repair.source not in self._placed
        return is_new or counts_as_failure(heard)

    def _probe(self, together: Callable[[list[_Record]], object], record: _Record) -> None:
        """Loads one record alone, to see whether it is bad.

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

    def _attempt(
        self, load: Callable[[_Record], _Sample], entry: Entry[_Record], is_stand_in: bool = False
    ) -> Success[_Sample] | None:
        if entry.is_bad:
            return None
        loaded = self.guard.attempt(
            load, entry.record, entry.position, entry.record_id, self._dataset_size, is_stand_in
        )
        entry.is_bad = loaded is None
        return loaded

    def _stand_in(
        self, load: Callable[[_Record], _Sample], bad: Entry[_Record], stand_ins: StandIns[_Record]
    ) -> tuple[Entry[_Record], Success[_Sample]]:
        for other in stand_ins(bad):
            if loaded := self._attempt(load, other, is_stand_in=True):
                return other, loaded
        raise self.guard.give_up(f"record {bad.position} failed, and no other loads")


def _load_copies(load: Callable[[list[_Record]], _Batch], records: list[_Record]) -> _Batch:
    """Collators pop keys from their records, and a record may have to be loaded again."""
    return load([snapshot(record) for record in records])


def _load_one(load: Callable[[list[_Record]], _Batch], record: _Record) -> _Batch:
    return load([record])
