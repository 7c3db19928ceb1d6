"""What the skip helpers and ``run --skip`` put into torch and the trainers.

The hooks only watch, unless a batch holds a stand-in. This module imports no torch, since ``run``
applies them while torch is still being imported.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from qwen_vl_safe._runtime.imports import wrap_on_import
from qwen_vl_safe._skipping import evidence

_Function = Callable[..., Any]
_PASS = "_qwen_vl_safe_pass"  # the attribute of a DataLoader's iterator


class Ticket:
    """A collator that also runs each fetch, since only the collator reaches every worker."""

    def fetch(self, fetch: _Function, fetcher: Any, wanted: Any) -> Any:
        raise NotImplementedError


class _Switch:
    guards_every_loader = False


def guard_every_loader() -> None:
    """What ``run --skip`` does."""
    _Switch.guards_every_loader = True
    watch_loaders()


@functools.cache
def watch_loaders() -> None:
    loading, fetching = "torch.utils.data.dataloader", "torch.utils.data._utils.fetch"
    wrap_on_import(loading, "_BaseDataLoaderIter.__init__", _start)
    wrap_on_import(loading, "_BaseDataLoaderIter._reset", _start_again)
    wrap_on_import(loading, "_BaseDataLoaderIter.__next__", _next)
    wrap_on_import(fetching, "_MapDatasetFetcher.fetch", _fetch)
    wrap_on_import(fetching, "_IterableDatasetFetcher.fetch", _fetch)
    evidence.watch_training()

    wrap_on_import("transformers.trainer", "Trainer.train", _train)
    wrap_on_import("transformers.trainer", "Trainer.evaluation_loop", _evaluate)
    wrap_on_import("transformers.trainer", "Trainer.predict", _predict)
    wrap_on_import("accelerate.data_loader", "DataLoaderShard.__iter__", _accelerate_shard)
    wrap_on_import("accelerate.data_loader", "DataLoaderDispatcher.__iter__", _accelerate_dispatch)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        wrap_on_import(f"{package}.loops.fetchers", "_PrefetchDataFetcher.__iter__", _lightning)


def _start(start: _Function, iterator: Any, loader: Any) -> None:
    from qwen_vl_safe._skipping.passes import Passes

    start(iterator, loader)
    passes = Passes(loader, _Switch.guards_every_loader)
    iterator._collate_fn = passes.ticket_for(loader)
    setattr(iterator, _PASS, passes)


def _start_again(reset: _Function, iterator: Any, *arguments: Any, **keywords: Any) -> None:
    """A loader with persistent workers has one iterator for all its passes."""
    reset(iterator, *arguments, **keywords)
    if hasattr(iterator, _PASS):
        getattr(iterator, _PASS).start_again()


def _next(take: _Function, iterator: Any) -> Any:
    if not hasattr(iterator, _PASS):  # it is older than these hooks
        return take(iterator)
    return getattr(iterator, _PASS).next_batch(take, iterator)


def _fetch(fetch: _Function, fetcher: Any, possibly_batched_index: Any) -> Any:
    if isinstance(fetcher.collate_fn, Ticket):
        return fetcher.collate_fn.fetch(fetch, fetcher, possibly_batched_index)
    return fetch(fetcher, possibly_batched_index)


def _train(train: _Function, trainer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """The word holds only while it takes batches: a callback may generate from a loader of its own.

    It is put on the object, since trainers override that method and unsloth replaces it.
    """
    name = "get_batch_samples"
    if not hasattr(trainer, name) or name in vars(trainer):
        return train(trainer, *arguments, **keywords)
    stated = evidence.stating("training")(getattr(trainer, name))
    setattr(trainer, name, stated)
    try:
        return train(trainer, *arguments, **keywords)
    finally:
        if vars(trainer).get(name) is stated:
            delattr(trainer, name)


def _evaluate(loop: _Function, trainer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    settings = trainer.args
    # The second is a setting of TRL's online trainers, such as GRPO.
    generates = getattr(settings, "predict_with_generate", False) or hasattr(
        settings, "num_generations"
    )
    scores = trainer.compute_metrics is not None and not settings.prediction_loss_only
    keeps_outputs = keywords.get("prediction_loss_only") is False
    purpose: evidence.Purpose = "results" if generates or scores or keeps_outputs else "loss"
    with evidence.stating(purpose):
        return loop(trainer, *arguments, **keywords)


def _predict(predict: _Function, /, *arguments: Any, **keywords: Any) -> Any:
    with evidence.stating("prediction"):
        return predict(*arguments, **keywords)


# These three take batches from a loader before their loop has had its first.


def _accelerate_shard(start: _Function, wrapper: Any) -> Any:
    loader = getattr(wrapper, "base_dataloader", wrapper)
    evidence.habits_of(loader).reads_ahead = wrapper.skip_batches + 1
    return start(wrapper)


def _accelerate_dispatch(start: _Function, wrapper: Any) -> Any:
    loader = getattr(wrapper, "base_dataloader", wrapper)
    per_step = 1 if wrapper.split_batches else wrapper.state.num_processes
    evidence.habits_of(loader).reads_ahead = (wrapper.skip_batches + 2) * per_step - 1
    return start(wrapper)


def _lightning(start: _Function, fetcher: Any) -> Iterator[Any]:
    from torch.utils.data import DataLoader

    for loader in fetcher.combined_loader.flattened:
        if isinstance(loader, DataLoader):
            evidence.habits_of(loader).reads_ahead = fetcher.prefetch_batches
    batches: Iterator[Any] = start(fetcher)
    return batches
