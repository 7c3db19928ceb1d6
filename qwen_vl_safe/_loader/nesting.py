"""Carries a call's state across code that is not ours.

Frameworks wrap our functions. ``process_vision_info`` may call a framework's ``fetch_video``, which
calls ours again and passes on none of our own keywords. That inner call is nested: it works for the
item that the outer call is loading. A context variable names that item, so the inner call finds its
options, deadline and threads there.

Only the outermost call reports. An inner call adds its repairs to the open item, and leaves errors
unnamed, since the wrapper may have swapped the user's path for nameless bytes. So each repair is
logged, written to the ledger and passed to ``on_repair`` once, under the name that the user gave.

A skip helper opens a record in the same way, to hear of the repairs that are made inside a user's
``__getitem__``. A thread that the user starts inherits no context, so its repairs have no record.
They are handed to the next record that closes, to be counted and written without a number.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qwen_vl_safe._ledger import run_ledger
from qwen_vl_safe._ledger.ledger import Fault
from qwen_vl_safe._runtime.signals import uninterrupted
from qwen_vl_safe.errors import MediaError, add_advice
from qwen_vl_safe.repairs import OnRepair, Repair

if TYPE_CHECKING:  # it imports NumPy, and hooks import this module before their framework starts
    from qwen_vl_safe._request.job import Job

# ``run`` and ``install`` set these, for this process and those that it starts.
FRAMEWORKS_VARIABLE, SKIP_VARIABLE = "QWEN_VL_SAFE_HOSTS", "QWEN_VL_SAFE_SKIP"


@dataclass(frozen=True)
class OpenItem:
    """An item that is loading. Calls nested inside it add their repairs to it."""

    job: Job
    will_hear: tuple[OnRepair | None, ...]  # the ``on_repair`` of its call and of those around it
    repairs: list[Repair] = field(default_factory=list)


class Heard(NamedTuple):
    repair: Repair
    item_lost: float  # a frame's repair tells the share of that frame, and this that of its clip
    line: str | None = None  # for the log, if that is left to the record's helper
    is_own: bool = True  # False if it was made on a thread that knows no record
    written_to: tuple[Path, ...] = ()  # the ledgers that have it already
    is_noted: bool = False  # by a helper nested inside this one


@dataclass(eq=False)
class OpenRecord:
    """A record that a skip helper is loading."""

    outer: OpenRecord | None
    heard: list[Heard] = field(default_factory=list)
    refused: list[Fault] = field(default_factory=list)  # errors raised, which may yet be caught
    has_media: bool = False  # it set out to load an image, a video or a sound
    record_id: object = None  # if that came to light on the way
    is_stand_in: bool = False
    is_asked_for: bool = False  # the user has said that a stand-in for it will do
    may_be_of_others: bool = False  # what it loaded, since its stream loads ahead
    # A generator ends at its first error. To keep one alive, an unreadable item becomes a
    # placeholder where it would have raised, and the helper throws the sample away.
    spares_a_generator: bool = False
    forced_placeholders: bool = False  # whether a call's options were changed for that
    spared: list[MediaError] = field(default_factory=list)  # what those calls would have raised
    calls: int = 0  # of our functions, not counting nested ones


class _Scope(NamedTuple):
    record: OpenRecord | None = None
    item: OpenItem | None = None


_OUTERMOST = _Scope()
_SCOPE: ContextVar[_Scope] = ContextVar("qwen_vl_safe_scope")
# Of all threads. Each use is one atomic step, so there is no lock for a fork to meet.
_open_records: set[OpenRecord] = set()
_without_record: deque[Heard] = deque()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_records.clear)
    os.register_at_fork(after_in_child=_without_record.clear)


def open_item() -> OpenItem | None:
    return _current().item


def open_record() -> OpenRecord | None:
    """A worker that was forked while its parent loaded a record does not work for that record."""
    record = _current().record
    return record if record in _open_records else None


def hear(heard: Sequence[Heard]) -> bool:
    """Hands an item's repairs to the open record. True if its helper will log and note them."""
    record = open_record()
    if record is not None:
        record.heard += heard
    elif _open_records and threading.current_thread() is not threading.main_thread():
        run_folder = run_ledger.run_folder()
        written_to = () if run_folder is None else (run_folder,)
        for each in heard:
            _without_record.append(each._replace(line=None, is_own=False, written_to=written_to))
    return record is not None


def note_media() -> None:
    record = open_record()
    if record is not None:
        record.has_media = True


def spare(error: MediaError) -> None:
    """Keeps the error that a forced placeholder stands for."""
    record = open_record()
    if record is not None and record.forced_placeholders:
        record.spared.append(error)


def is_discarded(repairs: Sequence[Repair]) -> bool:
    """Whether the item is a placeholder that no model will see, and so is not worth reporting."""
    record = open_record()
    forced = record is not None and record.forced_placeholders
    return forced and any(repair.kind == "placeholder" for repair in repairs)


def mention_skipping(error: MediaError) -> None:
    """Tells someone whose job is about to stop how it could go on, or why --skip did not help."""
    if not os.environ.get(FRAMEWORKS_VARIABLE) or _open_records:
        return
    if os.environ.get(SKIP_VARIABLE):
        hint = (
            "--skip replaces a record only inside a DataLoader; where there is none, use "
            "SafeDataset or safe_map."
        )
    else:
        hint = "To train on past bad records, use `qwen-vl-safe run --skip`."
    add_advice(error, hint)


@contextmanager
def loading_record(spares_a_generator: bool = False) -> Iterator[OpenRecord]:
    record = OpenRecord(open_record(), spares_a_generator=spares_a_generator)
    _open_records.add(record)
    try:
        with _entered(_Scope(record, _current().item)):
            yield record
    finally:
        _open_records.discard(record)
        if record.outer is not None:
            record.outer.has_media |= record.has_media
        with suppress(IndexError):  # another thread may take the last one
            while _without_record:
                record.heard.append(_without_record.popleft())


def loading(item: OpenItem) -> AbstractContextManager[None]:
    return _entered(_Scope(_current().record, item))


def _current() -> _Scope:
    return _SCOPE.get(_OUTERMOST)


@contextmanager
@uninterrupted
def _entered(scope: _Scope) -> Iterator[None]:
    token = _SCOPE.set(scope)
    try:
        yield
    finally:
        _SCOPE.reset(token)
