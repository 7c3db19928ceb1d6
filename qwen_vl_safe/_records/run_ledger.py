"""Writes what the engine repairs and refuses to the folder that ``QWEN_VL_SAFE_LEDGER`` names."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from qwen_vl_safe._records.ledger import Ledger, prepare_folder
from qwen_vl_safe.errors import MediaError, cause_of
from qwen_vl_safe.repairs import Repair

LEDGER_VARIABLE = "QWEN_VL_SAFE_LEDGER"


def note_loaded(repairs: Sequence[Repair], items: int) -> None:
    """``items`` is 0 for a further read of a video that is already open."""
    for repair in repairs:
        _write("repair", repair.kind, repair.source, repair.detail, repair.lost)


def note_refused(source: str, error: MediaError) -> None:
    _write("skip", type(error).__name__, source, cause_of(error), 1.0)


def _write(event: str, kind: str, source: str, cause: str, lost: float) -> None:
    if folder := os.environ.get(LEDGER_VARIABLE):
        _ledger(folder, os.getpid()).write(
            event=event,
            record=None,
            record_id=None,
            kind=kind,
            source=source,
            cause=cause,
            lost=lost,
        )


@functools.cache
def _ledger(folder: str, pid: int) -> Ledger:
    return Ledger(prepare_folder(folder))
