"""Two settings with which the ``Trainer`` would spoil a run on a ``ChatDataset`` in silence."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from qwen_vl_safe._inputs.grouping import holds_a_chat_dataset
from qwen_vl_safe._runtime.imports import wrap_on_import
from qwen_vl_safe.errors import RequestError


@functools.cache
def guard_the_trainer() -> None:
    wrap_on_import("transformers.trainer", "Trainer.get_train_dataloader", _before_training)


def _before_training(make_loader: Callable[..., object], trainer: Any, /) -> object:
    if holds_a_chat_dataset(trainer.train_dataset):
        if trainer.args.n_gpu > 1:
            raise RequestError(
                f"with {trainer.args.n_gpu} GPUs in one process, the Trainer cuts each batch by "
                "its rows, and so parts samples from their pixels; start it with torchrun, or set "
                "CUDA_VISIBLE_DEVICES to one GPU"
            )
        if trainer.label_smoother is not None:
            # It shifts the labels only for the classes of models that it knows to be causal.
            trainer.label_smoother = functools.partial(trainer.label_smoother, shift_labels=True)
    return make_loader(trainer)
