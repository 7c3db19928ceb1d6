"""When failures are too many to be chance. Pure counting."""

from __future__ import annotations

import math
from collections import deque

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
    """One process's attempts and failures."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self.attempts = self.failures = 0
        self._recent: deque[bool] = deque(maxlen=_RECENT_ATTEMPTS)
        self._next_alarm_at = 0  # a number of failures
        self._skips_in_a_row = self._skips_in_stretches = 0

    def count(self, failed: bool) -> None:
        self.attempts += 1
        self.failures += failed
        self._recent.append(failed)

    def follow_stretch(self, skipped: bool) -> None:
        """For a record that a map-style dataset was asked for, as opposed to a stand-in."""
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
        if self.failures < self._next_alarm_at or sum(self._recent) < _FAILURES_IN_A_BURST:
            return False
        unbroken = all(list(self._recent)[-_FAILURES_IN_A_BURST:])
        if not (unbroken or is_above_rate(sum(self._recent), len(self._recent), self._rate)):
            return False
        self._next_alarm_at = self.failures + _FAILURES_BETWEEN_ALARMS
        return True
