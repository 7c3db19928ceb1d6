"""What ms-swift, qwen-vl-finetune and TRL need besides the DataLoader's hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from qwen_vl_safe._frameworks.hooks import Call, Hook, when_imported
from qwen_vl_safe._loader import nesting
from qwen_vl_safe.errors import MediaError

_TRL_TRAINERS = ("sft", "dpo", "kto", "grpo", "rloo")


def _without_retries(call: Call, load: Callable[[], Any]) -> Any:
    """These datasets catch every error and take another record, with no budget and no trace.

    A record with bad media is ours to replace. Any other fault is still theirs.
    """
    if nesting.open_record() is not None:
        try:
            return load()
        except (MediaError, OSError):
            raise
        except Exception:  # the host meets it again, and deals with it in its own way
            return call()
    return call()


def _swift_item(call: Call) -> Any:
    rows, index = call["self"], call["idx"]
    if isinstance(index, str):
        return call()
    return _without_retries(call, lambda: rows.encode_func(rows.dataset[index], return_length=True))


def _finetune_item(call: Call) -> Any:
    def load() -> Any:
        record = call["self"].list_data_dict[call["i"]]
        return call["self"].item_fn([record] if isinstance(record, dict) else record)

    return _without_retries(call, load)


def _peek(iterator: Iterator[Any], *default: Any) -> Any:
    with nesting.loading_record(spares_a_generator=True):
        return next(iterator, *default)


def _shadow_next(module: ModuleType) -> None:
    vars(module)["next"] = _peek


def let_trl_look_at_a_bad_first_record() -> None:
    """Keeps a bad first image from stopping TRL's trainers as they start.

    They learn the columns' names from ``next(iter(dataset))``, which decodes images.
    """
    for name in _TRL_TRAINERS:
        when_imported(f"trl.trainer.{name}_trainer", _shadow_next)


HOOKS = (
    Hook(
        "swift.dataset.utils",
        "LazyLLMDataset.__getitem__",
        ("self", "idx"),
        _swift_item,
        formerly="swift.llm.dataset.utils",
    ),
    Hook(
        "qwenvl.data.data_processor",
        "LazySupervisedDataset.__getitem__",
        ("self", "i"),
        _finetune_item,
    ),
)
