"""Groups records into packs of at most so many tokens. It depends on their lengths alone."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


class Packs(NamedTuple):
    """The packs, as two arrays. A million Python lists would be copied into every worker."""

    records: Numbers  # pack after pack
    starts: Numbers  # of each pack in ``records``, and then the end

    def members(self, pack: int) -> list[int]:
        members: list[int] = self.records[self.starts[pack] : self.starts[pack + 1]].tolist()
        return members


def pack(lengths: Numbers, capacity: int) -> Packs:
    """Packs by best fit, longest first.

    Records of length 0 are spread evenly over the packs. At least one record must be longer than 0.
    """
    # Neighbours in a file are often alike, so records of one length are taken in a mixed order.
    mixed = np.random.RandomState(0).permutation(len(lengths))
    order = mixed[np.argsort(-lengths[mixed], kind="stable")]
    sized, empty = np.split(order, [np.count_nonzero(lengths)])
    chosen, count = [], 0
    rooms: list[int] = []  # in order, each amount of room that some pack has left
    packs_with: defaultdict[int, list[int]] = defaultdict(list)
    for length in lengths[sized].tolist():
        if (place := bisect_left(rooms, length)) == len(rooms):
            number, room, count = count, capacity, count + 1
        else:
            number = packs_with[room := rooms[place]].pop()
            if not packs_with[room]:
                del rooms[place]
        if not packs_with[room - length]:
            insort(rooms, room - length)
        packs_with[room - length].append(number)
        chosen.append(number)
    numbers = np.concatenate([chosen, np.arange(len(empty)) * count // max(1, len(empty))])
    ends = np.cumsum(np.bincount(numbers))
    return Packs(order[np.argsort(numbers, kind="stable")], np.concatenate([[0], ends]))
