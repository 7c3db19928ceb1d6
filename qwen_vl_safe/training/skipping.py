"""A bad record gives way to a good one, so that every rank takes the same number of steps."""

from __future__ import annotations

import copy
import inspect
import math
import os
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial, update_wrapper
from itertools import chain
from typing import Any, Protocol, SupportsIndex, TypeVar, overload

import numpy as np
import torch
from torch.utils.data import Dataset

from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.training.copies import duplicate
from qwen_vl_safe.training.derived import Group, call_and_wrap, is_map_style
from qwen_vl_safe.training.guard import Catch, Guard
from qwen_vl_safe.training.spares import Spares

_Record = TypeVar("_Record")
_Sample = TypeVar("_Sample")
_Sample_co = TypeVar("_Sample_co", covariant=True)


class _Indexed(Protocol[_Sample_co]):
    def __getitem__(self, index: int, /) -> _Sample_co: ...


class SafeDataset(Dataset[_Sample_co]):
    """Wraps a map-style dataset whose ``__getitem__`` loads the media.

    A stand-in depends only on ``seed``, the index and the attempt, so runs repeat. The dataset's
    other attributes show through, and datasets that its methods return are wrapped as it is.

    Args:
        dataset: Anything with ``__len__`` and ``__getitem__``.
        ledger: A folder in which to record every skip and repair.
        max_failure_rate: The share of records that may fail, beyond what chance explains.
        catch: Error types that mean a bad record, besides ``MediaError`` and ``OSError``.
        group: A function of the index. A stand-in comes from the failed record's group.
        seed: Decides the stand-ins.

    Raises:
        RequestError: An argument is wrong, or the ledger folder cannot be written.
    """

    def __init__(
        self,
        dataset: _Indexed[_Sample_co],
        *,
        ledger: str | os.PathLike[str] | None = None,
        max_failure_rate: float = 0.05,
        catch: Catch = (),
        group: Callable[[int], Hashable] | None = None,
        seed: int = 0,
    ) -> None:
        if not is_map_style(dataset):
            raise RequestError(
                "SafeDataset needs a map-style dataset; for an iterable, use safe_map"
            )
        if group is not None and not callable(group):
            raise RequestError("group must be a function from an index to its group")
        self.dataset: Any = dataset
        self._guard = Guard(ledger, max_failure_rate, catch)
        self._group, self._seed = group, seed

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[_Sample_co]:
        # Python's own way would take an IndexError from a record for the end of the dataset.
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: SupportsIndex) -> _Sample_co: ...
    @overload
    def __getitem__(self, index: str | slice | Iterable[int]) -> Any: ...
    def __getitem__(self, index: Any) -> Any:
        """A sample; several, for a slice or a list of indices; or a table's column, as it is.

        Raises:
            TooManyFailuresError: The budget is spent, a mount is lost, or no other record loads.
            IndexError: There is no such record.
        """
        if isinstance(index, str):
            return self.dataset[index]
        if isinstance(index, slice):
            index = range(len(self))[index]
        if isinstance(index, Iterable) and getattr(index, "ndim", 1) > 0:
            return self._as_the_dataset_would([self._sample(each) for each in index])
        return self._sample(index)

    def __getattr__(self, name: str) -> Any:
        # Not dunder names: the wrapped dataset's __getitems__ would bypass the guard.
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        value = getattr(self.dataset, name)
        # The second is a method as another SafeDataset inside this one shows it.
        if inspect.ismethod(value) or (
            isinstance(value, partial) and hasattr(value, "__wrapped__")
        ):
            return update_wrapper(partial(self._call_method, name), value, updated=())
        return value

    def _sample(self, wanted: SupportsIndex) -> _Sample_co:
        size = len(self)
        index = range(size)[wanted]
        load: Callable[[int], _Sample_co] = self.dataset.__getitem__
        for candidate in chain([index], self._stand_ins(index)):
            if loaded := self._guard.attempt(
                load, candidate, candidate, dataset_size=size, is_stand_in=candidate != index
            ):
                # A dataset that keeps its samples would otherwise give the same tensors twice.
                return loaded.sample if candidate == index else duplicate(loaded.sample)
        among = "in its group" if self._group else "in the dataset"
        raise self._guard.give_up(f"record {index} failed, and no other {among} loads")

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

    def _as_the_dataset_would(self, samples: list[Any]) -> Any:
        """A ``datasets`` table gives several rows as a dict of columns."""
        columns = getattr(self.dataset, "column_names", None)
        if columns is None or not all(isinstance(sample, Mapping) for sample in samples):
            return samples
        names = dict.fromkeys(chain.from_iterable(samples) if samples else columns)
        settings = getattr(self.dataset, "format", None)
        layout = settings.get("type") if isinstance(settings, Mapping) else None
        return {name: _column([sample.get(name) for sample in samples], layout) for name in names}

    def _call_method(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return call_and_wrap(self.dataset, self._group, name, arguments, keywords, self._around)

    def _around(self, dataset: Any, group: Group | None) -> SafeDataset[_Sample_co]:
        if dataset is self.dataset:
            return self
        twin = copy.copy(self)
        twin.dataset, twin._group, twin._guard = dataset, group, copy.copy(self._guard)
        return twin


def _column(values: list[Any], layout: str | None) -> Any:
    shapes = {getattr(value, "shape", None) for value in values}
    if layout not in ("torch", "numpy") or len(shapes) != 1 or None in shapes:
        return values
    return torch.stack(values) if layout == "torch" else np.stack(values)


def safe_map(
    transform: Callable[[_Record], _Sample],
    records: Iterable[_Record],
    *,
    ledger: str | os.PathLike[str] | None = None,
    max_failure_rate: float = 0.05,
    catch: Catch = (),
    keep_count: bool = True,
) -> Iterator[_Sample]:
    """Like ``map``, but it goes on past bad records.

    Args:
        transform: Loads one record. In a burst of failures it is called again on a few records
            that loaded earlier, to tell bad records from a lost mount.
        records: Any iterable. A record's ``"id"``, if it has one, goes into the ledger.
        ledger: A folder in which to record every skip and repair.
        max_failure_rate: The share of records that may fail, beyond what chance explains.
        catch: Error types that mean a bad record, besides ``MediaError`` and ``OSError``.
        keep_count: Give a copy of a recent good sample for each record that is skipped.

    Raises:
        TooManyFailuresError: While iterating: the budget is spent, a mount is lost, or there is
            no good sample to repeat.
        RequestError: An argument is wrong, or the ledger folder cannot be written.
    """
    if not callable(transform):
        raise RequestError("the first argument of safe_map is the function to apply to each record")
    return _mapped(transform, records, Guard(ledger, max_failure_rate, catch), keep_count)


def _mapped(
    transform: Callable[[_Record], _Sample],
    records: Iterable[_Record],
    guard: Guard,
    keep_count: bool,
) -> Iterator[_Sample]:
    spares: Spares[_Sample] = Spares()
    owed = 0
    for position, record in enumerate(records):
        record_id = record.get("id") if isinstance(record, Mapping) else None
        if loaded := guard.attempt(transform, record, position, record_id):
            if keep_count:
                spares.offer(loaded.sample)
            yield loaded.sample
        elif keep_count:
            owed += 1
        while owed and spares:
            owed -= 1
            yield spares.take()
    if owed:
        raise guard.give_up(f"all {owed} records failed, so there is none to repeat")
