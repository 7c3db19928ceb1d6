"""What the making of one batch has to tell the loop that will take it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from qwen_vl_safe.errors import add_advice, drop_tracebacks

if TYPE_CHECKING:
    from qwen_vl_safe._skipping.iterables import GuardedStream
    from qwen_vl_safe._skipping.notes import Note
    from qwen_vl_safe._skipping.pools import Pool
    from qwen_vl_safe._skipping.totals import Failure

_IN_A_PREDICTION = (
    "Trainer.predict takes no stand-in, since its answer would be kept for this record. "
    "`qwen-vl-safe check --write-clean` leaves bad records out of a dataset."
)
_WITHOUT_EVIDENCE = (
    "No record stands in for it, since this loop is not known to train and may keep a result for "
    "each record. If any record will do, wrap the dataset in SafeDataset, or use "
    "`qwen-vl-safe run --skip-always`."
)


class Need(IntEnum):
    """What a stand-in needs before a loop may have it."""

    NOTHING = 0  # the user asked for it
    EVIDENCE = 1
    TRAINING = 2  # it is a prompt. In a process without a model, a server would answer it.


@dataclass
class Claim:
    """A bad record whose place another has taken."""

    error: Any  # the record's own; from a worker, in torch's ExceptionWrapper
    need: Need

    def refusal(self, stated: str | None) -> Exception:
        error = unwrapped(self.error)
        add_advice(error, _IN_A_PREDICTION if stated == "prediction" else _WITHOUT_EVIDENCE)
        return error


def unwrapped(error: Any) -> Exception:
    """The error as torch would raise it in the loop's process."""
    if not isinstance(error, Exception):
        try:
            error.reraise()
        except Exception as rebuilt:
            return rebuilt
    assert isinstance(error, Exception)
    return error


class HandedUp(NamedTuple):
    """An error that a helper has dealt with, and raises on to its loader."""

    error: Exception
    may_be_replaced: bool


@dataclass(eq=False)
class Fetch:
    """A batch that a DataLoader is making."""

    dataset: Any
    pool: Pool | None  # None if its records have no numbers, as in a stream
    send: Callable[[Exception], object]  # makes an error fit to reach the loop's process
    claim: Claim | None = None  # the first of those that need the most
    notes: list[Note] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)  # only in a worker
    handed_up: list[HandedUp] = field(default_factory=list)
    stream: GuardedStream | None = None  # if ``run --skip`` guards one

    def add_claim(self, error: Exception, need: Need) -> None:
        if self.claim is None or need > self.claim.need:
            self.claim = Claim(self.send(error), need)

    def __enter__(self) -> Fetch:
        self._token = _OWN.set(self)
        _open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open.remove(self)
        _OWN.reset(self._token)
        self.handed_up.clear()


_OWN: ContextVar[Fetch | None] = ContextVar("qwen_vl_safe_fetch", default=None)
_open: list[Fetch] = []  # on any thread
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)


def own_fetch() -> Fetch | None:
    """The fetch that this thread is making. A process that was forked during one has none."""
    fetch = _OWN.get()
    return fetch if fetch in _open else None


def current_fetch() -> Fetch | None:
    """The fetch that a record is loaded for. A dataset may load on threads of its own."""
    fetch = own_fetch()
    if fetch is None and threading.current_thread() is not threading.main_thread():
        return next(iter(_open[-1:]), None)
    return fetch


def release(error: Exception) -> None:
    """Frees what a bad record had half loaded, unless its error may yet be raised."""
    fetch = current_fetch()
    if fetch is None or fetch.claim is None or fetch.claim.error is not error:
        drop_tracebacks(error)
