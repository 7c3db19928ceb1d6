"""A DataLoader's making of one batch, in a worker or in the loop's own process.

A loader makes each batch in one call of its fetcher, which reads the samples and collates them.
Guarding that call covers media that is loaded in either step, and leaves the dataset, the sampler
and the number of batches as they are.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterableDataset, get_worker_info

from qwen_vl_safe._loader import nesting
from qwen_vl_safe._skipping import hooks
from qwen_vl_safe._skipping.batches import BatchGuard
from qwen_vl_safe._skipping.claims import Claim, Fetch, Need, release
from qwen_vl_safe._skipping.entries import Entry, Records
from qwen_vl_safe._skipping.guard import Guard
from qwen_vl_safe._skipping.indexed import GuardedDataset, stand_in_order
from qwen_vl_safe._skipping.iterables import GuardedStream
from qwen_vl_safe._skipping.notes import Note, publish
from qwen_vl_safe._skipping.origins import Origin, id_by_source, id_in, id_of
from qwen_vl_safe._skipping.pools import Pool, parts_of, place_of
from qwen_vl_safe._skipping.totals import Failure
from qwen_vl_safe.errors import TooManyFailuresError

_STREAM = "_qwen_vl_safe_stream"  # the attribute of a fetcher


class Parcel(NamedTuple):
    """A batch about which there is something to say. torch pins the fields of a named tuple."""

    batch: Any
    notes: list[Note]
    claim: Claim | None
    failures: list[Failure]
    stop: Any = None  # an error in the batch's place. The record's own may be the one to raise.


class Ticket(hooks.Ticket):
    """All that a fetcher needs to know of its loader."""

    def __init__(
        self,
        collate: Callable[[Any], Any],
        pool: Pool | None,
        guard: Guard | None,
        names: list[str],
    ) -> None:
        self._collate, self._pool = collate, pool
        self._names = names  # of the dataset's parts
        self._skips = guard is not None
        self._batches = BatchGuard(guard or Guard.for_a_loader(None))

    def __call__(self, samples: Any) -> Any:
        if self._skips and type(samples) is list and len(samples) == 1:
            record = nesting.open_record()
            if record is not None:  # the collator may fail, or take the id out
                record.record_id = id_of(samples[0])
        return self._collate(samples)

    def fetch(self, fetch: Callable[..., Any], fetcher: Any, wanted: Any) -> Any:
        indices = None if self._pool is None else _indices_in(wanted, fetcher.auto_collation)
        with Fetch(fetcher.dataset, self._pool if indices else None, _sendable) as current:
            try:
                if indices:
                    batch = self._by_index(current, partial(fetch, fetcher), wanted, indices)
                elif self._skips and isinstance(fetcher.dataset, IterableDataset):
                    current.stream = self._stream_of(fetcher)
                    batch = self._from_stream(current.stream, fetch, fetcher, wanted)
                else:  # unguarded, or the dataset has keys of its own and no other can be named
                    batch = fetch(fetcher, wanted)
            except TooManyFailuresError as error:
                return Parcel(None, current.notes, current.claim, [], _sendable(error))
            except Exception:
                publish(current.notes)
                raise
        if current.notes or current.claim:
            return Parcel(batch, current.notes, current.claim, current.failures)
        return batch

    def _by_index(
        self, current: Fetch, fetch: Callable[[Any], Any], wanted: Any, indices: list[int]
    ) -> Any:
        pool = current.pool
        assert pool is not None
        pool.saw(indices)
        if not self._skips:
            try:
                return fetch(wanted)
            except Exception as error:
                if not self._batches.guard.blames_the_record(error):
                    raise
                release(error)
        size = len(current.dataset)
        origin, find_id = (
            partial(self._origin, current.dataset),
            partial(id_by_source, current.dataset),
        )
        among = Records(size, Need.EVIDENCE, origin, id_by_source=find_id)

        def load(chosen: list[int]) -> Any:
            return fetch(wanted if chosen == indices else _shaped_like(wanted, chosen))

        def stand_ins(bad: Entry[int]) -> Iterator[Entry[int]]:
            may_be_drawn = pool.indices()
            for other in stand_in_order(bad.position, size):
                if may_be_drawn[other]:
                    yield Entry(other, other, among)

        entries = [Entry(index, index, among) for index in indices]
        if self._skips:
            return self._batches.load(load, entries, stand_ins)
        return self._batches.mend(load, entries, stand_ins)

    def _origin(self, dataset: Any, index: int) -> Origin:
        part, number = place_of(dataset, index)
        if isinstance(part, GuardedDataset) and part._has_a_record_per_item():
            return part._origin(number)
        # A worker_init_fn may have changed the parts.
        names = zip(parts_of(dataset), self._names, strict=False)
        name = next((name for each, name in names if each is part), type(part).__name__)
        return Origin(name, number).with_id(id_in(part, number))

    def _stream_of(self, fetcher: Any) -> GuardedStream:
        if not hasattr(fetcher, _STREAM):
            stream = GuardedStream(fetcher, copy.copy(self._batches.guard), self._names[0])
            setattr(fetcher, _STREAM, stream)
        kept: GuardedStream = getattr(fetcher, _STREAM)
        return kept

    def _from_stream(
        self, stream: GuardedStream, fetch: Callable[..., Any], fetcher: Any, wanted: Any
    ) -> Any:
        # torch's own code cuts the batch. It gets a twin, since torchdata saves the real iterator.
        twin = copy.copy(fetcher)
        twin.dataset_iter, twin.collate_fn = stream, lambda entries: entries
        try:
            entries = fetch(twin, wanted)
        finally:
            fetcher.ended = twin.ended
        if fetcher.auto_collation:
            return stream.collate(self._collate, entries)
        return stream.collate(lambda samples: self._collate(samples[0]), [entries])


def _indices_in(wanted: Any, is_batch: bool) -> list[int] | None:
    """Without batching, a sampler may still give several indices for the dataset to load."""
    if not (is_batch or isinstance(wanted, list) or getattr(wanted, "ndim", 0) == 1):
        wanted = [wanted]
    try:
        return list(map(operator.index, wanted))
    except TypeError:
        return None


def _shaped_like(wanted: Any, indices: list[int]) -> Any:
    """The indices in the form in which the sampler gives them."""
    if isinstance(wanted, torch.Tensor):
        return wanted.new_tensor(indices if wanted.ndim else indices[0])
    if getattr(wanted, "ndim", 0):
        return torch.tensor(indices).numpy().astype(wanted.dtype)
    return indices[0] if hasattr(wanted, "__index__") else indices


def _sendable(error: Exception) -> object:
    """Not every error can be pickled, so it leaves a worker as torch's own errors do."""
    worker = get_worker_info()
    if worker is None:
        return error
    where = f"in DataLoader worker process {worker.id}"
    return ExceptionWrapper((type(error), error, error.__traceback__), where)  # type: ignore[no-untyped-call]
