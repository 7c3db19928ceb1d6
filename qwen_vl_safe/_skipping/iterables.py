"""Skipping in an iterable dataset that someone else wrote, and whose batches someone else collates.

If the collator loads the media, the samples are only names, and any of them can be loaded again.

If the dataset loads the media, it is nearly always a generator, which its first error ends for
good. So while it makes a sample, an unreadable item becomes a placeholder, and that sample is then
thrown away. This is only right if the placeholder is in the very sample that comes next. A dataset
that reads ahead, as a shuffle buffer of loaded samples does, would hand it out later as a good one.
Such a dataset gives itself away by loading more than its sample holds, and its errors are raised.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol, TypeVar

from PIL import Image

from qwen_vl_safe import errors
from qwen_vl_safe._loader import nesting
from qwen_vl_safe._loader.nesting import OpenRecord
from qwen_vl_safe._skipping.batches import BatchGuard, Entry
from qwen_vl_safe._skipping.guard import Guard, Success
from qwen_vl_safe._skipping.stream import RecentSamples
from qwen_vl_safe.errors import MediaError, cause_of
from qwen_vl_safe.repairs import Repair

_Batch = TypeVar("_Batch")

_CANNOT_GO_ON = (
    "No record can stand in for it, since this iterable dataset loads ahead of what it yields or "
    "cannot go on after an error; load with `safe_map` inside it."
)


class Reading(Protocol):
    """A dataset and its iterator, as a DataLoader's fetcher holds them. It may swap the second."""

    dataset: Any
    dataset_iter: Iterator[Any]


class GuardedStream:
    """An iterator of entries, and the batches made of them. It yields one for each sample."""

    def __init__(self, reading: Reading, guard: Guard) -> None:
        self._reading, self._guard, self._batches = reading, guard, BatchGuard(guard)
        self._position = 0
        self._has_loaded = self._reads_ahead = False
        self._waiting: deque[Entry[Any]] = deque()  # read early, in search of a stand-in
        self._spares: RecentSamples[Entry[Any]] = RecentSamples()

    def __iter__(self) -> GuardedStream:
        return self

    def __next__(self) -> Entry[Any]:
        return self._waiting.popleft() if self._waiting else self._read()

    def collate(self, collate: Callable[[list[Any]], _Batch], entries: list[Entry[Any]]) -> _Batch:
        def stand_ins(bad: Entry[Any]) -> Iterator[Entry[Any]]:
            yield from (self._spares.take() for _ in range(len(self._spares)))
            yield from (replace(entry) for entry in (*entries, *self._waiting))
            for entry in iter(self._read, None):
                self._waiting.append(entry)
                yield entry

        batch = self._batches.load(collate, entries, stand_ins)
        for entry in entries:
            if not entry.is_bad:
                self._spares.offer(entry)
        return batch

    def _read(self) -> Entry[Any]:
        sample, opened = self._next_sample() if self._has_loaded else self._early_sample()
        record_id = sample.get("id") if isinstance(sample, Mapping) else None
        entry = Entry(sample, self._position, record_id)
        self._position += 1
        if (placeholder := _forced_placeholder(opened)) is None:
            self._guard.report(Success(sample), opened, entry.position, record_id)
        elif self._reads_ahead:
            raise _with_advice(_error_behind(placeholder))
        else:
            self._guard.attempt(_raise_error_behind, placeholder, entry.position, record_id)
            entry.is_bad = True
        return entry

    def _early_sample(self) -> tuple[Any, OpenRecord]:
        """Until a dataset has loaded something, it may be one that reads ahead and handles its own
        errors. So it runs as it is, and starts again with placeholders only if that fails.
        """
        try:
            return self._sample(spares_a_generator=False)
        except MediaError as error:
            self._reading.dataset_iter = again = iter(self._reading.dataset)
            deque(islice(again, self._position), maxlen=0)  # the samples that it has given
            try:
                return self._next_sample()
            except StopIteration:  # it can be read only once
                raise _with_advice(error) from None

    def _next_sample(self) -> tuple[Any, OpenRecord]:
        try:
            return self._sample(spares_a_generator=not self._reads_ahead)
        except MediaError as error:
            _with_advice(error)
            raise

    def _sample(self, spares_a_generator: bool) -> tuple[Any, OpenRecord]:
        with nesting.loading_record(spares_a_generator) as opened:
            sample = next(self._reading.dataset_iter)
        self._has_loaded |= opened.calls > 0
        self._reads_ahead |= opened.calls > 1 and opened.calls > _count_media(sample)
        return sample, opened


def _count_media(value: object) -> int:
    """How many images and videos a sample can be seen to hold."""
    if isinstance(value, Mapping):
        grids = [grid for key, grid in value.items() if str(key).endswith("_grid_thw")]
        in_grids = sum(len(grid) for grid in grids if grid is not None)
        return in_grids or sum(map(_count_media, value.values()))
    if isinstance(value, (list, tuple)):
        return sum(map(_count_media, value))
    return int(isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 3)


def _forced_placeholder(opened: OpenRecord) -> Repair | None:
    """The placeholder that we forced into a sample, if any.

    One that a skip helper inside the dataset has dealt with does not count.
    """
    own = (heard.repair for heard in opened.heard if heard.is_own and not heard.written_to)
    placeholders = (repair for repair in own if repair.kind == "placeholder")
    return next(placeholders, None) if opened.forced_placeholders else None


def _error_behind(placeholder: Repair) -> MediaError:
    kind, _, cause = placeholder.detail.partition(": ")
    error: MediaError = getattr(errors, kind, MediaError)(f"{placeholder.source}: {cause}")
    error._source, error._cause = placeholder.source, cause
    return error


def _raise_error_behind(placeholder: Repair) -> None:
    raise _error_behind(placeholder)


def _with_advice(error: MediaError) -> MediaError:
    error._cause = cause_of(error)
    error.args = (f"{error}. {_CANNOT_GO_ON}",)
    return error
