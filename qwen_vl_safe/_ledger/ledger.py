"""The record of skips and repairs: a folder of JSON Lines files, each with one writing process."""

from __future__ import annotations

import io
import logging
import os
import re
import sys
import threading
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path
from time import monotonic

from qwen_vl_safe._ledger import jsonlines
from qwen_vl_safe.errors import RequestError, safe_line, without_secrets
from qwen_vl_safe.repairs import Repair

_LONGEST_CAUSE = 1000
_COUNT_LINE_BYTES = 256  # room to grow, so that rewriting it never needs more disk
_logger = logging.getLogger("qwen_vl_safe")

# What differs between two errors of the same cause: remarks in brackets, names and numbers.
_PARTICULARS = (
    (re.compile(r" ?\([^()]*\)"), ""),
    (re.compile(r"'[^']*'|\S*[/\\]\S+"), "..."),
    (re.compile(r"(?<!HTTP )(?<![\w.])\d[\d,.x]*"), "N"),
)
_LONGEST, _LONGEST_READ = 100, 1000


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


@dataclass(frozen=True)
class Fault:
    """What was wrong with an item, without secrets."""

    kind: str  # an error's class or a repair's kind
    source: str | None
    cause: str
    lost: float
    passing: bool = False  # a temporary fault, by its stored name; the record may well be good

    @classmethod
    def cleaned(
        cls, kind: str, source: str | None, cause: str, lost: float, passing: bool = False
    ) -> Fault:
        cause = " ".join(without_secrets(cause).split())[:_LONGEST_CAUSE]
        return cls(kind, source, cause, lost, passing)

    @classmethod
    def of_repair(cls, repair: Repair) -> Fault:
        return cls.cleaned(repair.kind, repair.source, repair.detail, repair.lost)

    def fields(self) -> dict[str, object]:
        fields = asdict(self)
        if not self.passing:
            del fields["passing"]
        return fields

    def in_words(self) -> str:
        return ": ".join(safe_line(each) for each in (self.kind, self.source, self.cause) if each)


class Ledger:
    """One process's ledger file. Ranks need no lock, and a kill can tear only the last line."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None
        self._lock = threading.Lock()

    def write(self, **entry: object) -> None:
        line = _stamped_line(entry)
        with self._lock:
            self._path = self._path or _new_file_in(self._folder)
            try:
                _append_whole(self._path, line)
            except OSError as error:  # a full disk must not end the run; the log keeps the entry
                kept = safe_line(line.decode().strip())
                _logger.error("cannot write to the ledger (%s): %s", error, kept)


_ledgers: dict[tuple[Path, int], Ledger] = {}  # by folder and process: a fork needs its own


def ledger_in(folder: Path) -> Ledger:
    return _ledgers.setdefault((folder, os.getpid()), Ledger(folder))


class LoadCount:
    """How many items one process has loaded, as a file of one line that is rewritten in place.

    DataLoader workers leave by ``os._exit`` or a signal, so nothing can wait for the end.
    """

    def __init__(self, folder: Path) -> None:
        self._path = _new_file_in(folder, ".loaded")
        self._file: io.FileIO | None = None
        self._items, self._has_failed = 0, False
        self._second, self._line_start = -1, b""
        self._lock = threading.Lock()

    def add(self, items: int) -> None:
        with self._lock:
            self._items += items
            if self._second != (now := int(monotonic())):  # the stamp says no more than that
                stamped = _stamped_line({"event": "loaded", "pid": os.getpid()})
                self._second, self._line_start = now, stamped.removesuffix(b"}\n")
            line = self._line_start + b', "items": %d}' % self._items
            try:
                self._overwrite(line.ljust(_COUNT_LINE_BYTES - 1) + b"\n")
            except OSError as error:
                if not self._has_failed:
                    _logger.error("cannot count loaded items in the ledger: %s", error)
                self._has_failed = True

    def _overwrite(self, line: bytes) -> None:
        if self._file is None:
            _append_whole(self._path, line)
            self._file = io.FileIO(self._path, "r+")
        self._file.seek(0)
        self._file.write(line)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _stamped_line(entry: Mapping[str, object]) -> bytes:
    time = datetime.now(timezone.utc).isoformat(timespec="seconds")
    stamp = {"rank": _rank(), "worker": entry.get("worker", current_worker()), "time": time}
    return jsonlines.encode(jsonlines.LEDGER, {**entry, **stamp})


def _new_file_in(folder: Path, suffix: str = "") -> Path:
    writer = "main" if (worker := current_worker()) is None else f"worker{worker}"
    return folder / f"rank{_rank()}-{writer}-{uuid.uuid4().hex[:12]}{suffix}.jsonl"


def _append_whole(path: Path, line: bytes) -> None:
    """If the disk is full, neither a torn line nor an empty file stays behind."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            if size:
                file.truncate(size)
            else:
                path.unlink()
            raise


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or ""
    return int(rank) if rank.isdecimal() else 0


def current_worker() -> int | None:
    data = sys.modules.get("torch.utils.data")
    info = None if data is None else data.get_worker_info()
    return None if info is None else int(info.id)


def cause_group(kind: str, detail: str) -> str:
    """The words by which failures are counted together."""
    text = without_secrets(detail).partition("\n")[0][:_LONGEST_READ]
    for pattern, replacement in _PARTICULARS:
        text = pattern.sub(replacement, text)
    text = text.partition("; ")[0].strip()[:_LONGEST]
    return safe_line(f"{kind}: {text}" if text else kind)
