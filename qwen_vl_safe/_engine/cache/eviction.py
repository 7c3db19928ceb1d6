"""Which entries make room. Pure decisions.

Training reads a dataset in a new order each epoch. If the dataset is larger than the cache,
dropping the least recently used entry drops nearly every one before its next use. So most entries
stay, and only the newest eighth turns over, which serves the repeats of one prompt or one video:

    oldest written  [ stay ...................................... | turn over ]  newest written

Every sixteenth time, the least recently used go instead, so that a dataset no longer in use leaves.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

_TURNOVER_SHARE = 1 / 8
_AGEING_EVERY = 16


class Stored(NamedTuple):
    name: str
    size: int
    written: int
    used: int


def victims(entries: list[Stored], bytes_to_free: int, sweep_number: int) -> list[Stored]:
    candidates = entries
    if sweep_number % _AGEING_EVERY:
        share = sum(entry.size for entry in entries) * _TURNOVER_SHARE
        newest_first = sorted(entries, key=lambda entry: entry.written, reverse=True)
        candidates = _first_bytes(newest_first, max(share, bytes_to_free))
    return _first_bytes(sorted(candidates, key=lambda entry: entry.used), bytes_to_free)


def _first_bytes(entries: Iterable[Stored], at_least: float) -> list[Stored]:
    taken, total = [], 0
    for entry in entries:
        if total >= at_least:
            break
        taken.append(entry)
        total += entry.size
    return taken
