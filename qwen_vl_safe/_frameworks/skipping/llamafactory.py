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
from qwen_vl_safe._frameworks.skipping.settings import EVALUATION, make_guard
from qwen_vl_safe._ledger.ledger import STREAM

if TYPE_CHECKING:
    from qwen_vl_safe._skipping.batches import BatchGuard, Entry

Row = dict[str, Any]
Columns = dict[str, list[Any]]

# Columns of ours, which are gone before the trainer sees the table.
_ORIGIN = "qwen_vl_safe_origin"  # a row's file and place, since rows are then merged and shuffled
_REPLACED_AT = "qwen_vl_safe_replaced_at"  # when its batch was given a stand-in, or 0
_RECENT_ROWS = 64


def _load_single_dataset(call: Call) -> Any:
    table, source = call(), call["dataset_attr"]
    if call["data_args"].streaming or getattr(source, "num_samples", None) is not None:
        return table
    origins = [f"{source.dataset_name}, row {row}" for row in range(len(table))]
    return table.add_column(_ORIGIN, origins)


def _get_preprocessed_dataset(call: Call) -> Any:
    settings, is_eval = call["training_args"], call["is_eval"]
    predicts = is_eval and (settings.predict_with_generate or settings.do_predict)
    if call["dataset"] is None or predicts or not settings.do_train:
        return call()
    name = STREAM if call["data_args"].streaming else EVALUATION if is_eval else None
    return call(dataset=_Table(call["dataset"], name, settings.local_process_index == 0))


class _Table:
    """The host's table, but its ``map`` goes on past bad rows."""

    def __init__(self, table: Any, name: str | None, is_first_process: bool) -> None:
        self._table, self._name, self._is_first_process = table, name, is_first_process

    def __iter__(self) -> Iterator[Row]:
        yield from self._table

    def map(self, function: Callable[[Columns], Columns], **keywords: Any) -> Any:
        tokenise = _Tokeniser(function, self._table, self._name)
        mapped = partial(self._table.map, tokenise, with_indices=True, **keywords)
        started, table = time.time(), mapped()
        if self._name == STREAM:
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
        self, tokenise: Callable[[Columns], Columns], table: Any, name: str | None
    ) -> None:
        self._tokenise, self._table, self._name = tokenise, table, name
        self._batches: BatchGuard | None = None
        self._recent: deque[Entry[Row]] = deque(maxlen=_RECENT_ROWS)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_batches": None}

    def __call__(self, columns: Columns, indices: list[int]) -> Columns:
        from qwen_vl_safe._skipping.batches import BatchGuard, stand_ins_among

        is_stream = self._name == STREAM
        if self._batches is None:
            self._batches = BatchGuard(make_guard(self._name), 0 if is_stream else len(self._table))
        rows = [{key: values[n] for key, values in columns.items()} for n in range(len(indices))]
        entries = list(map(_entry, rows, indices))
        if is_stream:  # only this batch's rows and a few earlier ones are at hand
            at_hand = {entry.position: entry for entry in (*self._recent, *entries)}
            stand_ins = partial(stand_ins_among, list(at_hand), at_hand.__getitem__)
            result = self._batches.load(self._tokenise_rows, entries, stand_ins)
            self._recent.extend(entry for entry in entries if not entry.is_bad)
            return result
        stand_ins = partial(stand_ins_among, range(len(self._table)), self._entry_at)
        result = self._batches.load(self._tokenise_rows, entries, stand_ins)
        if not result:
            return result
        replaced_at = time.time() if any(entry.is_bad for entry in entries) else 0.0
        return {**result, _REPLACED_AT: [replaced_at] * len(next(iter(result.values())))}

    def _tokenise_rows(self, rows: list[Row]) -> Columns:
        return self._tokenise({key: [row[key] for row in rows] for key in rows[0]})

    def _entry_at(self, index: int) -> Entry[Row]:
        return _entry(self._table[index], index)


def _entry(row: Row, index: int) -> Entry[Row]:
    from qwen_vl_safe._skipping.batches import Entry

    return Entry(row, index, row.get(_ORIGIN))


_LOADER = "llamafactory.data.loader"
HOOKS = (
    Hook(_LOADER, "_load_single_dataset", ("dataset_attr", "data_args"), _load_single_dataset),
    Hook(
        _LOADER,
        "_get_preprocessed_dataset",
        ("dataset", "data_args", "training_args", "is_eval"),
        _get_preprocessed_dataset,
    ),
)
