"""The time that one item has left, and waiting for a background thread within it."""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from qwen_vl_safe.errors import MediaError, MediaTimeoutError, is_temporary, mark_temporary

DOWNLOADING = "downloading"
_LONGEST_WAIT_S = 1e6  # sockets and locks refuse an infinite timeout

_Result = TypeVar("_Result")


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    def within(self, outer: Deadline) -> Deadline:
        """A copy of whichever ends first."""
        return copy.copy(self if self._end <= outer._end else outer)

    def end_with(self, other: Deadline) -> None:
        """Takes over another deadline.

        An open reader keeps one object from each use to the next.
        """
        self.seconds, self._end = other.seconds, other._end

    def postpone(self, seconds: float) -> None:
        self._end += seconds

    def remaining(self) -> float:
        """Seconds left, always above 0 so that it can serve as a timeout."""
        return min(max(self._end - time.monotonic(), 1e-3), _LONGEST_WAIT_S)

    def passed(self) -> bool:
        return time.monotonic() >= self._end

    def error(self, doing: str) -> MediaTimeoutError:
        """The timeout's error.

        It counts as temporary for a download, and as lasting for a decoder.
        """
        error = MediaTimeoutError(f"timeout_s ({self.seconds:g} s) ran out while {doing}")
        return mark_temporary(error) if doing == DOWNLOADING else error

    def check(self, doing: str) -> None:
        if self.passed():
            raise self.error(doing)


def in_background(work: Callable[[], _Result]) -> futures.Future[_Result]:
    outcome: futures.Future[_Result] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:  # handed to whoever waits for the result
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def result_by(outcome: futures.Future[_Result], deadline: Deadline, doing: str) -> _Result:
    if not futures.wait([outcome], deadline.remaining()).done:
        raise deadline.error(doing)
    if isinstance(error := outcome.exception(), MediaError) and is_temporary(error):
        mark_temporary(error)  # again, so that it is noted on this thread too
    return outcome.result()
