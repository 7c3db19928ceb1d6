"""Which records a DataLoader may draw, since only those may stand in.

A sampler or a ``Subset`` often splits one dataset into training and validation.
"""

from __future__ import annotations

import copy
import random
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    Sampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe.errors import is_machine_fault, summary_of

Mask = NDArray[np.bool_]

# Their samplers only order, share out and batch what they are given.
_PLAIN_PACKAGES = ("torch", "torchdata", "accelerate", "transformers", "trl", "swift")
_RECENT_INDICES = 256


class Pool:
    """The indices that a loader's sampler may draw. They are worked out at the first bad record."""

    def __init__(self, sampler: Any, dataset: Any, is_needed: bool) -> None:
        self._sampler, self._dataset = _innermost(sampler), dataset
        self._is_needed = is_needed  # as far as can be seen from the loader
        self._drawn: Mask | None = None
        self._recent: deque[Any] = deque(maxlen=_RECENT_INDICES)
        self._shares: dict[int, Mask | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker gets the indices, since a sampler need not be fit to pickle."""
        if self._is_needed or _is_plain(self._sampler):
            self._work_out()
        return {**vars(self), "_sampler": None, "_shares": {}}

    def saw(self, indices: Iterable[Any]) -> None:
        if self._drawn is None:
            self._recent.extend(indices)

    def indices(self) -> Mask:
        self._work_out()
        if self._drawn is not None:
            return self._drawn
        return _mask(self._recent, len(self._dataset))

    def share_of(self, part: object) -> Mask | None:
        """The items of ``part`` that may be drawn. None if a dataset of unknown ways holds it."""
        if id(part) not in self._shares or self._drawn is None:
            drawn = np.flatnonzero(self.indices())
            found = [items for each, items in _shares(self._dataset, drawn) if each is part]
            assert isinstance(part, Sized)
            self._shares[id(part)] = _mask(np.concatenate(found), len(part)) if found else None
        return self._shares[id(part)]

    def _work_out(self) -> None:
        sampler, self._sampler = self._sampler, None
        if sampler is None:
            return
        try:
            self._drawn = _drawn_by(sampler, len(self._dataset))
        except Exception as error:
            if is_machine_fault(error):
                raise
            warn_once(
                f"cannot list what {type(sampler).__name__} draws ({summary_of(error)}), so "
                "stand-ins come from the records that it has drawn of late"
            )


def _is_plain(sampler: object) -> bool:
    if isinstance(sampler, (torch.Tensor, Dataset)):  # of the indices themselves
        return False
    return type(sampler).__module__.partition(".")[0] in _PLAIN_PACKAGES


def _innermost(sampler: Any) -> Any:
    while _is_plain(sampler):
        inner = getattr(sampler, "batch_sampler", None)
        if inner is None:
            inner = getattr(sampler, "sampler", None)
        if inner is None:
            break
        sampler = inner
    return sampler


def _drawn_by(sampler: Any, size: int) -> Mask:
    if not _is_plain(sampler):
        with _random_states_kept():
            # It may have no end.
            most = len(sampler) if isinstance(sampler, Sized) else 2 * size
            return _mask(islice(_twin(sampler), min(most, 64 * size)), size)
    if isinstance(sampler, SubsetRandomSampler):
        return _mask(sampler.indices, size)
    if isinstance(sampler, WeightedRandomSampler):
        return _mask(np.flatnonzero(sampler.weights.cpu().numpy()), size)
    source = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
    mask = np.zeros(size, bool)
    mask[: len(source) if isinstance(source, Sized) else size] = True
    return mask


def _mask(draws: Iterable[Any], size: int) -> Mask:
    """Each draw is an index or a batch of them."""
    mask = np.zeros(size, bool)
    if isinstance(draws, np.ndarray):
        mask[draws] = True
        return mask
    for draw in draws:
        mask[np.asarray(draw, np.int64)] = True
    return mask


def _twin(sampler: Any) -> Any:
    """A copy that can be run to its end without moving the original.

    ``deepcopy`` would also copy any dataset or model that the sampler refers to.
    """
    if isinstance(sampler, Iterator) and not isinstance(sampler, Sampler):
        raise TypeError("it can be read only once")
    twin = copy.copy(sampler)
    for name, value in list(getattr(twin, "__dict__", {}).items()):
        if isinstance(value, (Sampler, Iterator)) or name.endswith("sampler"):
            vars(twin)[name] = _twin(value)
        else:
            vars(twin)[name] = _own_state(value)
    return twin


def _own_state(value: Any, depth: int = 2) -> Any:
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    if isinstance(value, (random.Random, np.random.RandomState, np.random.Generator)):
        return copy.deepcopy(value)
    if isinstance(value, torch.Tensor):
        return value.clone()
    if depth and type(value) is list:  # of buckets, which it may shuffle or use up
        return [_own_state(each, depth - 1) for each in value]
    if isinstance(value, (list, dict, set, deque, np.ndarray)):
        value = copy.copy(value)
    if depth and isinstance(value, dict):
        value.update({key: _own_state(each, depth - 1) for key, each in value.items()})
    return value


@contextmanager
def _random_states_kept() -> Iterator[None]:
    """Inside, the global generators give the same numbers in every run."""
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)


def is_indexed_like(dataset: object, kind: type[Any]) -> bool:
    """Whether it is of that class, and no subclass has changed what its indices mean."""
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__


def parts_of(dataset: Any) -> Iterator[Any]:
    """The datasets inside any ``Subset`` and ``ConcatDataset``."""
    if is_indexed_like(dataset, Subset):
        yield from parts_of(dataset.dataset)
    elif is_indexed_like(dataset, ConcatDataset):
        for each in dataset.datasets:
            yield from parts_of(each)
    else:
        yield dataset


def place_of(dataset: Any, index: int) -> tuple[Any, int]:
    """The part that holds an item, and the item's index there."""
    if is_indexed_like(dataset, Subset):
        return place_of(dataset.dataset, int(dataset.indices[index]))
    if is_indexed_like(dataset, ConcatDataset):
        index = range(len(dataset))[index]
        number = bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[number - 1] if number else 0
        return place_of(dataset.datasets[number], index - start)
    return dataset, index


def _shares(dataset: Any, items: NDArray[np.intp]) -> Iterator[tuple[Any, NDArray[np.intp]]]:
    """Each dataset from this one inwards, with its own indices for these items."""
    yield dataset, items
    if is_indexed_like(dataset, Subset):
        yield from _shares(dataset.dataset, np.asarray(dataset.indices, np.intp)[items])
    elif is_indexed_like(dataset, ConcatDataset):
        start = 0
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            yield from _shares(part, items[(start <= items) & (items < end)] - start)
            start = end
    elif hasattr(type(dataset), "_wrapped"):  # a SafeDataset
        yield from _shares(dataset._wrapped(), items)
