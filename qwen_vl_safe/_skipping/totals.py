"""The failures of all a loader's workers in one pass.

Each worker counts for itself, and afresh in each pass. With many workers and a small dataset, none
of them ever sees enough failures to stop the run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from qwen_vl_safe._ledger.ledger import Fault
from qwen_vl_safe._skipping.budget import is_above_rate
from qwen_vl_safe._skipping.origins import Origin
from qwen_vl_safe._skipping.tally import LOST
from qwen_vl_safe.errors import TooManyFailuresError, safe_line


class Failure(NamedTuple):
    """A record of a map-style dataset that failed in a worker."""

    origin: Origin
    fault: Fault
    size: int  # of the dataset
    rate: float  # at which its records may fail
    is_all_media_dead: bool  # it has media, and the worker has loaded none so far


class Totals:
    def __init__(self) -> None:
        self._failures: dict[tuple[str, int, float], dict[Origin, Failure]] = defaultdict(dict)

    def add(self, failures: Iterable[Failure]) -> None:
        for failure in failures:
            dataset = failure.origin.dataset, failure.size, failure.rate
            self._failures[dataset][failure.origin] = failure

    def check(self) -> None:
        """Raises TooManyFailuresError if the pass that has ended shows a reason to stop."""
        for (_, size, rate), by_record in self._failures.items():
            failures, count = list(by_record.values()), len(by_record)
            is_all_dead = all(each.is_all_media_dead for each in failures)
            if is_above_rate(count, max(size, count), rate):
                reason = f"{count} of {size} records failed, which is above max_failure_rate"
            elif is_all_dead and is_above_rate(count, count, rate):
                reason = f"all {count} records with media failed, {LOST}"
            else:
                continue
            first = failures[0]
            example = f"record {first.origin.record} in {first.origin.dataset}"
            raise TooManyFailuresError(safe_line(f"{reason} ({example}: {first.fault.in_words()})"))
