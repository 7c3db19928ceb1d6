"""Skipping in an iterable dataset that someone else wrote, and whose batches someone else collates.

If the collator loads the media, the samples are only names, and any of them can be loaded again.

If the dataset loads the media, it is nearly always a generator, which its first error ends for
good. So while it makes a sample, an unreadable item becomes a placeholder, and that sample is then
thrown away, as is each one after it that has media but loaded none: a second question on an image.
So is a blank that it hands out later without loading it, as a cache or ``itertools.cycle`` does.

A dataset that reads ahead, as a shuffle buffer of loaded samples does, would hand the placeholder
out later as a good one. Such a dataset gives itself away by loading more than its sample holds, and
its errors are raised.
"""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, Protocol, TypeVar, runtime_checkable

from qwen_vl_safe._loader import nesting
from qwen_vl_safe._loader.nesting import OpenRecord
from qwen_vl_safe._skipping.batches import BatchGuard
from qwen_vl_safe._skipping.claims import Need
from qwen_vl_safe._skipping.copies import duplicate
from qwen_vl_safe._skipping.entries import Entry, Outcome, Records
from qwen_vl_safe._skipping.guard import Guard, Success
from qwen_vl_safe._skipping.origins import Origin, id_of
from qwen_vl_safe._skipping.samples import Colour, count_media, flat_colours
from qwen_vl_safe._skipping.stream import RecentSamples
from qwen_vl_safe.errors import DecodeError, MediaError, add_advice, source_of

_Batch = TypeVar("_Batch")

_CANNOT_GO_ON = (
    "No record can stand in for it, since this iterable dataset loads ahead of what it yields or "
    "cannot go on after an error; load with `safe_map` inside it."
)
_KEPT = "the dataset has kept the placeholder of a bad record, and gave it again"
_SAMPLES_COMPARED = 4096  # then copies count anew, so an endless stream of one bad record stops
# How placeholders look in each stream's samples, by its name, since a cache outlasts a pass.
_blanks: dict[str, set[Colour]] = defaultdict(set)


class Fetcher(Protocol):
    """A dataset and its iterator, as a DataLoader holds them. torchdata may swap the second."""

    dataset: Any
    dataset_iter: Iterator[Any]


@runtime_checkable
class KnowsCopies(Protocol):
    """The collator of a stream that repeats its records, as GRPO's does."""

    def identity_of(self, sample: Any) -> Hashable | None:
        """What a record's copies have in common, and no other record. None if it is not known."""


def unsharded(dataset: Any) -> Any:
    """The stream inside accelerate's shard, which reads every rank's batch and keeps one."""
    kinds = {(kind.__module__, kind.__name__) for kind in type(dataset).__mro__}
    return (
        dataset.dataset if ("accelerate.data_loader", "IterableDatasetShard") in kinds else dataset
    )


@dataclass
class _Read:
    """A sample, and what happened as it was made. Only the rank that keeps it tells of that."""

    entry: Entry[Any]
    opened: OpenRecord | None  # until then


class GuardedStream:
    """An iterator with one item for each sample, and the batches made of them."""

    def __init__(self, fetcher: Fetcher, guard: Guard, name: str) -> None:
        self._guard, self._batches = guard, BatchGuard(guard)
        records = Records(0, Need.EVIDENCE, lambda position: Origin(name, position, None, True))
        inner = unsharded(fetcher.dataset)
        self._reads: Iterator[_Read]
        if inner is fetcher.dataset:
            self._reads = _Reader(fetcher, records)
        else:  # the shard's own iterator is a generator that has not started
            shard = copy.copy(fetcher.dataset)
            shard.dataset = _InsideShard(inner, records)
            self._reads = iter(shard)
        self._waiting: deque[_Read] = deque()  # read early, in search of a stand-in
        self._spares: RecentSamples[Any] = RecentSamples()
        self._records = records
        self._row_guard, self._row_numbers = copy.copy(guard), count()
        self._outcomes: dict[Hashable, set[Outcome]] = {}  # of recent records, by their identity
        self._samples_compared = 0

    def __iter__(self) -> GuardedStream:
        return self

    def __next__(self) -> _Read:
        return self._waiting.popleft() if self._waiting else next(self._reads)

    def collate(self, collate: Callable[[list[Any]], _Batch], reads: list[_Read]) -> _Batch:
        settled = partial(self._settled, collate)
        entries = [settled(read) for read in reads]

        def stand_ins(bad: Entry[Any]) -> Iterator[Entry[Any]]:
            # First its own batch, which is the same after a resume.
            place = next((n for n, entry in enumerate(entries) if entry is bad), 0)
            for entry in entries[place + 1 :] + entries[:place]:
                yield _twin(entry)
            for _ in range(len(self._spares)):
                sample, position, record_id = self._spares.take()
                yield Entry(sample, position, self._records, record_id, counted_as={"loaded"})
            for read in list(self._waiting):
                yield _twin(settled(read))
            for read in self._reads:
                self._waiting.append(read)
                yield _twin(settled(read))

        batch = self._batches.load(collate, entries, stand_ins)
        for entry in entries:
            if not entry.is_bad:
                self._spares.offer((entry.record, entry.position, entry.record_id))
        return batch

    def load_row(self, load: Callable[[Any], _Batch], row: Any) -> _Batch | None:
        """For the adapter of a stream that loads rows ahead and can leave one out. None if bad."""
        entry = Entry(row, next(self._row_numbers), self._records, id_of(row))
        loaded = self._row_guard.attempt(load, entry)
        return None if loaded is None else loaded.sample

    def _settled(self, collate: object, read: _Read) -> Entry[Any]:
        entry, opened, read.opened = read.entry, read.opened, None
        if opened is None:
            return entry
        if isinstance(collate, KnowsCopies):
            self._count_with_its_copies(entry, collate.identity_of(entry.record))
        if opened.spared:
            self._guard.settle(entry, opened.spared[0], opened)
        elif opened.has_media or opened.heard:
            self._guard.settle(entry, Success(entry.record), opened)
            entry.counted_as.add("loaded")  # to be collated is no second success
        return entry

    def _count_with_its_copies(self, entry: Entry[Any], identity: Hashable | None) -> None:
        if identity is None:
            return
        if self._samples_compared % _SAMPLES_COMPARED == 0:
            self._outcomes.clear()
        self._samples_compared += 1
        entry.counted_as = self._outcomes.setdefault(identity, entry.counted_as)


def _twin(entry: Entry[Any]) -> Entry[Any]:
    return entry if entry.is_bad else replace(entry, record=duplicate(entry.record))


class _InsideShard:
    """The stream, for accelerate's shard to read. It is also the fetcher of its own reader."""

    def __init__(self, dataset: Any, records: Records) -> None:
        self.dataset, self._records = dataset, records

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dataset, name)

    def __iter__(self) -> _Reader:
        self.dataset_iter = iter(self.dataset)
        return _Reader(self, self._records)


class _Reader:
    """Takes each sample from the dataset, and keeps its generator alive through bad media."""

    def __init__(self, fetcher: Fetcher, records: Records) -> None:
        self._fetcher, self._records = fetcher, records
        self._position = 0
        self._blanks = _blanks[records.origin(0).dataset]
        self._has_loaded = self._reads_ahead = False
        self._last_spared: list[MediaError] = []  # as the dataset last loaded anything

    def __iter__(self) -> _Reader:
        return self

    def __next__(self) -> _Read:
        had_loaded = self._has_loaded
        sample, opened = self._sample()
        if opened.spared and self._reads_ahead:
            error = opened.spared[0]
            add_advice(error, _CANNOT_GO_ON)
            if had_loaded:
                raise error
            sample, opened = self._sample_without_placeholders(error)
        self._follow_placeholders(sample, opened)
        entry = Entry(sample, self._position, self._records, id_of(sample))
        self._position += 1
        return _Read(entry, opened)

    def _follow_placeholders(self, sample: Any, opened: OpenRecord) -> None:
        """Marks a sample as bad if it holds a placeholder that was made for an earlier one."""
        if opened.spared:
            self._blanks |= flat_colours(sample)
        if opened.calls:
            self._last_spared = opened.spared
        elif self._last_spared and count_media(sample):
            opened.spared = self._last_spared
        elif self._blanks and self._blanks & flat_colours(sample):
            opened.spared = [DecodeError(_KEPT)]

    def _sample(self) -> tuple[Any, OpenRecord]:
        with nesting.loading_record(spares_a_generator=not self._reads_ahead) as opened:
            try:
                sample = next(self._fetcher.dataset_iter)
            except MediaError as error:
                add_advice(error, _CANNOT_GO_ON)
                raise
        self._has_loaded |= opened.calls > 0
        self._reads_ahead |= opened.calls > 1 and opened.calls > count_media(sample)
        opened.may_be_of_others = self._reads_ahead
        return sample, opened

    def _sample_without_placeholders(self, error: MediaError) -> tuple[Any, OpenRecord]:
        """A dataset that loads ahead may deal with its own errors, so it gets a second start.

        That must meet the same file at the same place. A stream that keeps a cursor or was resumed
        starts elsewhere, and to go on from there would lose or repeat records.
        """
        self._fetcher.dataset_iter = again = iter(self._fetcher.dataset)
        try:
            with nesting.loading_record():
                deque(islice(again, self._position), maxlen=0)  # the samples that it has given
            sample, opened = self._sample()
        except (StopIteration, MediaError):
            raise error from None
        if not opened.refused or opened.refused[0].source != source_of(error):
            raise error
        return sample, opened
