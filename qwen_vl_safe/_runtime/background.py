"""Work on a thread that the caller can walk away from. A pool's threads would hold up the exit."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from qwen_vl_safe._runtime.deadline import Deadline

_Result = TypeVar("_Result")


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
    return outcome.result()
