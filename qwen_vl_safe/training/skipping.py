"""A bad record gives way to a good one, so that every rank takes the same number of steps."""

from __future__ import annotations

import copy
import math
import os
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset

from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.training.guard import Catch, Guard

_Record = TypeVar("_Record")
_Sample = TypeVar("_Sample")


class SafeDataset(Dataset[Any]):
    """Wraps a map-style dataset whose ``__getitem__`` loads the media.

    A stand-in depends only on ``seed``, the index and the attempt, so runs repeat. With ``group``,
    a function of the index, it comes from the same group as the record that failed.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        ledger: str | os.PathLike[str] | None = None,
        max_failure_rate: float = 0.05,
        catch: Catch = (),
        group: Callable[[int], Hashable] | None = None,
        seed: int = 0,
    ) -> None:
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexed or isinstance(dataset, IterableDataset):
            raise RequestError(
                "SafeDataset needs a map-style dataset; for an iterable, use safe_map"
            )
        if group is not None and not callable(group):
            raise RequestError("group must be a function from an index to its group")
        self.dataset = dataset
        self._guard = Guard(ledger, max_failure_rate, catch)
        self._group, self._seed = group, seed

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        for candidate in chain([index], self._stand_ins(index)):
            for sample in self._guard.attempt(
                partial(self.dataset.__getitem__, candidate), candidate
            ):
                return sample
        among = "in its group" if self._group else "in the dataset"
        raise self._guard.give_up(f"record {index} failed, and no other {among} loads")

    def __getattr__(self, name: str) -> Any:
        # Not dunder names: the wrapped dataset's __getitems__ would bypass the guard.
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def _stand_ins(self, index: int) -> Iterator[int]:
        """Every other record of the group once, in an order that needs no table."""
        count, chooser = len(self), random.Random(f"{self._seed}:{index}")
        start, stride = chooser.randrange(count), chooser.randrange(1, count + 1)
        while math.gcd(stride, count) != 1:
            stride += 1
        group = self._group or (lambda _: None)
        wanted = group(index)
        for attempt in range(count):
            candidate = (start + attempt * stride) % count
            if candidate != index and group(candidate) == wanted:
                yield candidate


def safe_map(
    transform: Callable[[_Record], _Sample],
    records: Iterable[_Record],
    *,
    ledger: str | os.PathLike[str] | None = None,
    max_failure_rate: float = 0.05,
    catch: Catch = (),
    keep_count: bool = True,
) -> Iterator[_Sample]:
    """Like ``map``. With ``keep_count``, a good sample is repeated for each one that is skipped."""
    if not callable(transform):
        raise RequestError("the first argument of safe_map is the function to apply to each record")
    return _mapped(transform, records, Guard(ledger, max_failure_rate, catch), keep_count)


def _mapped(
    transform: Callable[[_Record], _Sample],
    records: Iterable[_Record],
    guard: Guard,
    keep_count: bool,
) -> Iterator[_Sample]:
    spare: list[_Sample] = []
    owed = 0
    for position, record in enumerate(records):
        record_id = record.get("id") if isinstance(record, Mapping) else None
        samples = guard.attempt(partial(transform, record), position, record_id)
        if keep_count:
            owed += not samples
            spare = [_shallow_copy(sample) for sample in samples] or spare
        yield from samples
        while owed and spare:
            owed -= 1
            yield _shallow_copy(spare[0])
    if owed:
        raise guard.give_up(f"all {owed} records failed, so there is none to repeat")


def _shallow_copy(sample: _Sample) -> _Sample:
    """Collators pop keys, which must not empty a sample that is still to be repeated."""
    return copy.copy(sample) if isinstance(sample, (Mapping, list)) else sample
