"""Opens whatever a path holds as a stream of records."""

from __future__ import annotations

import gzip
import json
import os
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, Protocol

from qwen_vl_safe._check.inputs import KIND_BY_SUFFIX, refusing_unreadable
from qwen_vl_safe._check.reading import reader_for
from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._datasets import lerobot
from qwen_vl_safe._datasets.csv_files import CsvFile
from qwen_vl_safe._datasets.findings import (
    MALFORMED_FILE,
    UNREAD_REST,
    CleanSelection,
    CopyFormat,
    Finding,
)
from qwen_vl_safe._datasets.json_files import TextFile
from qwen_vl_safe._datasets.parquet import ParquetFile
from qwen_vl_safe._datasets.rows import Flaw, Row, with_copies
from qwen_vl_safe._datasets.sources import Shard
from qwen_vl_safe._datasets.tables import TableFile, open_table
from qwen_vl_safe._datasets.tasks import MediaTask, Workload
from qwen_vl_safe._frameworks.columns import CsvColumns, MixedColumns, late_columns
from qwen_vl_safe._frameworks.interpretation import Interpretation
from qwen_vl_safe._frameworks.rules import REJECTED
from qwen_vl_safe._records.cells import shape_of
from qwen_vl_safe._records.layouts import EXPECTED
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe.errors import RequestError

_TABLE_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet", ".gz")
_MOST_FLAWS = 100


class Dataset(Protocol):
    flaws: list[Finding]  # those of the file itself; complete once ``records`` is exhausted

    def count(self) -> int: ...

    def records(self, wanted: Callable[[int], bool]) -> Iterator[Workload]:
        """The records whose number is wanted, in order."""

    def state(self) -> list[int]:
        """A value that changes when the dataset does.

        A folder's modification time will not serve, since writing the report into the folder
        changes it.
        """

    def fingerprint(self) -> int:
        """Tells apart datasets with the same state, such as two folders of equally many files."""

    def write_clean(self, out: IO[bytes], selection: CleanSelection, name: str) -> None:
        """Writes the clean copy. ``name`` is the name that the finished copy will have."""


def open_dataset(shard: Shard, settings: CheckSettings, is_alone: bool) -> Dataset:
    path = shard.path
    with refusing_unreadable(path):
        dataset = _open(shard, settings)
    if isinstance(dataset, Table):
        dataset.require_known_layout(is_alone)
    is_robot, trainer = isinstance(dataset, lerobot.LeRobotFolder), settings.trainer
    if trainer.name is not None and is_robot != (trainer.name == "lerobot"):
        what = "a LeRobot dataset" if is_robot else "not a LeRobot dataset"
        raise RequestError(f"{trainer.title} cannot read {path}: it is {what}")
    if is_robot and settings.repaired is not None:
        raise RequestError("a LeRobot video cannot be replaced by a copy; use --write-clean alone")
    if settings.processor is not None and not isinstance(dataset, Table):
        raise RequestError(f"{path} has no conversations for a processor to render")
    return dataset


def _open(shard: Shard, settings: CheckSettings) -> Dataset:
    path = shard.path
    if (path / lerobot.INFO).is_file():
        return lerobot.LeRobotFolder(path)
    if path.is_dir() or path.suffix.lower() in KIND_BY_SUFFIX:
        return _MediaFolder(path)
    table = open_table(path)
    first = next(table.rows(), Row()).value
    if isinstance(first, dict) and lerobot.SELECTION_KEY in first:
        return lerobot.LeRobotFolder(Path(first[lerobot.SELECTION_KEY]), first.get("episodes"))
    return Table(shard, table, settings)


class Table:
    def __init__(self, shard: Shard, table: TableFile, settings: CheckSettings) -> None:
        path = shard.path
        self._path, self._table, self._trainer = path, table, settings.trainer
        self._interpret = reader_for(settings, shard)
        self._with_chats = settings.processor is not None
        self.flaws: list[Finding] = []
        self._json = None if isinstance(table, (CsvFile, ParquetFile)) else table
        if self._json is None and self._trainer.file_reader == "json":
            raise RequestError(f"{self._trainer.title} cannot read {path}: it reads only JSON")

    def require_known_layout(self, is_alone: bool) -> None:
        """A file in which nothing is recognised must not pass as one without problems.

        Beside other files, it may have only text, or be a clean copy in which nothing is left.
        """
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
            reading = self._interpret(row.value)
            # A record that is refused for what it says is in a layout that is known.
            judged = any(kind != "unknown_layout" for kind, _ in reading.faults)
            text_will_do = self._with_chats or self._trainer.name is not None or not is_alone
            if reading.tasks or judged or (reading.chat and text_will_do):
                return
            if found is None or not found.startswith("found "):
                found = f"found {shape_of(row.value)}"
        if found is None and not is_alone:
            return
        raise RequestError(
            f"no record of {self._path} names an image or a video: {found or 'it has no records'}; "
            f"expected JSON, JSON Lines, CSV or Parquet with {EXPECTED}. To adapt another layout, "
            "use --convert"
        )

    def count(self) -> int:
        return self._table.count()

    def state(self) -> list[int]:
        return _file_state(self._path)

    def fingerprint(self) -> int:
        return self._path.stat().st_ctime_ns

    def values(self, wanted: Callable[[int], bool]) -> Iterator[object]:
        """The wanted records as the file has them, before any layout is applied."""
        return (row.value for number, row in enumerate(self._table.rows()) if wanted(number))

    def records(self, wanted: Callable[[int], bool]) -> Iterator[Workload]:
        number, self.flaws = -1, []
        for row in chain(self._trainers_objections, self._table.entries()):
            if isinstance(row, Flaw):
                self._note(row, max(number, 0) if row.record is None else row.record)
                continue
            number += 1
            if wanted(number):
                yield self._record(number, row, self._with_chats)

    def in_full(self, numbers: Collection[int]) -> Iterator[tuple[Workload, Row]]:
        """These records with their conversations, and the rows that they are read from."""
        for number, row in enumerate(islice(self._table.rows(), max(numbers) + 1)):
            if number in numbers:
                yield self._record(number, row, with_chat=True), row

    def _record(self, number: int, row: Row, with_chat: bool) -> Workload:
        if row.error is not None:
            return Workload(number, row.line, faults=(("malformed_record", row.error),))
        reading = self._read(row.value)
        if self._with_chats and not reading.faults and reading.chat is None:
            reading.faults.append(("malformed_record", "it has no conversation to render"))
        tasks, faults, remarks = tuple(reading.tasks), tuple(reading.faults), tuple(reading.remarks)
        unread = [column for record in reading.records for column in record.unread]
        workload = Workload(number, row.line, tasks, faults, remarks, unread=unread)
        if not with_chat:
            return workload
        return replace(workload, chat=reading.chat, records=reading.records)

    def _read(self, value: Any) -> Interpretation:
        """Reads a row, with the types that the trainer's ``datasets`` gives its columns."""
        if (csv := self._csv_columns) is not None:
            reading = self._interpret(csv.as_read(value))
            if csv.numeric:
                hint = f"`datasets` reads the columns {csv.numeric!r:.200} as numbers"
                reading.faults = [(kind, f"{why}; {hint}") for kind, why in reading.faults]
            return reading
        reading = self._interpret(value)
        if self._mixed_columns and (objection := self._mixed_columns.objection_to(value)):
            detail = f"{objection}, so the `datasets` of {self._trainer.title} refuses the file"
            reading.faults.append((REJECTED, detail))
        return reading

    @cached_property
    def _csv_columns(self) -> CsvColumns | None:
        if isinstance(self._table, CsvFile) and self._trainer.file_reader != "ours":
            return CsvColumns(self._table.rows(), self._trainer.keeps_empty_cells)
        return None

    @cached_property
    def _mixed_columns(self) -> MixedColumns | None:
        if self._json is not None and self._trainer.file_reader == "datasets 4.0":
            return MixedColumns(self._json.rows())
        return None

    def _late_columns(self, rows: Iterator[Row]) -> Iterator[Flaw]:
        reader = self._trainer.file_reader
        if self._json is not None and self._json.by_line and reader.startswith("datasets"):
            yield from late_columns(rows, keeps_mixed=reader == "datasets")

    @cached_property
    def _trainers_objections(self) -> list[Flaw]:
        """Why the trainer would refuse the file as it is saved, though its records can be read."""
        table, trainer = self._table, self._trainer
        flaws = list(trainer.objections_to_order(self._path, table))
        if trainer.name is None or not isinstance(table, TextFile):
            return flaws
        flaws += islice(self._late_columns(table.rows()), _MOST_FLAWS)
        by_line = trainer.reads_by_line(self._path.name)
        if by_line is None:
            if not table.encoding.startswith("utf-8"):
                detail = f"{trainer.title} reads only UTF-8, and this is {table.encoding.upper()}"
                flaws.append(Flaw(None, detail))
        elif table.by_line != by_line or table.encoding != "utf-8" or table.gzipped:
            form = "JSON Lines" if by_line else "a JSON array"
            detail = f"{trainer.title} reads this file only as {form}, in UTF-8 without a BOM"
            flaws.append(Flaw(None, detail))
        elif by_line and (line := table.first_blank_line()):
            flaws.append(Flaw(line, f"{trainer.title} fails on a blank line"))
        return flaws

    def _note(self, flaw: Flaw, after: int) -> None:
        if flaw.rest_unread or len(self.flaws) < _MOST_FLAWS:
            kind = UNREAD_REST if flaw.rest_unread else MALFORMED_FILE
            source = describe(self._path)
            self.flaws.append(Finding(after, "error", kind, source, flaw.detail, flaw.line))

    def write_clean(self, out: IO[bytes], selection: CleanSelection, name: str) -> None:
        by_line = self._trainer.reads_by_line(name)
        kept = (row for number, row in enumerate(self._table.rows()) if selection.keeps(number))
        if next(self._late_columns(kept), None):
            by_line = False  # ``datasets`` takes an array's columns from all of it
        encoding = self._trainer.name and "utf-8"
        self._table.write(out, selection, CopyFormat(name.endswith(".gz"), encoding, by_line))


class _MediaFolder:
    """Every image and video below a folder, or one such file. Hidden entries are passed over.

    It is listed once, so a file that arrives or goes later cannot shift the records' numbers.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.flaws: list[Finding] = []
        if not path.exists():
            raise RequestError(f"cannot read {path}: no such file")
        # Each folder's names are joined into one string, which takes a third of a list's memory.
        self._listing = [(folder, "/".join(names)) for folder, names in self._walk() if names]
        if not self._listing:
            names = sorted(entry.name for entry in path.iterdir())
            tables = [name for name in names if name.endswith(_TABLE_SUFFIXES)]
            hint = ""
            if tables:
                hint = f"; to check a table, name the file, such as {path / tables[0]}"
                hint += ", and to adapt its layout, use --convert"
            raise RequestError(
                f"{path} holds no media: found {names[:10]}; expected {lerobot.INFO} or files "
                f"ending in {' '.join(KIND_BY_SUFFIX)}{hint}"
            )

    def _walk(self) -> Iterator[tuple[str, list[str]]]:
        def refuse(error: OSError) -> None:
            raise RequestError(f"cannot list {error.filename}: {error.strerror}") from error

        lone: list[tuple[str, list[str], list[str]]] = [
            (str(self._path.parent), [], [self._path.name])
        ]
        for folder, subfolders, names in (
            os.walk(self._path, onerror=refuse) if self._path.is_dir() else lone
        ):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            shown = (name for name in names if not name.startswith("."))
            yield folder, sorted(name for name in shown if _suffix(name) in KIND_BY_SUFFIX)

    def _files(self) -> Iterator[MediaTask]:
        for folder, names in self._listing:
            for name in names.split("/"):
                kind = KIND_BY_SUFFIX[_suffix(name)]
                yield MediaTask(kind, {kind: os.path.join(folder, name)}, (kind,))

    def fingerprint(self) -> int:
        return zlib.crc32(ascii(self._listing).encode())

    def count(self) -> int:
        return sum(names.count("/") + 1 for _, names in self._listing)

    def records(self, wanted: Callable[[int], bool]) -> Iterator[Workload]:
        return (Workload(n, tasks=(task,)) for n, task in enumerate(self._files()) if wanted(n))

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


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _file_state(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
