"""The one context variable. It carries a call's state across code that is not ours.

A skip helper uses it to hear of repairs made inside a user's ``__getitem__``, and an item uses it
to reach a public function that a framework has wrapped. Only the public layer reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from qwen_vl_safe.job import Job
from qwen_vl_safe.repairs import Repair

OnRepair = Callable[[Repair], object]


@dataclass(frozen=True)
class OpenItem:
    """An item that is loading. Nested calls add their repairs to it and leave it the errors."""

    job: Job
    repairs: list[Repair]
    on_repair: OnRepair | None


@dataclass(frozen=True)
class Scope:
    listeners: tuple[OnRepair, ...] = ()
    item: OpenItem | None = None


_SCOPE: ContextVar[Scope] = ContextVar("qwen_vl_safe_scope")


def current() -> Scope:
    return _SCOPE.get(Scope())


@contextmanager
def _entered(scope: Scope) -> Iterator[None]:
    token = _SCOPE.set(scope)
    try:
        yield
    finally:
        _SCOPE.reset(token)


def listening(listener: OnRepair) -> AbstractContextManager[None]:
    return _entered(replace(current(), listeners=(*current().listeners, listener)))


def loading(item: OpenItem) -> AbstractContextManager[None]:
    return _entered(replace(current(), item=item))
