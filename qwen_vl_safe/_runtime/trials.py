"""Runs the trial that decides whether a fast path may take the place of another library's call."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

from qwen_vl_safe.errors import is_machine_fault, summary_of

_Result = TypeVar("_Result")
_logger = logging.getLogger("qwen_vl_safe")


def result_of_trial(trial: Callable[[], _Result], otherwise: str) -> _Result | None:
    """None if the trial raises, which is logged with what ``otherwise`` happens."""
    try:
        return trial()
    except Exception as error:  # if the fault is the caller's, the real call raises it again
        if is_machine_fault(error):
            raise
        _logger.info("%s: %s", otherwise, summary_of(error))
        return None
