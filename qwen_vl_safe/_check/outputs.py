"""The files that a check writes. None replaces an input or another, and each appears whole."""

from __future__ import annotations

import heapq
import os
import pickle
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from qwen_vl_safe._datasets.findings import Outcome
from qwen_vl_safe.errors import RequestError, VisionError, is_machine_fault, summary_of


class Draft:
    """A file that takes its name, in the same folder, only when it is complete."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f".{uuid.uuid4().hex}.part"
        self.file = self.path.open("wb")

    def commit(self, target: Path) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self.path.replace(target)

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
        self.file.close()


class OutcomeSpool:
    """Keeps outcomes on disk until the end, and gives them back in the records' order."""

    def __init__(self, folder: Path, datasets: Sequence[str | None]) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._positions = {name: position for position, name in enumerate(datasets)}
        self._count, self._latest = 0, (0, -1)
        self._out_of_order: list[Outcome] = []  # those of records that were tried again

    def _place(self, outcome: Outcome) -> tuple[int, int]:
        return self._positions[outcome.dataset], outcome.record

    def add(self, outcome: Outcome) -> None:
        if self._place(outcome) < self._latest:
            self._out_of_order.append(outcome)
        else:
            pickle.dump(outcome, self._file)
            self._count, self._latest = self._count + 1, self._place(outcome)

    def in_order(self) -> Iterator[Outcome]:
        self._file.seek(0)
        spooled = (pickle.load(self._file) for _ in range(self._count))
        return heapq.merge(spooled, self._out_of_order, key=self._place)

    def close(self) -> None:
        self._file.close()


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RequestError(f"cannot make the folder {folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise RequestError(f"cannot write to {folder}: it is read-only")


def refuse_clashes(inputs: Sequence[Path], report: Path | None, replaced: Sequence[Path]) -> None:
    """Refuses an output that would overwrite an input or another output.

    ``replaced`` are the outputs that take the place of any file with their name.
    """
    named = {key: path for path in inputs for key in _identities(path)}
    for output in [report, *replaced] if report else replaced:
        if output.exists() and not output.is_file():
            what = "a folder" if output.is_dir() else "a device or pipe"
            raise RequestError(f"{output} is {what}; name a file to write")
        for key in _identities(output):
            if key in named:
                raise RequestError(f"{output} would overwrite {named[key]}; name another file")
            named[key] = output
    folders = [path.resolve() for path in inputs if path.is_dir()]
    for output in replaced:
        is_inside = any(output.resolve().is_relative_to(folder) for folder in folders)
        if is_inside and output.exists() and output.suffix.lower() != ".html":
            raise RequestError(f"{output} would overwrite a file of the dataset")


def _identities(path: Path) -> Iterator[object]:
    """Two paths that share one of these are the same file."""
    yield path.resolve()
    if path.exists():
        status = path.stat()
        yield status.st_dev, status.st_ino


def require_writable(output: Path) -> None:
    if not os.access(output.parent, os.W_OK):
        raise RequestError(f"cannot write {output}: its folder is missing or read-only")


class CheckStoppedError(VisionError, OSError):
    """Memory, disk or descriptors ran out, or an input or an output failed under the check."""


@contextmanager
def stopping_on_faults(doing: str, any_os_error: bool = True) -> Iterator[None]:
    try:
        yield
    except CheckStoppedError:
        raise
    except Exception as error:
        is_raw = isinstance(error, OSError) and not isinstance(error, VisionError)
        if not (is_machine_fault(error) or (is_raw and any_os_error)):
            raise
        raise CheckStoppedError(
            f"the check stopped while {doing}, and no record is to blame ({summary_of(error)})"
        ) from error


class WatchedFile:
    """An input that is read again for a copy. Its records' numbers hold only until it changes."""

    def __init__(self, path: Path) -> None:
        self._path, self._first = path, path.stat()

    def require_unchanged(self) -> None:
        if (change := self._change()) is not None:
            raise CheckStoppedError(
                f"{self._path} changed during the check ({change}), so no copy or lengths are "
                "written from it; run the check again once it is complete"
            )

    def _change(self) -> str | None:
        try:
            first, now = self._first, self._path.stat()
        except FileNotFoundError:
            return "it was removed"
        if now.st_size != first.st_size:
            return f"it had {first.st_size:,} bytes, and now has {now.st_size:,}"
        if now.st_ino != first.st_ino:
            return "another file took its place"
        # A program can put back the time of modification, but not the time of the last change.
        if (now.st_mtime_ns, now.st_ctime_ns) != (first.st_mtime_ns, first.st_ctime_ns):
            return "it has the same size, but was modified"
        return None
