"""Carries a call's state across code that is not ours.

A skip helper uses it to hear of repairs made inside a user's ``__getitem__``, and an item uses it
to reach a public function that a framework has wrapped.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from qwen_vl_safe._request.job import Job
from qwen_vl_safe.repairs import OnRepair, Repair


@dataclass(frozen=True)
class OpenItem:
    """An item that is loading. Calls nested inside it add their repairs to it."""

    job: Job
    will_hear: tuple[OnRepair | None, ...]  # the ``on_repair`` of its call and of those around it
    repairs: list[Repair] = field(default_factory=list)


@dataclass(frozen=True)
class _Scope:
    listeners: tuple[OnRepair, ...] = ()
    item: OpenItem | None = None


_SCOPE: ContextVar[_Scope] = ContextVar("qwen_vl_safe_scope")


def open_item() -> OpenItem | None:
    return _current().item


def listeners() -> tuple[OnRepair, ...]:
    return _current().listeners


def listening(listener: OnRepair) -> AbstractContextManager[None]:
    return _entered(replace(_current(), listeners=(*listeners(), listener)))


def loading(item: OpenItem) -> AbstractContextManager[None]:
    return _entered(replace(_current(), item=item))


def _current() -> _Scope:
    return _SCOPE.get(_Scope())


@contextmanager
def _entered(scope: _Scope) -> Iterator[None]:
    token = _SCOPE.set(scope)
    try:
        yield
    finally:
        _SCOPE.reset(token)
