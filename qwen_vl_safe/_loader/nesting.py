"""Carries a call's state across code that is not ours.

Frameworks wrap our functions. ``process_vision_info`` may call a host's ``fetch_video``, which
calls ours again and passes on none of our own keywords. That inner call is nested: it works for the
item that the outer call is loading. A context variable names that item, so the inner call finds its
options, deadline and threads there.

Only the outermost call reports. An inner call adds its repairs to the open item, and leaves errors
unnamed, since the wrapper may have swapped the user's path for nameless bytes. So each repair is
logged, written to the ledger and passed to ``on_repair`` once, under the name that the user gave.

A skip helper opens a record in the same way, to hear of the repairs that are made inside a user's
``__getitem__``.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from qwen_vl_safe._request.job import Job
from qwen_vl_safe.repairs import OnRepair, Repair


@dataclass(frozen=True)
class OpenItem:
    """An item that is loading. Calls nested inside it add their repairs to it."""

    job: Job
    will_hear: tuple[OnRepair | None, ...]  # the ``on_repair`` of its call and of those around it
    repairs: list[Repair] = field(default_factory=list)


class Heard(NamedTuple):
    repair: Repair
    is_own: bool = True  # False if it may belong to another record that was loading meanwhile
    written_to: tuple[Path | None, ...] = ()  # the ledgers of helpers nested inside this one


@dataclass(eq=False)
class OpenRecord:
    """A record that a skip helper is loading."""

    outer: OpenRecord | None
    heard: list[Heard] = field(default_factory=list)
    heard_all: bool = True  # False if one of its repairs may have gone to another record


class _Scope(NamedTuple):
    record: OpenRecord | None = None
    item: OpenItem | None = None


_OUTERMOST = _Scope()
_SCOPE: ContextVar[_Scope] = ContextVar("qwen_vl_safe_scope")
# Of all threads. Each use is one atomic step, so there is no lock for a fork to meet.
_open_records: set[OpenRecord] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_records.clear)


def open_item() -> OpenItem | None:
    return _current().item


def listeners() -> tuple[OnRepair, ...]:
    return (_hear,) if _open_records else ()


def _hear(repair: Repair) -> None:
    """A user's thread does not inherit the scope, so it is taken to work for an open record."""
    records = _open_records.copy()
    if (own := _current().record) is not None and own in records:
        own.heard.append(Heard(repair))
    elif records and threading.current_thread() is not threading.main_thread():
        outers = {record.outer for record in records}
        innermost = [record for record in records if record not in outers]
        alone = len(innermost) == 1
        for record in innermost:
            record.heard_all &= alone
        # Spread out, so that as many records count as failed as really did.
        min(innermost, key=lambda record: len(record.heard)).heard.append(Heard(repair, alone))


@contextmanager
def loading_record() -> Iterator[OpenRecord]:
    record = OpenRecord(outer=_current().record)
    _open_records.add(record)
    try:
        with _entered(_Scope(record, _current().item)):
            yield record
    finally:
        _open_records.discard(record)


def loading(item: OpenItem) -> AbstractContextManager[None]:
    return _entered(_Scope(_current().record, item))


def _current() -> _Scope:
    return _SCOPE.get(_OUTERMOST)


@contextmanager
def _entered(scope: _Scope) -> Iterator[None]:
    token = _SCOPE.set(scope)
    try:
        yield
    finally:
        _SCOPE.reset(token)
