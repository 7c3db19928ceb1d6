"""``safe_map``: skipping in a stream, where a recent good sample stands in for a bad record."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from qwen_vl_safe._pickling import public
from qwen_vl_safe._skipping.claims import Need
from qwen_vl_safe._skipping.copies import duplicate, duplicate_and_weigh
from qwen_vl_safe._skipping.entries import Entry, Records
from qwen_vl_safe._skipping.guard import Catch, Guard
from qwen_vl_safe._skipping.origins import Origin, id_of
from qwen_vl_safe.errors import RequestError

_Record = TypeVar("_Record")
_Sample = TypeVar("_Sample")

_FEWEST, _MOST, _MOST_BYTES = 4, 64, 128 * 2**20
_BYTES_COPIED_PER_SAMPLE, _LONGEST_PAUSE = 2 * 2**20, 31


@public
def safe_map(
    transform: Callable[[_Record], _Sample],
    records: Iterable[_Record],
    *,
    ledger: str | os.PathLike[str] | None = None,
    max_failure_rate: float = 0.05,
    catch: Catch = (),
    keep_count: bool = True,
) -> Iterator[_Sample]:
    """Like ``map``, but it goes on past bad records.

    Args:
        transform: Loads one record. In a burst of failures it is called again on a few records
            that loaded earlier, to tell bad records from a lost mount.
        records: Any iterable. A record's ``"id"``, if it has one, goes into the ledger.
        ledger: A folder in which to record every skip and repair.
        max_failure_rate: The share of records that may fail, beyond what chance explains. With 0,
            a bad record raises its own error.
        catch: Error types that mean a bad record, besides ``MediaError`` and ``OSError``.
        keep_count: Give a copy of a recent good sample for each record that is skipped.

    Raises:
        TooManyFailuresError: While iterating: the budget is spent, a mount is lost, or there is
            no good sample to repeat.
        RequestError: An argument is wrong, or the ledger folder cannot be written.
    """
    if not callable(transform):
        raise RequestError("the first argument of safe_map is the function to apply to each record")
    return _mapped(transform, records, Guard(ledger, max_failure_rate, catch), keep_count)


def _mapped(
    transform: Callable[[_Record], _Sample],
    records: Iterable[_Record],
    guard: Guard,
    keep_count: bool,
) -> Iterator[_Sample]:
    spares: RecentSamples[_Sample] = RecentSamples()
    name = getattr(transform, "__name__", type(transform).__name__)
    name = f"safe_map({name})"
    among = Records(0, Need.NOTHING, lambda position: Origin(name, position, None, True))
    owed = 0
    for position, record in enumerate(records):
        loaded = guard.attempt(transform, Entry(record, position, among, id_of(record)))
        if loaded is not None:
            if keep_count:
                spares.offer(loaded.sample)
            yield loaded.sample
        elif keep_count:
            owed += 1
        while owed and spares:
            owed -= 1
            yield spares.take()
    if owed:
        raise guard.give_up(f"all {owed} records failed, so there is none to repeat")


class RecentSamples(Generic[_Sample]):
    """A stream's stand-ins. They are copies, since whoever gets a sample may edit it."""

    def __init__(self) -> None:
        self._kept: deque[tuple[_Sample, int]] = deque()  # newest first, each with its bytes
        self._bytes = self._pause = self._turn = 0

    def __len__(self) -> int:
        return len(self._kept)

    def offer(self, sample: _Sample) -> None:
        if self._pause and len(self._kept) >= _FEWEST:
            self._pause -= 1
            return
        twin, size = duplicate_and_weigh(sample)
        # Copying every large sample would slow a stream in which nothing fails.
        self._pause = min(size // _BYTES_COPIED_PER_SAMPLE, _LONGEST_PAUSE)
        self._kept.appendleft((twin, size))
        self._bytes, self._turn = self._bytes + size, 0
        while len(self._kept) > (_FEWEST if self._bytes > _MOST_BYTES else _MOST):
            self._bytes -= self._kept.pop()[1]

    def take(self) -> _Sample:
        """A copy of the newest sample, next time of the one before it, and so on in a cycle."""
        sample, _ = self._kept[self._turn % len(self._kept)]
        self._turn += 1
        return duplicate(sample)
