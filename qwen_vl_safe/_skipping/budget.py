"""When bad records are too many for a run to go on."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

_LEAST_FAILURES_TO_STOP = 20
# Chance reaches this much evidence about once in e**14, a million, tries. That leaves room for
# many workers, each of which looks after every failure.
_CONVINCING = 14.0
_RECENT_ATTEMPTS, _FAILURES_IN_A_BURST, _FAILURES_BETWEEN_ALARMS = 128, 32, 64
_SKIPS_THAT_START_A_STRETCH = 3


def is_above_rate(failures: int, attempts: int, rate: float) -> bool:
    """Whether so many failures are convincing evidence that their true rate is above ``rate``."""
    if failures < _LEAST_FAILURES_TO_STOP or failures <= rate * attempts:
        return False
    if rate == 0:
        return True
    # The log of how much likelier the counts are at the rate seen than at the rate allowed.
    counts = ((failures, rate), (attempts - failures, 1 - rate))
    evidence = sum(seen * math.log(seen / (attempts * share)) for seen, share in counts if seen)
    return evidence > _CONVINCING


class Budget:
    """The records that one process has tried, and those of them that failed.

    A record of a map-style dataset counts once, by its latest load, however often it is drawn.
    """

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self.attempts = self.failures = 0
        self._tried = memoryview(b"")  # a byte for each record
        self._failed: set[int] = set()
        self._recent: deque[bool] = deque(maxlen=_RECENT_ATTEMPTS)
        self._failed_loads = self._next_alarm_at = 0
        self._skips_in_a_row = self._skips_in_stretches = 0

    def count(self, failed: bool, index: int | None = None, dataset_size: int = 0) -> bool:
        """Counts one load, and tells whether its record is new. In a stream, each is."""
        self._recent.append(failed)
        self._failed_loads += failed
        if index is None:
            self.attempts += 1
            self.failures += failed
            return True
        if index >= len(self._tried):
            tried = np.zeros(max(dataset_size, index + 1), np.uint8)  # unused pages take no memory
            tried[: len(self._tried)] = self._tried
            self._tried = tried.data
        is_new = not self._tried[index]
        self._tried[index] = 1
        self.attempts += is_new
        if failed:
            self._failed.add(index)
        else:
            self._failed.discard(index)
        self.failures = len(self._failed)
        return is_new

    def follow_stretch(self, skipped: bool) -> None:
        """Tracks runs of bad neighbours. Call it for requested records, and not for stand-ins."""
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        self._skips_in_stretches += self._skips_in_a_row > _SKIPS_THAT_START_A_STRETCH

    def is_spent(self, dataset_size: int = 0) -> bool:
        """A stretch of bad neighbours says little about the rest of a dataset; their stand-ins,
        which are drawn from all of it, do. So stretches are excused while it has room for them.
        """
        excused = self._skips_in_stretches if self.failures <= self._rate * dataset_size else 0
        return is_above_rate(self.failures - excused, self.attempts - excused, self._rate)

    def take_alarm(self) -> bool:
        """Whether there is a burst of failures, which a long good run would otherwise hide."""
        if self._failed_loads < self._next_alarm_at or sum(self._recent) < _FAILURES_IN_A_BURST:
            return False
        unbroken = all(list(self._recent)[-_FAILURES_IN_A_BURST:])
        if not (unbroken or is_above_rate(sum(self._recent), len(self._recent), self._rate)):
            return False
        self._next_alarm_at = self._failed_loads + _FAILURES_BETWEEN_ALARMS
        return True
