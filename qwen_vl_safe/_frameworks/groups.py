"""GRPO's groups: the copies of one prompt, among which a completion's advantage is taken.

The ranks' batches, end to end, are a row of groups. So a group may lie across several ranks.
"""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Sized
from itertools import groupby
from typing import Any

from qwen_vl_safe._runtime.logs import warn_once

Row = dict[str, Any]


def group_size(trainer: Any) -> int:
    if trainer.model.training:
        return int(trainer.num_generations)
    return int(getattr(trainer, "num_generations_eval", None) or trainer.num_generations)


def local_groups(trainer: Any, rows: list[Row]) -> list[list[Row]]:
    """This rank's share of each group."""
    start, size = trainer.accelerator.process_index * len(rows), group_size(trainer)
    runs = groupby(enumerate(rows, start), key=lambda each: each[0] // size)
    return [[row for _, row in run] for _, run in runs]


def spans_ranks(trainer: Any, rows: list[Row]) -> bool:
    return trainer.accelerator.num_processes > 1 and len(rows) % group_size(trainer) != 0


def unmixed(trainer: Any, rows: list[Row]) -> list[Row]:
    """The rows, with each that differs from the first of its group made a copy of that.

    Every rank must call it.
    """
    from accelerate.utils import gather_object

    size, start, gather = group_size(trainer), 0, list
    if spans_ranks(trainer, rows):
        start, gather = trainer.accelerator.process_index * len(rows), gather_object
    digests = gather([_digest(row) for row in rows])
    strays = {at for at, digest in enumerate(digests) if digest != digests[at - at % size]}
    if not strays:
        return rows
    warn_once(
        "the copies of a bad prompt were replaced by different ones, so their group takes the "
        "first of those"
    )
    every_row = gather(rows)
    return [
        copy.deepcopy(every_row[at - at % size]) if at in strays else row
        for at, row in enumerate(rows, start)
    ]


def _digest(row: Row) -> bytes:
    """Pixels do not count, since a dataset may augment each copy in its own way."""

    def outline(value: object) -> object:
        return len(value) if isinstance(value, Sized) else getattr(value, "filename", None)

    return hashlib.sha256(json.dumps(row, default=outline, skipkeys=True).encode()).digest()
