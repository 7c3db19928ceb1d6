"""Skipping while LLaMA-Factory tokenises, which opens each record's media to count its tokens.

A bad row is replaced, not dropped, so the table keeps its length and its other rows their places.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe._skipping.settings import failure_rate, skip_mode

if TYPE_CHECKING:  # these import torch, and the hooks are applied before it is
    from qwen_vl_safe._skipping.batches import BatchGuard
    from qwen_vl_safe._skipping.entries import Entry

TableRow = dict[str, Any]
Columns = dict[str, list[Any]]

# Columns of ours, which are gone before the trainer sees the table.
_ORIGIN = "qwen_vl_safe_origin"  # a row's file and place, since rows are then merged and shuffled
_REPLACED_AT = "qwen_vl_safe_replaced_at"  # when its batch was given a stand-in, or 0
_RECENT_ROWS = 64
_metrics: set[str] = set()  # that the job computes from the evaluation set's predictions


def _load_single_dataset(call: Call) -> Any:
    table, source = call(), call["dataset_attr"]
    if call["data_args"].streaming or getattr(source, "num_samples", None) is not None:
        return table
    origins = [f"{source.dataset_name}, row {row}" for row in range(len(table))]
    return table.add_column(_ORIGIN, origins)


def _note_metrics(call: Call) -> None:
    call()
    if getattr(call["self"], "compute_accuracy", False) or call["self"].stage == "rm":
        _metrics.add("accuracy")


def _get_preprocessed_dataset(call: Call) -> Any:
    settings, is_eval = call["training_args"], call["is_eval"]
    is_scored = is_eval and (settings.predict_with_generate or bool(_metrics))
    may_skip = skip_mode() == "always" or (settings.do_train and not is_scored)
    if call["dataset"] is None or not may_skip or (is_eval and settings.do_predict):
        return call()
    name = "the evaluation set" if is_eval else "the training set"
    is_first_process = settings.local_process_index == 0
    return call(
        dataset=_Table(call["dataset"], name, is_first_process, call["data_args"].streaming)
    )


class _Table:
    """The trainer's table, but its ``map`` goes on past bad rows."""

    def __init__(
        self, table: Any, name: str, is_first_process: bool, is_stream: bool = False
    ) -> None:
        self._table, self._name = table, name
        self._is_first_process, self._is_stream = is_first_process, is_stream

    def __iter__(self) -> Iterator[TableRow]:
        yield from self._table

    def map(self, function: Callable[[Columns], Columns], **keywords: Any) -> Any:
        tokenise = _Tokeniser(function, self._table, self._name, self._is_stream)
        mapped = partial(self._table.map, tokenise, with_indices=True, **keywords)
        started, table = time.time(), mapped()
        if self._is_stream:
            return table
        # Stand-ins from an earlier run's cache would outlive the mending of their records' files,
        # and this run's ledger would not name them. The other processes read what the first writes.
        times = table.unique(_REPLACED_AT) if _REPLACED_AT in table.column_names else []
        if self._is_first_process and any(0 < each < started for each in times):
            table = mapped(load_from_cache_file=False)
        return table.remove_columns(_REPLACED_AT) if times else table


class _Tokeniser:
    """``datasets`` pickles it, both for its worker processes and to name its cache."""

    def __init__(
        self, tokenise: Callable[[Columns], Columns], table: Any, name: str, is_stream: bool
    ) -> None:
        self._tokenise, self._table = tokenise, table
        self._name, self._is_stream = name, is_stream
        self._batches: BatchGuard | None = None
        self._recent: deque[Entry[TableRow]] = deque(maxlen=_RECENT_ROWS)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_batches": None, "_recent": deque(maxlen=_RECENT_ROWS)}

    def __call__(self, columns: Columns, indices: list[int]) -> Columns:
        from qwen_vl_safe._skipping.batches import BatchGuard
        from qwen_vl_safe._skipping.guard import Guard

        if self._batches is None:
            self._batches = BatchGuard(Guard.for_a_loader(failure_rate()))
        rows = [{key: values[n] for key, values in columns.items()} for n in range(len(indices))]
        entries = list(map(self._entry, rows, indices))
        stand_ins = partial(self._stand_ins, entries)
        result = self._batches.load(self._tokenise_rows, entries, stand_ins)
        if self._is_stream:
            self._recent.extend(entry for entry in entries if not entry.is_bad)
            return result
        if not result:
            return result
        replaced_at = time.time() if any(entry.is_bad for entry in entries) else 0.0
        return {**result, _REPLACED_AT: [replaced_at] * len(next(iter(result.values())))}

    def _tokenise_rows(self, rows: list[TableRow]) -> Columns:
        return self._tokenise({key: [row[key] for row in rows] for key in rows[0]})

    def _stand_ins(
        self, batch: list[Entry[TableRow]], bad: Entry[TableRow]
    ) -> Iterator[Entry[TableRow]]:
        from qwen_vl_safe._skipping.indexed import stand_in_order

        if self._is_stream:  # only this batch's rows and a few earlier ones are at hand
            at_hand = [bad, *self._recent, *(entry for entry in batch if entry is not bad)]
            for place in stand_in_order(0, len(at_hand), seed=bad.position):
                yield at_hand[place]
        else:
            for index in stand_in_order(bad.position, len(self._table)):
                yield self._entry(self._table[index], index)

    def _entry(self, row: TableRow, index: int) -> Entry[TableRow]:
        from qwen_vl_safe._skipping.claims import Need
        from qwen_vl_safe._skipping.entries import Entry, Records
        from qwen_vl_safe._skipping.origins import Origin

        size = 0 if self._is_stream else len(self._table)
        origin = partial(Origin, self._name, is_stream=self._is_stream)
        return Entry(row, index, Records(size, Need.EVIDENCE, origin), row.get(_ORIGIN))


_LOADER = "llamafactory.data.loader"
HOOKS = (
    Hook(
        "llamafactory.hparams.finetuning_args",
        "FinetuningArguments.__post_init__",
        ("self",),
        _note_metrics,
    ),
    Hook(_LOADER, "_load_single_dataset", ("dataset_attr", "data_args"), _load_single_dataset),
    Hook(
        _LOADER,
        "_get_preprocessed_dataset",
        ("dataset", "data_args", "training_args", "is_eval"),
        _get_preprocessed_dataset,
    ),
)
