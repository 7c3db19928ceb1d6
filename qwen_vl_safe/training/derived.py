"""Datasets that a wrapped dataset's methods return, and the groups of their records."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset

Group = Callable[[int], Hashable]
Wrap = Callable[[Any, Group | None], Any]

# The methods of a ``datasets`` table that pick or reorder rows.
_REORDERING = (
    *("shuffle", "select", "sort", "shard", "take", "skip", "repeat", "filter"),
    "train_test_split",
)
_ORIGIN = "__qwen_vl_safe_origin__"
_logger = logging.getLogger("qwen_vl_safe")


@dataclass(frozen=True, eq=False)
class _GroupByOrigin:
    group: Group
    origins: NDArray[np.int64]  # each row's index in the dataset that ``group`` was written for

    def __call__(self, index: int) -> Hashable:
        return self.group(int(self.origins[index]))


def is_map_style(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return indexed and not isinstance(dataset, IterableDataset)


def call_and_wrap(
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


def _untracked_group(group: Group, dataset: Any, derived: Any, method: str) -> Group | None:
    if getattr(group, "__self__", None) is dataset and hasattr(derived, group.__name__):
        same_method: Group = getattr(derived, group.__name__)
        return same_method
    if method not in _REORDERING and len(derived) == len(dataset):
        return group
    _logger.warning(
        "group does not fit the rows that %s() gives, so their stand-ins come from any group; "
        "call it before wrapping the dataset",
        method,
    )
    return None
