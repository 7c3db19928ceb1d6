"""``SafeDataset``, and the datasets that a wrapped dataset's methods return."""

from __future__ import annotations

import copy
import inspect
import logging
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper
from itertools import chain
from typing import Any, Protocol, SupportsIndex, TypeVar, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from qwen_vl_safe._pickling import public
from qwen_vl_safe._skipping.claims import Need
from qwen_vl_safe._skipping.copies import duplicate
from qwen_vl_safe._skipping.guard import Catch, Guard
from qwen_vl_safe._skipping.indexed import GuardedDataset, is_map_style
from qwen_vl_safe._skipping.origins import id_by_source, id_in, new_name
from qwen_vl_safe._skipping.pools import place_of
from qwen_vl_safe.errors import RequestError

Group = Callable[[int], Hashable]
Wrap = Callable[[Any, Group | None], Any]

# The methods of a ``datasets`` table that pick or reorder rows.
_REORDERING = (
    *("shuffle", "select", "sort", "shard", "take", "skip", "repeat", "filter"),
    "train_test_split",
)
_ORIGIN = "__qwen_vl_safe_origin__"
_logger = logging.getLogger("qwen_vl_safe")

_Sample_co = TypeVar("_Sample_co", covariant=True)


@dataclass(frozen=True, eq=False)
class _GroupByOrigin:
    group: Group
    origins: NDArray[np.int64]  # each row's index in the dataset that ``group`` was written for

    def __call__(self, index: int) -> Hashable:
        return self.group(int(self.origins[index]))


def _call_and_wrap(
    dataset: Any,
    group: Group | None,
    method: str,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    wrap: Wrap,
) -> Any:
    """Call the dataset's method, and ``wrap`` each dataset that it returns."""
    # ``group`` goes by index, so it must be known where each row of the result came from.
    tracked = group is not None and method in _REORDERING and hasattr(dataset, "add_column")
    reads_rows = method in ("sort", "filter") or bool(keywords.get("stratify_by_column"))
    subject = _numbered(dataset, reads_rows) if tracked else dataset
    result = getattr(subject, method)(*arguments, **keywords)

    def wrapped(derived: Any) -> Any:
        if group is None or derived is dataset:
            return wrap(derived, group)
        if tracked:
            origins = derived.with_format("numpy", columns=[_ORIGIN])[:][_ORIGIN]
            return wrap(dataset.select(origins), _GroupByOrigin(group, origins))
        return wrap(derived, _untracked_group(group, dataset, derived, method))

    if _is_derived(result, dataset):
        return wrapped(result)
    if isinstance(result, dict) and _all_derived(result.values(), dataset):
        return type(result)({name: wrapped(split) for name, split in result.items()})
    if type(result) in (list, tuple) and _all_derived(result, dataset):
        return type(result)(map(wrapped, result))
    return result


def _numbered(table: Any, with_rows: bool) -> Any:
    """A table of row numbers. Adding the rows themselves may rewrite them, so it is avoided."""
    numbers = np.arange(len(table))
    if not with_rows:
        return table.from_dict({_ORIGIN: numbers})
    layout = {**table.format}
    layout |= layout.pop("format_kwargs")
    return table.with_format(None).add_column(_ORIGIN, numbers).with_format(**layout)


def _is_derived(result: Any, dataset: Any) -> bool:
    if type(result) in (list, tuple, dict, np.ndarray, torch.Tensor):
        return False
    related = isinstance(result, (type(dataset), Dataset)) or isinstance(dataset, type(result))
    return related and is_map_style(result)


def _all_derived(results: Any, dataset: Any) -> bool:
    return len(results) > 0 and all(_is_derived(each, dataset) for each in results)


def _untracked_group(group: Group, dataset: Any, derived: Any, method: str) -> Group:
    if getattr(group, "__self__", None) is dataset and hasattr(derived, group.__name__):
        same_method: Group = getattr(derived, group.__name__)
        return same_method
    if method not in _REORDERING and len(derived) == len(dataset):
        return group
    _logger.warning(
        "group does not fit the rows that %s() gives, so a bad one among them has no stand-in; "
        "call it before wrapping the dataset",
        method,
    )
    return int  # each row is a group of its own


class _Indexed(Protocol[_Sample_co]):
    def __getitem__(self, index: int, /) -> _Sample_co: ...


@public
class SafeDataset(GuardedDataset[_Sample_co]):
    """Wraps a map-style dataset whose ``__getitem__`` loads the media.

    A stand-in depends only on ``seed``, the index and the attempt, so runs repeat. The dataset's
    other attributes show through, and datasets that its methods return are wrapped as it is.

    Args:
        dataset: Anything with ``__len__`` and ``__getitem__``.
        ledger: A folder in which to record every skip and repair.
        max_failure_rate: The share of records that may fail, beyond what chance explains. With 0,
            a bad record raises its own error.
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
        self._group, self._seed, self._name = group, seed, new_name(dataset)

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
        index = range(len(self))[wanted]
        load: Callable[[int], _Sample_co] = self.dataset.__getitem__
        fits = None if self._group is None else partial(_in_one_group, self._group, index)
        found = self._load_guarded(index, load, fits)
        if found is None:
            among = "in its group" if self._group else "in the dataset"
            raise self._guard.give_up(f"record {index} failed, and no other {among} loads")
        number, sample = found
        # A dataset that keeps its samples would otherwise give the same tensors twice.
        return sample if number == index else duplicate(sample)

    def _record_count(self) -> int:
        return len(self)

    def _record_id(self, number: int) -> object:
        part, index = place_of(self.dataset, number)
        if isinstance(part, GuardedDataset) and part._has_a_record_per_item():
            return part._record_id(index)
        return id_in(part, index)

    def _id_by_source(self, number: int, source: str) -> object:
        return id_by_source(self.dataset, number, source)

    def _need(self) -> Need:
        return Need.NOTHING

    def _wrapped(self) -> Any:
        return self.dataset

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
        return _call_and_wrap(self.dataset, self._group, name, arguments, keywords, self._around)

    def _around(self, dataset: Any, group: Group | None) -> SafeDataset[_Sample_co]:
        if dataset is self.dataset:
            return self
        twin = copy.copy(self)
        twin.dataset, twin._group, twin._guard = dataset, group, copy.copy(self._guard)
        twin._name = new_name(dataset)
        return twin


def _in_one_group(group: Group, index: int, other: int) -> bool:
    return group(other) == group(index)


def _column(values: list[Any], layout: str | None) -> Any:
    shapes = {getattr(value, "shape", None) for value in values}
    if layout not in ("torch", "numpy") or len(shapes) != 1 or None in shapes:
        return values
    return torch.stack(values) if layout == "torch" else np.stack(values)
