"""The record of skips and repairs: a folder with one JSON Lines file for each writing process."""

from __future__ import annotations

import logging
import os
import sys
import uuid
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from qwen_vl_safe._records import jsonlines
from qwen_vl_safe.errors import RequestError

_logger = logging.getLogger("qwen_vl_safe")


def prepare_folder(folder: str | os.PathLike[str]) -> Path:
    """Fail now, rather than hours later at the first bad record."""
    try:
        path = Path(folder).absolute()
        path.mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError) as error:
        raise RequestError(f"ledger must be a folder that can be made: {error}") from error
    if not os.access(path, os.W_OK):
        raise RequestError(f"the ledger folder {path} is not writable")
    return path


class Ledger:
    """One process's file. No lock is needed, and a kill can tear at most its last line."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None

    def write(self, **entry: Any) -> None:
        rank, worker = _rank(), _worker()
        if self._path is None:
            writer = "main" if worker is None else f"worker{worker}"
            self._path = self._folder / f"rank{rank}-{writer}-{uuid.uuid4().hex[:12]}.jsonl"
        time = datetime.now(timezone.utc).isoformat(timespec="seconds")
        line = jsonlines.encode(
            jsonlines.LEDGER, {**entry, "rank": rank, "worker": worker, "time": time}
        )
        try:
            with self._path.open("ab") as file:
                file.write(line)
        except OSError as error:  # a full disk must not end the run; the log keeps the entry
            self._path = None
            _logger.error("cannot write to the ledger (%s): %s", error, line.decode().strip())


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or ""
    return int(rank) if rank.isdecimal() else 0


def _worker() -> int | None:
    data = sys.modules.get("torch.utils.data")
    info = None if data is None else data.get_worker_info()
    return None if info is None else int(info.id)
