"""Gives the ``Trainer``'s grouping by length the lengths that a ``ChatDataset`` knows.

It takes ready lengths from a ``datasets`` table alone. Any other dataset it would decode from end
to end, and it would then find each sample to have a length of 1.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from qwen_vl_safe._runtime.imports import wrap_on_import
from qwen_vl_safe._skipping.indexed import GuardedDataset
from qwen_vl_safe._skipping.pools import is_indexed_like, parts_of


@functools.cache
def offer_lengths_to_the_trainer() -> None:
    for sampler in ("LengthGroupedSampler", "DistributedLengthGroupedSampler"):
        path = f"{sampler}.__init__"
        wrap_on_import("transformers.trainer_pt_utils", path, _group, optional=True)
    wrap_on_import("transformers.trainer", "Trainer._get_train_sampler", _rebalance)


def _group(start: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
    call = inspect.signature(start).bind(*arguments, **keywords)
    dataset = call.arguments.get("dataset")
    if call.arguments.get("lengths") is None and holds_a_chat_dataset(dataset):
        call.arguments["lengths"] = _lengths_of(dataset)
    start(*call.args, **call.kwargs)


def _rebalance(make: Callable[..., Any], trainer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """This strategy reads the lengths before it makes its sampler, and keeps nothing else."""
    if getattr(trainer.args, "train_sampling_strategy", None) != "batch_rebalance":
        return make(trainer, *arguments, **keywords)
    dataset = arguments[0] if arguments else keywords.get("train_dataset")
    if dataset is None:
        dataset = trainer.train_dataset
    if not holds_a_chat_dataset(dataset):
        return make(trainer, *arguments, **keywords)
    key = getattr(trainer.processing_class, "model_input_names", ["input_ids"])[0]
    return make(trainer, [{key: range(length)} for length in _lengths_of(dataset)])


def holds_a_chat_dataset(dataset: Any) -> bool:
    """Whether any part of it is a ``ChatDataset``."""
    for part in parts_of(dataset):
        if hasattr(type(part), "_wrapped"):
            if holds_a_chat_dataset(part._wrapped()):
                return True
        elif isinstance(part, GuardedDataset):
            return True
    return False


def _lengths_of(dataset: Any) -> list[int]:
    if not holds_a_chat_dataset(
        dataset
    ):  # another's part of a ConcatDataset, read as the Trainer would
        return [len(dataset[index]["input_ids"]) for index in range(len(dataset))]
    if is_indexed_like(dataset, Subset):
        whole = _lengths_of(dataset.dataset)
        return [whole[index] for index in dataset.indices]
    if is_indexed_like(dataset, ConcatDataset):
        return [length for part in dataset.datasets for length in _lengths_of(part)]
    if hasattr(type(dataset), "_wrapped"):
        return _lengths_of(dataset._wrapped())
    return list(dataset.lengths)
