"""Opens whatever a path holds as a stream of records."""

from __future__ import annotations

import gzip
import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, Protocol

from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._datasets import layouts, lerobot
from qwen_vl_safe._datasets.findings import (
    MALFORMED_FILE,
    UNREAD_REST,
    CleanSelection,
    CopyFormat,
    Finding,
)
from qwen_vl_safe._datasets.json_files import TextFile
from qwen_vl_safe._datasets.records import Flaw, MediaTask, Record, Row, with_copies
from qwen_vl_safe._datasets.tables import TableFile, open_table
from qwen_vl_safe._frameworks.rules import REJECTED
from qwen_vl_safe._request.kinds import KINDS
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe.errors import RequestError

_KIND_BY_SUFFIX = {
    suffix: kind for kind, facts in KINDS.items() for suffix in facts.suffixes.split()
}
_TABLE_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet", ".gz")
_MOST_FLAWS = 100


class Dataset(Protocol):
    flaws: list[Finding]  # those of the file itself; complete once ``records`` is exhausted

    def count(self) -> int: ...

    def records(self, wanted: Callable[[int], bool]) -> Iterator[Record]:
        """Those whose number is wanted, in order."""

    def state(self) -> list[int]:
        """Changes when the dataset does. A folder's own time would change with the report in it."""

    def write_clean(self, out: IO[bytes], selection: CleanSelection, name: str) -> None:
        """``name`` is the one that the copy will have."""


def open_dataset(path: Path, root: Path | None, settings: CheckSettings) -> Dataset:
    if root is not None and not root.is_dir():
        raise RequestError(f"the root {root} is not a folder")
    try:
        dataset = _open(path, root, settings)
    except (OSError, EOFError, zlib.error) as error:
        raise RequestError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from error
    is_robot, trainer = isinstance(dataset, lerobot.LeRobotFolder), settings.trainer
    if trainer.name is not None and is_robot != (trainer.name == "lerobot"):
        raise RequestError(
            f"{trainer.title} cannot read {path}: it is {'a' if is_robot else 'no'} LeRobot dataset"
        )
    if is_robot and settings.repaired is not None:
        raise RequestError("a LeRobot video cannot be replaced by a copy; use --write-clean alone")
    if settings.processor is not None and not isinstance(dataset, Table):
        raise RequestError(f"{path} has no conversations for a processor to render")
    return dataset


def _open(path: Path, root: Path | None, settings: CheckSettings) -> Dataset:
    if (path / lerobot.INFO).is_file():
        return lerobot.LeRobotFolder(path)
    if path.is_dir() or path.suffix.lower() in _KIND_BY_SUFFIX:
        return _MediaFolder(path)
    table = open_table(path)
    first = next(table.rows(), Row()).value
    if isinstance(first, dict) and lerobot.SELECTION_KEY in first:
        return lerobot.LeRobotFolder(Path(first[lerobot.SELECTION_KEY]), first.get("episodes"))
    return Table(path, table, root, settings)


class Table:
    def __init__(
        self,
        path: Path,
        table: TableFile,
        root: Path | None,
        settings: CheckSettings,
    ) -> None:
        self._path, self._table, self._trainer = path, table, settings.trainer
        self._layout, self._with_chats = (
            settings.trainer.layout(path, root),
            settings.processor is not None,
        )
        self.flaws: list[Finding] = []
        self._require_media(path)

    def _require_media(self, path: Path) -> None:
        """A file in which nothing is recognised must not pass as one without problems."""
        found = None
        for row in self._table.entries():
            if isinstance(row, Flaw):
                found = (
                    f"{found}; {row.detail}" if found and row.rest_unread else found or row.detail
                )
                continue
            if row.error is not None:
                found = found or f"line {row.line} is {row.error}"
                continue
            reading = self._layout(row.value)
            judged = any(kind in ("tag_mismatch", REJECTED) for kind, _ in reading.faults)
            text_will_do = self._with_chats or self._trainer.name is not None
            if reading.tasks or judged or (reading.chat and text_will_do):
                return
            if found is None or not found.startswith("found "):
                found = f"found {layouts.shape_of(row.value)}"
        raise RequestError(
            f"no record of {path} names an image or a video: {found or 'it has no records'}; "
            f"expected JSON, JSON Lines, CSV or Parquet with {layouts.EXPECTED}"
        )

    def count(self) -> int:
        return self._table.count()

    def state(self) -> list[int]:
        return _file_state(self._path)

    def values(self, wanted: Callable[[int], bool]) -> Iterator[object]:
        """As ``records``, but as the file has them."""
        return (row.value for number, row in enumerate(self._table.rows()) if wanted(number))

    def records(self, wanted: Callable[[int], bool]) -> Iterator[Record]:
        number, self.flaws = -1, []
        for row in chain(self._format_flaws(), self._table.entries()):
            if isinstance(row, Flaw):
                self._note(row, max(number, 0))
                continue
            number += 1
            if wanted(number):
                yield self._record(number, row)

    def _record(self, number: int, row: Row) -> Record:
        if row.error is not None:
            return Record(number, row.line, faults=(("malformed_record", row.error),))
        reading, chat = self._layout(row.value), None
        if self._with_chats and not reading.faults:
            if reading.chat is None:
                reading.faults.append(("malformed_record", "it has no conversation to render"))
            else:
                chat = reading.chat()
        tasks, faults, remarks = tuple(reading.tasks), tuple(reading.faults), tuple(reading.remarks)
        return Record(number, row.line, tasks, faults, remarks, chat)

    def _format_flaws(self) -> Iterator[Flaw]:
        table, trainer = self._table, self._trainer
        encoding = table.encoding if isinstance(table, TextFile) else "utf-8"
        is_array = isinstance(table, TextFile) and not table.by_line
        if trainer.needs_array and not (is_array and encoding == "utf-8"):
            yield Flaw(None, f"{trainer.title} reads only a JSON array, in UTF-8 without a BOM")
        elif trainer.name is not None and not encoding.startswith("utf-8"):
            yield Flaw(None, f"{trainer.title} reads only UTF-8, and this is {encoding.upper()}")

    def _note(self, flaw: Flaw, after: int) -> None:
        if flaw.rest_unread or len(self.flaws) < _MOST_FLAWS:
            kind = UNREAD_REST if flaw.rest_unread else MALFORMED_FILE
            source = describe(self._path)
            self.flaws.append(Finding(after, "error", kind, source, flaw.detail, flaw.line))

    def write_clean(self, out: IO[bytes], selection: CleanSelection, name: str) -> None:
        encoding, by_line = (
            self._trainer.name and "utf-8",
            False if self._trainer.needs_array else None,
        )
        self._table.write(out, selection, CopyFormat(name.endswith(".gz"), encoding, by_line))


class _MediaFolder:
    """Every image and video below a folder, or one such file. Hidden entries are passed over."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.flaws: list[Finding] = []
        if not path.exists():
            raise RequestError(f"cannot read {path}: no such file")
        if next(self._files(), None) is None:
            names = sorted(entry.name for entry in path.iterdir())
            tables = [name for name in names if name.endswith(_TABLE_SUFFIXES)]
            hint = (
                f"; to check a table, name the file, such as {path / tables[0]}" if tables else ""
            )
            raise RequestError(
                f"{path} holds no media: found {names[:10]}; expected {lerobot.INFO} or files "
                f"ending in {' '.join(_KIND_BY_SUFFIX)}{hint}"
            )

    def _files(self) -> Iterator[MediaTask]:
        def refuse(error: OSError) -> None:
            raise RequestError(f"cannot list {error.filename}: {error.strerror}") from error

        lone: list[tuple[str, list[str], list[str]]] = [
            (str(self._path.parent), [], [self._path.name])
        ]
        for folder, subfolders, names in (
            os.walk(self._path, onerror=refuse) if self._path.is_dir() else lone
        ):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            for name in sorted(names):
                kind = _KIND_BY_SUFFIX.get(os.path.splitext(name)[1].lower())
                if kind and not name.startswith("."):
                    yield MediaTask(kind, {kind: os.path.join(folder, name)}, (kind,))

    def count(self) -> int:
        return sum(1 for _ in self._files())

    def records(self, wanted: Callable[[int], bool]) -> Iterator[Record]:
        return (Record(n, tasks=(task,)) for n, task in enumerate(self._files()) if wanted(n))

    def state(self) -> list[int]:
        return [self.count()] if self._path.is_dir() else _file_state(self._path)

    def write_clean(self, out: IO[bytes], selection: CleanSelection, name: str) -> None:
        """A JSON Lines list of the usable files."""
        compress = name.endswith(".gz")
        with gzip.GzipFile("", "wb", fileobj=out) if compress else nullcontext(out) as file:
            for number, task in enumerate(self._files()):
                if selection.keeps(number):
                    part = with_copies(task.part, selection.copies.get(number, ()))
                    file.write((json.dumps(part) + "\n").encode())


def _file_state(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
