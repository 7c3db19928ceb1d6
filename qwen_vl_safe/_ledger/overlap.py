"""Keeps ``run --ledger`` and a skip helper on the same folder from both writing one event.

The run hears of an event first, on whichever thread it happens. The helper writes when the record
is done, and knows the record's number. So while a helper is trying a record, the run's lines wait,
and those that the helper has not claimed by the end are written then.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

Entry = Mapping[str, Any]


@dataclass(eq=False)
class _Waiting:
    folder: str
    entry: Entry
    write: Callable[[Entry], None]
    attempts: set[object]  # those that were under way, any of which may claim it


@dataclass
class _State:
    lock: threading.Lock = field(default_factory=threading.Lock)
    folder_of: dict[object, str] = field(default_factory=dict)  # for each attempt under way
    waiting: list[_Waiting] = field(default_factory=list)


_state = _State()


def _forget_the_parents_attempts() -> None:
    global _state
    _state = _State()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_attempts)


@contextmanager
def attempt(folder: str) -> Iterator[None]:
    state, token = _state, object()
    with state.lock:
        state.folder_of[token] = folder
    try:
        yield
    finally:
        with state.lock:
            del state.folder_of[token]
            for line in state.waiting:
                line.attempts.discard(token)
            unclaimed = [line for line in state.waiting if not line.attempts]
            state.waiting = [line for line in state.waiting if line.attempts]
        for line in unclaimed:
            line.write(line.entry)


def offer(folder: str, entry: Entry, write: Callable[[Entry], None]) -> None:
    with _state.lock:
        if attempts := {token for token, its in _state.folder_of.items() if its == folder}:
            _state.waiting.append(_Waiting(folder, entry, write, attempts))
            return
    write(entry)


def claim(folder: str, entry: Entry) -> None:
    with _state.lock:
        for line in _state.waiting:
            if line.folder == folder and _subject(line.entry) == _subject(entry):
                _state.waiting.remove(line)
                return


def _subject(entry: Entry) -> tuple[object, object]:
    """A failure's kind is left out, since a host may have raised its own error in place of ours."""
    return entry.get("source"), entry.get("kind") if entry.get("event") == "repair" else None
