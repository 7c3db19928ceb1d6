"""Groups records into packs of at most so many tokens. It depends on lengths and a seed alone."""

from __future__ import annotations

import random
from array import array
from bisect import bisect_left, insort
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from qwen_vl_safe._datasets.corpus import Numbers

_FULL_ENOUGH = 0.96
_RECORDS_SORTED_TOGETHER = 4096  # for padded packs


class Packs(NamedTuple):
    """The packs, as two arrays. A million Python lists would be copied into every worker."""

    records: Numbers  # pack after pack
    starts: Numbers  # of each pack in ``records``, and then the end

    def members(self, pack: int) -> list[int]:
        members: list[int] = self.records[self.starts[pack] : self.starts[pack + 1]].tolist()
        return members


def pack(
    lengths: Numbers,
    capacity: int,
    seed: int = 0,
    rows: Numbers | None = None,
    is_padded: bool = False,
) -> Packs:
    """Records of length 0 are spread evenly over the packs. At least one must be longer.

    Args:
        lengths: Of each record.
        capacity: Of a pack.
        seed: Decides the order.
        rows: Which records are repeats of one row. Those do not share a pack.
        is_padded: A pack costs its longest record's tokens for each of its records.
    """
    state = np.random.RandomState(random.Random(seed).getrandbits(32))
    mixed = state.permutation(len(lengths))
    sized, empty = mixed[lengths[mixed] > 0], mixed[lengths[mixed] == 0]
    fill = _of_like_lengths if is_padded else _drawn_fairly
    sized, numbers = fill(sized, lengths, capacity, rows)
    count = int(numbers.max()) + 1
    numbers = state.permutation(count)[numbers]  # the last to be filled are unlike the first
    numbers = np.concatenate([numbers, np.arange(len(empty)) * count // max(1, len(empty))])
    records = np.concatenate([sized, empty])[np.argsort(numbers, kind="stable")]
    return Packs(records, np.concatenate([[0], np.cumsum(np.bincount(numbers))]))


def _drawn_fairly(
    order: Numbers, lengths: Numbers, capacity: int, rows: Numbers | None
) -> tuple[Numbers, Numbers]:
    """The records, and the pack of each. They are taken as they come, so a pack is like the whole.

    If that leaves too much room, the emptiest packs are filled again, longest first. That is
    tighter, but puts like with like, so no more packs are given up than it takes.
    """
    numbers = _best_fit(order, lengths, capacity, rows)
    totals = np.bincount(numbers, lengths[order])
    emptiest, best = np.argsort(totals, kind="stable"), (order, numbers)
    for share in (0.1, 0.25, 0.5, 1.0):
        if totals.sum() >= _FULL_ENOUGH * capacity * (best[1].max() + 1):
            break
        is_given_up = np.isin(numbers, emptiest[: max(2, round(share * len(totals)))])
        again = order[is_given_up]
        again = again[np.argsort(-lengths[again], kind="stable")]
        kept = np.unique(numbers[~is_given_up], return_inverse=True)[1]
        refilled = _best_fit(again, lengths, capacity, rows) + kept.max(initial=-1) + 1
        if refilled.max() < best[1].max():
            best = np.concatenate([order[~is_given_up], again]), np.concatenate([kept, refilled])
    return best


def _best_fit(order: Numbers, lengths: Numbers, capacity: int, rows: Numbers | None) -> Numbers:
    """The pack of each record: the one with the least room that is enough."""
    chosen, count = array("q"), 0
    rooms: list[int] = []  # in order, each amount of room that some pack has left
    packs_with: defaultdict[int, list[int]] = defaultdict(list)
    earlier = _earlier_repeats(order, rows)
    for index, length in enumerate(lengths[order].data):
        place = bisect_left(rooms, length)
        if earlier is not None and earlier[index] >= 0:
            taken = _packs_of_repeats(index, earlier, chosen)
            while place < len(rooms) and packs_with[rooms[place]][-1] in taken:
                place += 1
        if place == len(rooms):
            number, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            number = packs_with[room].pop()
            if not packs_with[room]:
                del rooms[place]
        if not packs_with[room - length]:
            insort(rooms, room - length)
        packs_with[room - length].append(number)
        chosen.append(number)
    return np.array(chosen, np.int64)


def _earlier_repeats(order: Numbers, rows: Numbers | None) -> memoryview | None:
    """For each place in the order, the last one before it that has the same row; or -1."""
    if rows is None:
        return None
    by_row = np.argsort(rows[order], kind="stable")
    is_repeat = np.diff(rows[order][by_row]) == 0
    earlier = np.full(len(order), -1, np.int64)
    earlier[by_row[1:][is_repeat]] = by_row[:-1][is_repeat]
    return earlier.data


def _packs_of_repeats(index: int, earlier: memoryview, chosen: array[int]) -> set[int]:
    packs = set()
    while earlier[index] >= 0:
        index = earlier[index]
        packs.add(chosen[index])
    return packs


def _of_like_lengths(
    order: Numbers, lengths: Numbers, capacity: int, rows: Numbers | None
) -> tuple[Numbers, Numbers]:
    """The records, and the pack of each. Padding is wasted, so like has to go with like."""
    records, numbers, count = array("q"), array("q"), 0
    for start in range(0, len(order), _RECORDS_SORTED_TOGETHER):
        window = order[start : start + _RECORDS_SORTED_TOGETHER]
        unfilled: list[tuple[int, int, set[int]]] = []  # each one's number, places and rows
        for record in window[np.argsort(-lengths[window], kind="stable")].tolist():
            row = record if rows is None else int(rows[record])
            found = next((each for each in unfilled if row not in each[2]), None)
            if found is None:
                found, count = (count, capacity // int(lengths[record]), set()), count + 1
                unfilled.append(found)
            found[2].add(row)
            if len(found[2]) == found[1]:
                unfilled.remove(found)
            records.append(record)
            numbers.append(found[0])
    return np.array(records, np.int64), np.array(numbers, np.int64)
