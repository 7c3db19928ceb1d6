"""Records what is loaded, repaired and refused in the folder of ``QWEN_VL_SAFE_LEDGER``."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from qwen_vl_safe._ledger.ledger import Fault, LoadCount, ledger_in, prepare_folder
from qwen_vl_safe._runtime.logs import is_news

LEDGER_VARIABLE = "QWEN_VL_SAFE_LEDGER"

_folders: dict[str, Path] = {}
_counts: dict[tuple[Path, int], LoadCount] = {}  # by folder and process: a fork needs its own


def note_start(folder: str, frameworks: Sequence[str]) -> Path:
    """Leave a line even if nothing is ever loaded, which ``report`` can then point out."""
    path = prepare_folder(folder)
    ledger_in(path).write(event="run", hosts=list(frameworks))
    return path


def run_folder() -> Path | None:
    folder = os.environ.get(LEDGER_VARIABLE)
    if not folder:
        return None
    if folder not in _folders:
        _folders[folder] = prepare_folder(folder)
    return _folders[folder]


def note_loaded() -> None:
    folder = run_folder()
    if folder is None:
        return
    key = (folder, os.getpid())
    if key not in _counts:
        atexit.register(_counts.setdefault(key, LoadCount(folder)).close)
    _counts[key].add(1)


def note_faults(event: str, faults: Iterable[Fault]) -> None:
    """Repairs or refusals whose record is not known."""
    folder = run_folder()
    if folder is None:
        return
    for fault in faults:
        if is_news(folder, event, fault):
            unknown = {"dataset": None, "record": None, "record_id": None}
            ledger_in(folder).write(event=event, **unknown, **fault.fields())
