"""The recent results that this process holds, and the loads that its threads share.

Holding a result costs a copy, which is wasted in a shuffled pass over a dataset. So a process holds
results only while that pays. It has a little credit at first. Each result that it holds on the
chance of a repeat costs one, and each result that is asked for again earns two. Without credit it
only notes a hint of each load, which takes no reading and no copy. A hint that comes again shows
that repeats have begun, at the price of one more load.

A hint may be shared by different results. Only a key decides what is handed out.
"""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from qwen_vl_safe._loader.cache import copies
from qwen_vl_safe._loader.cache.keys import Result, judged
from qwen_vl_safe._runtime import process_cache
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.signals import uninterrupted
from qwen_vl_safe._runtime.threads import is_loader_worker
from qwen_vl_safe.repairs import Repair

_Value = TypeVar("_Value")

_FIRST_CREDIT, _MOST_CREDIT, _CREDIT_FOR_A_REPEAT = 8, 64, 2
_TRIAL_BYTES = 34 << 20  # held until repeats have shown that more is worth it
_MOST_SLOTS = 256


class _Entry(NamedTuple):
    key: Hashable
    copy: Callable[[], Any]
    repairs: tuple[Repair, ...]

    def result(self) -> Result[Any]:
        return self.copy(), list(self.repairs)


@dataclass(eq=False)
class _Slot:
    """A recent load. It takes up its size even if it is not held, so it ends when a hit would."""

    size_bytes: int = 0
    is_repeated: bool = False
    entry: _Entry | None = None


@dataclass(eq=False)
class _Flight:
    """A load that is under way."""

    thread: int = field(default_factory=threading.get_ident)
    has_ended: threading.Event = field(default_factory=threading.Event)
    is_awaited: bool = False
    entry: _Entry | None = None


class _Recent:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self.lock = threading.RLock()  # a signal handler may load too
        self.slots: OrderedDict[Hashable, _Slot] = OrderedDict()  # the latest comes last
        self.flights: dict[Hashable, _Flight] = {}
        self.size_bytes = 0
        self.credit = _FIRST_CREDIT

    @uninterrupted
    def resize(self, slot: _Slot, size_bytes: int, most_bytes: float) -> None:
        self.size_bytes += size_bytes - slot.size_bytes
        slot.size_bytes = size_bytes
        while self.size_bytes > most_bytes or len(self.slots) > _MOST_SLOTS:
            _, oldest = self.slots.popitem(last=False)
            self.size_bytes -= oldest.size_bytes

    def make_room_on_trial(self, size_bytes: int) -> None:
        room = _TRIAL_BYTES - size_bytes
        for slot in reversed(self.slots.values()):
            if slot.entry is not None and not slot.is_repeated:
                room -= slot.size_bytes
                if room < 0:
                    slot.entry = None


_recent = _Recent()
process_cache.also_clearing(_recent.start_afresh)
if hasattr(os, "register_at_fork"):  # the threads whose loads are under way do not come along
    os.register_at_fork(after_in_child=_recent.start_afresh)


class Visit:
    """One load's dealings with the memory.

    Attributes:
        needs_a_key: Whether the result may be held, or is to be. If not, use ``load``.
        may_hit: Whether something is held under this hint.
    """

    def __init__(
        self, hint: Hashable, most_bytes: float, takes_a_chance: bool = True, key_bytes: int = 0
    ) -> None:
        self._hint, self._most_bytes, self._key_bytes = hint, most_bytes, key_bytes
        with _recent.lock:
            slot = _recent.slots.get(hint)
            if slot is None:
                slot = _recent.slots[hint] = _Slot()
                self.needs_a_key = takes_a_chance and _recent.credit > 0
                self._is_on_trial = _recent.credit <= _FIRST_CREDIT
                if self.needs_a_key:
                    _recent.credit -= 1
            else:
                _recent.slots.move_to_end(hint)
                if not slot.is_repeated:
                    _recent.credit = min(_recent.credit + _CREDIT_FOR_A_REPEAT, _MOST_CREDIT)
                slot.is_repeated = self.needs_a_key = True
                self._is_on_trial = False
            _recent.resize(slot, slot.size_bytes, most_bytes)
            self._slot, self.may_hit = slot, slot.entry is not None

    def load(self, load: Callable[[], Result[_Value]]) -> Result[_Value]:
        """Loads without holding the result."""
        result = load()
        self._note(self._key_bytes + (copies.held_bytes(result[0]) or 0), None)
        return result

    @uninterrupted
    def reuse(
        self,
        key: Hashable,
        load: Callable[[], Result[_Value]],
        is_current: Callable[[], bool],
        deadline: Deadline,
    ) -> Result[_Value]:
        """The result for this key: the one that is held, another thread's, or else a new one."""
        own = _Flight()
        try:
            with _recent.lock:
                entry = self._slot.entry
                is_held = entry is not None and entry.key == key
                flight = own if is_held else _recent.flights.setdefault(key, own)
                flight.is_awaited = flight is not own
            if not is_held:
                entry = _wait_for(flight, deadline)
            if entry is not None:
                return entry.result()
            result, lasts = judged(load, is_current)
            self._hold(key, result, lasts, own)
            return result
        finally:
            with _recent.lock:
                if _recent.flights.get(key) is own:
                    del _recent.flights[key]
            own.has_ended.set()

    def _hold(self, key: Hashable, result: Result[Any], lasts: bool, flight: _Flight) -> None:
        value, repairs = result
        size_bytes = copies.held_bytes(value)
        if size_bytes is None or not lasts:
            self._note(size_bytes or 0, None)
            return
        size_bytes += self._key_bytes
        is_on_trial = self._is_on_trial and not self._slot.is_repeated
        # A trainer has many workers. Elsewhere one clip of any size is worth a trial.
        is_too_dear = is_on_trial and size_bytes > _TRIAL_BYTES and is_loader_worker()
        is_held = size_bytes <= self._most_bytes and not is_too_dear
        if is_held and is_on_trial:
            with _recent.lock:
                _recent.make_room_on_trial(size_bytes)
        if is_held or flight.is_awaited:
            flight.entry = _Entry(key, copies.held(value), tuple(repairs))
        self._note(size_bytes, flight.entry if is_held else None)

    def _note(self, size_bytes: int, entry: _Entry | None) -> None:
        with _recent.lock:
            if _recent.slots.get(self._hint) is not self._slot:
                return  # other threads have loaded much since
            self._slot.entry = entry
            if size_bytes > self._most_bytes:  # it could never be held, so it pushes nothing out
                size_bytes = 0
            _recent.resize(self._slot, size_bytes, self._most_bytes)


def _wait_for(flight: _Flight, deadline: Deadline) -> _Entry | None:
    """None if the load is this thread's own, failed, is stuck, or gave nothing that lasts."""
    if flight.thread == threading.get_ident():
        return None
    start = time.monotonic()
    flight.has_ended.wait(deadline.remaining() / 2)
    deadline.postpone(time.monotonic() - start)  # another's slowness must not fail this item
    return flight.entry
