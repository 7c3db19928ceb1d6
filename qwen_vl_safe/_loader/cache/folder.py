"""The cache's files, which many processes share.

KEY.clip   a whole entry. It gets this name by a rename, once all of it is written.
KEY.part   an entry being made. Its lock makes the others that want it wait.
usage      counts of bytes, hits and misses. Its lock guards making room.
"""

from __future__ import annotations

import os
import re
import shutil
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

_SUBFOLDER = "qwen-vl-safe-clips"
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.(clip|part)")
_USAGE = struct.Struct("<4q")
_USAGE_PATIENCE_S = 2.0
_HIT_PATIENCE_S = 0.2  # counting a hit is not worth a wait
# Downloads, checkpoints and logs need the disk too. The smaller of these two is left free.
_RESERVE_SHARE, _MOST_RESERVE_BYTES = 1 / 10, 4 << 30
_FREED_AT_ONCE = 1 / 32  # of the limit, so that the folder is not listed for every entry
_TURNOVER_SHARE = 1 / 8
_AGEING_EVERY = 16
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.02

# Folders whose usage file was last found locked for too long, as by a process that is stopped.
_STUCK: set[Path] = set()


@dataclass
class Usage:
    bytes: int  # never less than the files take: a writer that is killed leaves its share counted
    hits: int = 0
    misses: int = 0
    sweeps: int = 0


class Folder:
    def __init__(self, cache_dir: str | os.PathLike[str]) -> None:
        self.path = Path(cache_dir).expanduser() / _SUBFOLDER

    def entry(self, key: str) -> Path:
        return self.path / f"{key}.clip"

    def draft(self, key: str, patience_s: float) -> AbstractContextManager[BinaryIO | None]:
        self.path.mkdir(parents=True, exist_ok=True)
        return _locked(self._draft_path(key), patience_s)

    def publish(self, key: str) -> None:
        self._draft_path(key).replace(self.entry(key))

    def discard_draft(self, key: str, draft: BinaryIO) -> None:
        """Removes our draft, unless it was published and another writer now has its name."""
        if _is_at(draft, self._draft_path(key)):
            self._draft_path(key).unlink()

    def count_hit(self, key: str) -> None:
        # Mounts are often told not to keep access times by themselves. Only its owner may set one.
        with suppress(FileNotFoundError, PermissionError):
            os.utime(self.entry(key), ns=(time.time_ns(), self.entry(key).stat().st_mtime_ns))
        with _locked(self.path / "usage", 0 if self.path in _STUCK else _HIT_PATIENCE_S) as file:
            if file is None:
                _STUCK.add(self.path)
                return
            with self._updating(file) as usage:
                usage.hits += 1

    def count_miss_and_reserve(self, draft: BinaryIO, size: int, most_bytes: int) -> bool:
        """Make room for the draft and give it its size; False if there can be none."""
        with self._usage() as usage:
            usage.misses += 1
            room = self._room(usage, most_bytes)
            # A draft that could never fit evicts nothing, but a disk that has filled up does.
            if usage.bytes + (size if size <= room else 0) > max(room, 0):
                room = self._sweep(usage, size, most_bytes)
            if usage.bytes + size > room:
                return False
            usage.bytes += size
            draft.truncate(size)  # so that a sweep counts it while it is being written
            return True

    def contents(self) -> list[Stored]:
        found = []
        for name in os.listdir(self.path) if self.path.is_dir() else ():
            if _OUR_NAMES.fullmatch(name):
                with suppress(FileNotFoundError):  # it has just been renamed or removed
                    status = (self.path / name).stat()
                    used = max(status.st_atime_ns, status.st_mtime_ns)
                    found.append(Stored(name, status.st_size, status.st_mtime_ns, used))
        return found

    def usage(self) -> Usage:
        """The counts as last written. It takes no lock, so it works in a read-only folder."""
        path = self.path / "usage"
        return self._parse_usage(path.read_bytes() if path.exists() else b"")

    def clear(self) -> None:
        if self.path.is_dir():
            with self._usage() as usage:
                for entry in self.contents():
                    self._remove(entry)
                usage.bytes = sum(entry.size for entry in self.contents())
                usage.hits = usage.misses = 0

    def _room(self, usage: Usage, most_bytes: int) -> int:
        """How much the entries may take in all, now."""
        total, _, free = shutil.disk_usage(self.path)
        reserve = int(min(total * _RESERVE_SHARE, _MOST_RESERVE_BYTES))
        room = most_bytes - _USAGE.size
        return min(room, usage.bytes + free - reserve) if total else room  # some mounts tell none

    def _sweep(self, usage: Usage, size: int, most_bytes: int) -> int:
        """Counts the files anew, and evicts to make room for this size. Returns the room."""
        usage.sweeps += 1
        kept = [e for e in self.contents() if e.name.endswith(".clip") or not self._remove(e)]
        usage.bytes = sum(entry.size for entry in kept)
        room = self._room(usage, most_bytes)
        if (excess := usage.bytes + (size if size <= room else 0) - room) > 0:
            whole = [entry for entry in kept if entry.name.endswith(".clip")]
            to_free = max(excess, int(room * _FREED_AT_ONCE))
            for victim in _victims(whole, to_free, usage.sweeps):
                self._remove(victim)
                usage.bytes -= victim.size
        return room

    def _remove(self, entry: Stored) -> bool:
        """Removes an entry, or a draft whose writer is dead."""
        path = self.path / entry.name
        if path.suffix == ".clip":
            path.unlink(missing_ok=True)
            return True
        with _locked(path, 0) as abandoned:
            if abandoned is not None:
                path.unlink()
            return abandoned is not None

    @contextmanager
    def _usage(self) -> Iterator[Usage]:
        with _locked(self.path / "usage", 0 if self.path in _STUCK else _USAGE_PATIENCE_S) as file:
            if file is None:
                _STUCK.add(self.path)
                raise TimeoutError("another process holds the lock on its usage file")
            with self._updating(file) as usage:
                yield usage

    @contextmanager
    def _updating(self, file: BinaryIO) -> Iterator[Usage]:
        _STUCK.discard(self.path)
        usage = self._parse_usage(file.read())
        yield usage
        os.pwrite(file.fileno(), _USAGE.pack(*astuple(usage)), 0)

    def _parse_usage(self, data: bytes) -> Usage:
        if len(data) >= _USAGE.size and min(counts := _USAGE.unpack_from(data)) >= 0:
            return Usage(*counts)
        return Usage(sum(entry.size for entry in self.contents()))

    def _draft_path(self, key: str) -> Path:
        return self.path / f"{key}.part"


class Stored(NamedTuple):
    name: str
    size: int
    written: int
    used: int


def _victims(entries: list[Stored], bytes_to_free: int, sweep_number: int) -> list[Stored]:
    """The entries that make room.

    Training reads a dataset in a new order each epoch. If the dataset is larger than the cache,
    dropping the least recently used entry drops nearly every one before its next use. So most
    stay, and only the newest eighth turns over, which serves the repeats of one prompt or video:

        oldest written  [ stay ................................ | turn over ]  newest written

    Every sixteenth time, the least recently used go instead, so that a dataset that is no longer
    in use leaves.
    """
    candidates = entries
    if sweep_number % _AGEING_EVERY:
        share = sum(entry.size for entry in entries) * _TURNOVER_SHARE
        newest_first = sorted(entries, key=lambda entry: entry.written, reverse=True)
        candidates = _first_bytes(newest_first, max(share, bytes_to_free))
    return _first_bytes(sorted(candidates, key=lambda entry: entry.used), bytes_to_free)


def _first_bytes(entries: Iterable[Stored], at_least: float) -> list[Stored]:
    taken, total = [], 0
    for entry in entries:
        if total >= at_least:
            break
        taken.append(entry)
        total += entry.size
    return taken


@contextmanager
def _locked(path: Path, patience_s: float) -> Iterator[BinaryIO | None]:
    """The file, made if need be, for this thread alone; None if another holds it for too long.

    Its holder may rename or remove it. Those who were waiting then compete for a new one.
    """
    import fcntl

    give_up_at, pause_s = time.monotonic() + patience_s, _FIRST_PAUSE_S
    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_ours = False
            except OSError:  # the file system has no locks
                if not os.fstat(file.fileno()).st_size:
                    path.unlink(missing_ok=True)
                raise
            else:
                is_ours = _is_at(file, path)
            if is_ours:
                try:
                    yield file
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # a forked child would keep it otherwise
                return
        if time.monotonic() >= give_up_at:
            yield None
            return
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
