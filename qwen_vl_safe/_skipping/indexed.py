"""What ``SafeDataset`` and ``ChatDataset`` share: which record stands in for which."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset

from qwen_vl_safe._skipping.claims import Need, current_fetch, own_fetch
from qwen_vl_safe._skipping.entries import Entry, Records
from qwen_vl_safe._skipping.guard import Guard
from qwen_vl_safe._skipping.origins import Origin
from qwen_vl_safe._skipping.pools import Mask, Pool
from qwen_vl_safe._skipping.settings import skip_mode

_Sample = TypeVar("_Sample")
_Sample_co = TypeVar("_Sample_co", covariant=True)


def is_map_style(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return indexed and not isinstance(dataset, IterableDataset)


def stand_in_order(index: int, count: int, seed: int = 0) -> Iterator[int]:
    """Every number below ``count`` but ``index``, once, in an order that needs no table."""
    chooser = random.Random(f"{seed}:{index}")
    start, stride = chooser.randrange(count), chooser.randrange(1, count + 1)
    while math.gcd(stride, count) != 1:
        stride += 1
    for attempt in range(count):
        other = (start + attempt * stride) % count
        if other != index:
            yield other


class GuardedDataset(Dataset[_Sample_co]):
    """A map-style dataset that replaces its bad records.

    A subclass sets the three attributes, describes its records, and calls ``_load_guarded``.
    """

    _guard: Guard
    _seed: int
    _name: str | None = None  # in the log and the ledger; older pickles lack it

    def _record_count(self) -> int:
        raise NotImplementedError

    def _record_id(self, number: int) -> object:
        """The id of a record, which may be bad in any way; or None."""
        raise NotImplementedError

    def _id_by_source(self, number: int, source: str) -> object:
        return None

    def _need(self) -> Need:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def _has_a_record_per_item(self) -> bool:
        return len(self) == self._record_count()

    def _item_of(self, number: int) -> int:
        """The index of the item that holds a record."""
        return number

    def _origin(self, number: int) -> Origin:
        return Origin(self._name or type(self).__name__, number).with_id(self._record_id(number))

    def _stand_in_order(self, number: int) -> Iterator[int]:
        return stand_in_order(number, self._record_count(), self._seed)

    def _load_guarded(
        self,
        number: int,
        load: Callable[[int], _Sample],
        fits: Callable[[int], bool] | None = None,
        *,
        is_optional: bool = False,
    ) -> tuple[int, _Sample] | None:
        """The number and sample of this record, or of its stand-in. None if no record loads.

        Args:
            number: The record that is wanted.
            load: Loads a record by its number.
            fits: Whether a record may stand in, if not all may.
            is_optional: The item can do without the record, as a pack can.
        """
        among = _OwnRecords(self, fits, is_optional)
        found = self._guard.first_to_load(load, among.entry(number), among.stand_ins(number))
        return None if found is None else (found[0].position, found[1])

    def _load_alone(
        self, number: int, load: Callable[[int], _Sample]
    ) -> tuple[int, _Sample] | None:
        """The same for a record that is left out of its item if it is bad, with no stand-in."""
        loaded = self._guard.attempt(load, _OwnRecords(self, None, True).entry(number))
        return None if loaded is None else (number, loaded.sample)


class _OwnRecords:
    """A dataset's records, as the loader that is at work, if any, may draw them."""

    def __init__(
        self, dataset: GuardedDataset[Any], fits: Callable[[int], bool] | None, is_optional: bool
    ) -> None:
        self._dataset, self._fits, self._is_optional = dataset, fits, is_optional
        self._fetch = current_fetch()
        need, no_stand_in = dataset._need(), None
        if need == Need.TRAINING and self._fetch is None and skip_mode() != "always":
            no_stand_in = (
                "add_generation_prompt=True asks for its answer. If any record will do, wrap the "
                "dataset in SafeDataset"
            )
        size = dataset._record_count()
        self._records = Records(
            size, need, dataset._origin, self._hands_up, no_stand_in, dataset._id_by_source
        )

    def entry(self, number: int) -> Entry[int]:
        return Entry(number, number, self._records)

    def stand_ins(self, number: int) -> Iterator[Entry[int]]:
        dataset = self._dataset
        share = None
        if self._fetch is not None and self._fetch.pool is not None:
            share = self._share(self._fetch.pool)
            if share is None and self._is_optional:
                return
        for other in dataset._stand_in_order(number):
            may_be_drawn = share is None or share[dataset._item_of(other)]
            if may_be_drawn and (self._fits is None or self._fits(other)):
                yield self.entry(other)

    def _hands_up(self) -> bool:
        """Inside a dataset of the user's own, only the loader's indices show what it may draw.

        But the loader knows nothing of groups and packs.
        """
        if self._fetch is None or self._fetch.pool is None or self._fetch is not own_fetch():
            return False
        if self._fits is not None or self._is_optional:
            return False
        return self._share(self._fetch.pool) is None

    def _share(self, pool: Pool) -> Mask | None:
        if self._is_optional or self._dataset._has_a_record_per_item():
            return pool.share_of(self._dataset)
        return None  # a subclass numbers its items in its own way
