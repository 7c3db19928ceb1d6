"""A DataLoader's handing of batches to its loop, where a stand-in is allowed or refused."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from qwen_vl_safe._skipping import evidence
from qwen_vl_safe._skipping.claims import own_fetch, unwrapped
from qwen_vl_safe._skipping.fetching import Parcel, Ticket
from qwen_vl_safe._skipping.guard import Guard
from qwen_vl_safe._skipping.indexed import GuardedDataset, is_map_style
from qwen_vl_safe._skipping.iterables import unsharded
from qwen_vl_safe._skipping.notes import publish
from qwen_vl_safe._skipping.origins import name_of
from qwen_vl_safe._skipping.pools import Pool, parts_of
from qwen_vl_safe._skipping.settings import failure_rate
from qwen_vl_safe._skipping.totals import Totals
from qwen_vl_safe.errors import drop_tracebacks

_GUARD = "_qwen_vl_safe_guard"  # on the loader, so that without workers its counts outlast a pass


class Passes:
    """The passes of one of a DataLoader's iterators."""

    def __init__(self, loader: Any, skips: bool) -> None:
        self._skips = skips
        self._loader = weakref.ref(loader)  # it may hold the iterator, whose end stops the workers
        self._habits = evidence.habits_of(loader)
        self._resumes_from = getattr(loader, "next_iter_state", None)
        self.start_again()

    def start_again(self) -> None:
        self._loop, self._totals = evidence.Loop(self._habits), Totals()

    def ticket_for(self, loader: Any) -> Ticket:
        dataset, pool = loader.dataset, None
        parts = list(parts_of(unsharded(dataset)))
        if is_map_style(dataset):
            is_needed = self._skips or any(isinstance(part, GuardedDataset) for part in parts)
            pool = Pool(loader._index_sampler, dataset, is_needed)
        if not self._skips:
            return Ticket(loader.collate_fn, pool, None, [])
        names = [name_of(part) for part in parts]
        if evidence.stated_purpose() in ("loss", "results"):
            names = [f"evaluation {name}" for name in names]
        guard = vars(loader).setdefault(_GUARD, Guard.for_a_loader(failure_rate()))
        return Ticket(loader.collate_fn, pool, guard, names)

    def next_batch(self, take: Callable[[Any], Any], iterator: Any) -> Any:
        if self._is_replaying():
            batch = take(iterator)
            return batch.batch if type(batch) is Parcel else batch
        self._loop.asks_for_a_batch()
        try:
            batch = take(iterator)
        except StopIteration:
            self._loop.ends()
            self._totals.check()
            raise
        return self._open(batch) if type(batch) is Parcel else batch

    def _is_replaying(self) -> bool:
        """torchdata resumes some loaders by taking the batches of the earlier run again."""
        if self._resumes_from is None:
            return False
        if getattr(self._loader(), "next_iter_state", None) is not self._resumes_from:
            self._resumes_from = None
        return self._resumes_from is not None

    def _open(self, parcel: Parcel) -> Any:
        claim, outer = parcel.claim, own_fetch()
        if outer is not None:  # this loader lies inside the dataset of another, which decides
            outer.notes += parcel.notes
            if claim is not None:
                outer.add_claim(unwrapped(claim.error), claim.need)
        elif claim is not None and not self._loop.permits(claim):
            publish(note.as_refusal() for note in parcel.notes)
            raise claim.refusal(evidence.stated_purpose())
        else:
            publish(parcel.notes)
        self._totals.add(parcel.failures)
        if parcel.stop is not None:
            raise unwrapped(parcel.stop)
        if claim is not None and isinstance(claim.error, Exception):
            drop_tracebacks(claim.error)
        return parcel.batch
