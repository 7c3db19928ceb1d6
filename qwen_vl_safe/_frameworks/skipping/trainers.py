"""What ms-swift, qwen-vl-finetune, TRL and LeRobot need besides the DataLoader's hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import islice
from typing import Any

from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe._loader import nesting
from qwen_vl_safe._runtime.imports import wrap_on_import
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe._skipping import evidence
from qwen_vl_safe._skipping.claims import own_fetch
from qwen_vl_safe.errors import MediaError, is_machine_fault, summary_of

_TRL_TRAINERS = ("sft", "dpo", "kto", "grpo", "rloo")
_TRL_IS_STARTING = ContextVar("qwen_vl_safe_trl_is_starting", default=False)


def _without_retries(call: Call, load: Callable[[], Any]) -> Any:
    """These datasets catch every error and take another record, with no budget and no trace.

    A record with bad media is ours to replace. Any other fault is still theirs.
    """
    if nesting.open_record() is None:
        return call()
    try:
        return load()
    except Exception as error:
        if isinstance(error, (MediaError, OSError)) or is_machine_fault(error):
            raise
        # It may not recur, and then the trainer would never hear of it.
        warn_once(
            f"a record raised {summary_of(error)}. That is no fault of its media, so the trainer "
            "tries it again, and may take another record in its place.",
            topic=("left to the trainer", type(error).__name__),
        )
    return call()


def _swift_item(call: Call) -> Any:
    rows, index = call["self"], call["idx"]
    if isinstance(index, str):
        return call()
    return _without_retries(call, lambda: rows.encode_func(rows.dataset[index], return_length=True))


def _swift_row(call: Call) -> Any:
    """Its stream encodes 16 rows at a time, and leaves out any for which this gives None."""
    fetch = own_fetch()
    if fetch is None or fetch.stream is None:
        return call()
    return fetch.stream.load_row(lambda row: call(row=row), call["row"])


def _finetune_item(call: Call) -> Any:
    def load() -> Any:
        record = call["self"].list_data_dict[call["i"]]
        return call["self"].item_fn([record] if isinstance(record, dict) else record)

    return _without_retries(call, load)


def adapt_trl_and_lerobot() -> None:
    for name in _TRL_TRAINERS:
        path = f"{name.upper()}Trainer.__init__"
        wrap_on_import(f"trl.trainer.{name}_trainer", path, _start_trl, optional=True)
    wrap_on_import("datasets.arrow_dataset", "Dataset.__iter__", _rows)
    wrap_on_import("datasets.iterable_dataset", "IterableDataset.__iter__", _rows)
    wrap_on_import("lerobot.scripts.lerobot_train", "train", _train_lerobot, optional=True)


def _train_lerobot(train: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Its loaders serve training, or a validation that gives only a loss."""
    with evidence.stating("training"):
        return train(*arguments, **keywords)


def _start_trl(start: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
    token = _TRL_IS_STARTING.set(True)
    try:
        start(*arguments, **keywords)
    finally:
        _TRL_IS_STARTING.reset(token)


def _rows(iterate: Callable[[Any], Iterator[Any]], table: Any) -> Iterator[Any]:
    if _TRL_IS_STARTING.get() and nesting.open_record() is None:
        return _with_a_look_at_the_first(iterate(table))
    return iterate(table)


def _with_a_look_at_the_first(rows: Iterator[Any]) -> Iterator[Any]:
    """TRL's trainers learn the columns' names from the first row, which decodes its images.

    If they are bad, it has placeholders. Whoever reads on means to use it, and gets the error.
    """
    with nesting.loading_record(spares_a_generator=True) as opened:
        first = list(islice(rows, 1))
    yield from first
    if opened.spared:
        raise opened.spared[0]
    yield from rows


HOOKS = (
    Hook(
        "swift.dataset.utils",
        "LazyLLMDataset.__getitem__",
        ("self", "idx"),
        _swift_item,
        formerly="swift.llm.dataset.utils",
    ),
    Hook(
        "swift.dataset.utils",
        "EncodePreprocessor.preprocess",
        ("self", "row"),
        _swift_row,
        formerly="swift.llm.dataset.utils",
    ),
    Hook(
        "qwenvl.data.data_processor",
        "LazySupervisedDataset.__getitem__",
        ("self", "i"),
        _finetune_item,
    ),
)
