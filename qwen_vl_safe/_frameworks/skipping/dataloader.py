"""Skipping in every torch ``DataLoader`` that serves training.

A DataLoader makes each batch in one call of its fetcher, which reads the samples and collates them,
in a worker or in the main process. Guarding that call covers media that is loaded in either step,
and leaves the dataset, the sampler and the number of batches as they are.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe._frameworks.skipping.purpose import current_purpose
from qwen_vl_safe._frameworks.skipping.settings import EVALUATION, make_guard
from qwen_vl_safe._ledger.ledger import STREAM
from qwen_vl_safe._runtime.logs import warn_once

_STATE = "_qwen_vl_safe"  # the attribute of a fetcher in which its guard is kept


@dataclass(frozen=True)
class _SkippingCollator:
    """Marks a DataLoader's fetchers as skipping. Its collator reaches them in every worker."""

    collate: Callable[[Any], Any]
    dataset_name: str | None
    sampled: Sequence[int] | None  # the only indices that the sampler draws, if it is a subset

    def __call__(self, samples: Any) -> Any:
        return self.collate(samples)


def _start_a_pass(call: Call) -> None:
    call()
    if (purpose := current_purpose()) == "inference":
        warn_once(
            "--skip gives no stand-ins to a DataLoader that seems to serve inference or an "
            "evaluation by generation, so a bad record there raises its error"
        )
        return
    iterator, name = call["self"], EVALUATION if purpose == "validation" else None
    iterator._collate_fn = _SkippingCollator(iterator._collate_fn, name, _subset(call["loader"]))


def _subset(loader: Any) -> Sequence[int] | None:
    """The indices that may stand in.

    If a sampler splits one dataset into training and validation, a stand-in must come from the same
    side.
    """
    from torch.utils.data import SubsetRandomSampler

    sampler = loader
    while (inner := _sampler_inside(sampler)) is not None:
        sampler = inner
    if isinstance(sampler, SubsetRandomSampler):
        return sampler.indices
    is_list = isinstance(sampler, (list, range)) and _as_indices(sampler[:1])
    return sampler if is_list else None


def _sampler_inside(outer: object) -> object:
    batches = getattr(outer, "batch_sampler", None)
    return getattr(outer, "sampler", None) if batches is None else batches


def _fetch_by_index(call: Call) -> Any:
    fetcher, wanted = call["self"], call["possibly_batched_index"]
    marker = fetcher.collate_fn
    if not (isinstance(marker, _SkippingCollator) and hasattr(fetcher.dataset, "__len__")):
        return call()
    is_batch = fetcher.auto_collation or isinstance(wanted, list)
    if not (indices := _as_indices(wanted if is_batch else [wanted])):
        return call()  # the dataset has keys of its own, so no other record can be named
    from qwen_vl_safe._skipping.batches import BatchGuard, Entry, stand_ins_among

    def load(indices: list[int]) -> Any:
        return call(possibly_batched_index=indices if is_batch else indices[0])

    def entry_at(index: int) -> Entry[int]:
        return Entry(index, index)

    size = len(fetcher.dataset)
    if _STATE not in vars(fetcher):
        setattr(fetcher, _STATE, BatchGuard(make_guard(marker.dataset_name), size))
    pool = range(size) if marker.sampled is None else marker.sampled
    stand_ins = partial(stand_ins_among, pool, entry_at)
    return getattr(fetcher, _STATE).load(load, list(map(entry_at, indices)), stand_ins)


def _as_indices(keys: Any) -> list[int] | None:
    try:
        return list(map(operator.index, keys))
    except TypeError:
        return None


def _fetch_from_stream(call: Call) -> Any:
    fetcher = call["self"]
    if not isinstance(fetcher.collate_fn, _SkippingCollator):
        return call()
    from qwen_vl_safe._skipping.iterables import GuardedStream

    if _STATE not in vars(fetcher):
        setattr(fetcher, _STATE, GuardedStream(fetcher, make_guard(STREAM)))
    stream = getattr(fetcher, _STATE)
    # torch's own code cuts the batch. It gets a twin, since torchdata saves the real iterator.
    twin = copy.copy(fetcher)
    twin.dataset_iter, twin.collate_fn = stream, lambda entries: entries
    try:
        entries = call(self=twin)
    finally:
        fetcher.ended = twin.ended
    if fetcher.auto_collation:
        return stream.collate(fetcher.collate_fn, entries)
    return stream.collate(lambda samples: fetcher.collate_fn(samples[0]), [entries])


_FETCH, _NEEDS = "torch.utils.data._utils.fetch", ("self", "possibly_batched_index")
HOOKS = (
    Hook(
        "torch.utils.data.dataloader",
        "_BaseDataLoaderIter.__init__",
        ("self", "loader"),
        _start_a_pass,
    ),
    Hook(_FETCH, "_MapDatasetFetcher.fetch", _NEEDS, _fetch_by_index),
    Hook(_FETCH, "_IterableDatasetFetcher.fetch", _NEEDS, _fetch_from_stream),
)
