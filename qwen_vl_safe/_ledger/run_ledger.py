"""Records what is loaded, repaired and refused in the folder of ``QWEN_VL_SAFE_LEDGER``."""

from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from qwen_vl_safe._ledger.ledger import Ledger, LoadCount, prepare_folder
from qwen_vl_safe.errors import MediaError, cause_of, source_of
from qwen_vl_safe.repairs import Repair

LEDGER_VARIABLE = "QWEN_VL_SAFE_LEDGER"

_LONGEST_CAUSE = 1000


class _Files(NamedTuple):
    events: Ledger
    loads: LoadCount


_opened: dict[tuple[str, int], _Files] = {}  # by folder and process: a forked child needs its own


def note_start(folder: str, hosts: Sequence[str]) -> Path:
    """Leave a line even if nothing is ever loaded, which ``report`` can then point out."""
    path = prepare_folder(folder)
    Ledger(path).append({"event": "run", "hosts": list(hosts)})
    return path


def note_loaded(repairs: Sequence[Repair], items: int) -> None:
    """``items`` is 0 for a further read of a video that is already open."""
    if (files := _files()) is None:
        return
    if items:
        files.loads.add(items)
    for repair in repairs:
        _write(files, "repair", repair.kind, repair.source, repair.detail, repair.lost)


def note_refused(source: str, error: MediaError) -> None:
    if (files := _files()) is not None:
        kind = type(error).__name__
        _write(files, "refusal", kind, source_of(error) or source, cause_of(error), 1.0)


def _write(files: _Files, event: str, kind: str, source: str, cause: str, lost: float) -> None:
    cause = " ".join(cause.split())[:_LONGEST_CAUSE]
    entry = {"event": event, "record": None, "record_id": None, "kind": kind, "source": source}
    files.events.append({**entry, "cause": cause, "lost": lost})


def _files() -> _Files | None:
    if not (folder := os.environ.get(LEDGER_VARIABLE)):
        return None
    key = (folder, os.getpid())
    if key not in _opened:
        path = prepare_folder(folder)
        files = _opened.setdefault(key, _Files(Ledger(path), LoadCount(path)))
        atexit.register(files.loads.close)
    return _opened[key]
