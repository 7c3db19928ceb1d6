"""GRPO in TRL and ms-swift, whose DataLoaders hand on a prompt's paths and load nothing.

The media is loaded later, in the step, where nothing can be replaced. So the collator is made to
load it first. A bad record then fails inside the DataLoader, which gives all its copies the same
stand-in, on every rank. Only a stream, or a fault that one rank alone meets, can still mix a
group, and the step mends that.
"""

from __future__ import annotations

import copy
import json
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from qwen_vl_safe._frameworks import groups
from qwen_vl_safe._frameworks.groups import Row
from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe._frameworks.swift.adapter import GRPO_MODULE
from qwen_vl_safe._frameworks.trl import ONLINE_TRAINERS, ROLLOUT, parts_in
from qwen_vl_safe._runtime.imports import wrap_on_import
from qwen_vl_safe._skipping import evidence
from qwen_vl_safe.errors import VisionError, is_machine_fault, summary_of

_logger = logging.getLogger("qwen_vl_safe")


@dataclass(frozen=True)
class _LoadingCollator:
    collate: Callable[..., Any]
    load: Callable[[Row], object]

    def __call__(self, rows: list[Row], **keywords: Any) -> Any:
        for position, row in enumerate(rows):
            if not (position and _is_a_copy(row, rows[position - 1])):
                self.load(row)
        return self.collate(rows, **keywords)

    def identity_of(self, row: Row) -> int | None:
        """By this, the budget of a stream counts a prompt's copies as one record."""
        try:
            return hash(json.dumps(row, default=bytes.hex))
        except TypeError:  # it holds an object, such as a decoded image
            return None


def _is_a_copy(row: object, other: object) -> bool:
    """Decoded values do not count, since they are loaded already."""
    if isinstance(row, dict) and isinstance(other, dict):
        return row.keys() == other.keys() and all(_is_a_copy(row[key], other[key]) for key in row)
    if isinstance(row, list) and isinstance(other, list):
        return len(row) == len(other) and all(map(_is_a_copy, row, other))
    if isinstance(row, (str, bytes)):
        return isinstance(other, type(row)) and row == other
    return type(row) is type(other)


def _load_as_trl(image_processor: Any, row: Row) -> None:
    sources = [*(row.get("images") or ()), row.get("image")]
    sources += [part.get("image") for part in parts_in(row)]
    for source in sources:
        if isinstance(source, str):
            image_processor.fetch_images(source)


def _load_as_swift(template: Any, row: Row) -> None:
    try:
        template.encode(copy.deepcopy(row))
    except Exception as error:
        if isinstance(error, (VisionError, OSError)) or is_machine_fault(error):
            raise
        _logger.debug("left for the trainer to meet: %s", summary_of(error))  # such as its length


def _start_trl(start: Callable[..., None], trainer: Any, /, *given: Any, **named: Any) -> None:
    start(trainer, *given, **named)
    image_processor = getattr(trainer.processing_class, "image_processor", None)
    if hasattr(image_processor, "fetch_images"):
        load = partial(_load_as_trl, image_processor)
        trainer.data_collator = _LoadingCollator(trainer.data_collator, load)


def _swift_collator(call: Call) -> Any:
    template = call["template"]
    if not template.model_meta.is_multimodal:
        return call()
    return _LoadingCollator(call(), partial(_load_as_swift, template))


def _roll_out(call: Call) -> Any:
    from torch.utils.data import IterableDataset

    trainer, rows = call["self"], call["inputs"]
    if groups.spans_ranks(trainer, rows) or isinstance(trainer.train_dataset, IterableDataset):
        rows = groups.unmixed(trainer, rows)
    # ms-swift takes more prompts in here, from loaders of its own.
    with evidence.stating("training") if trainer.model.training else nullcontext():
        return call(inputs=rows)


def adapt_trl() -> None:
    for module, name in ONLINE_TRAINERS.items():
        wrap_on_import(module, f"{name}.__init__", _start_trl, optional=True)


HOOKS = (
    *(
        Hook(module, f"{name}.{ROLLOUT}", ("self", "inputs"), _roll_out, optional=True)
        for module, name in {**ONLINE_TRAINERS, GRPO_MODULE: "GRPOTrainer"}.items()
    ),
    Hook(GRPO_MODULE, "GRPOTrainer._get_data_collator", ("template",), _swift_collator, True),
)
