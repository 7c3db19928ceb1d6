"""Opens whatever a path holds as a stream of records."""

from __future__ import annotations

import gzip
import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Protocol

from qwen_vl_safe._request.parts import Kind
from qwen_vl_safe._sources.describe import describe
from qwen_vl_safe.check import layouts, lerobot, parquet_files
from qwen_vl_safe.check.findings import MALFORMED_FILE, UNREAD_REST, Finding, MediaTask, Record
from qwen_vl_safe.check.rows import Flaw, Row
from qwen_vl_safe.check.text_files import TextFile
from qwen_vl_safe.errors import RequestError

_SUFFIXES: dict[Kind, str] = {
    "image": ".jpg .jpeg .jfif .png .webp .gif .bmp .tif .tiff .avif .heic .heif .mpo .ppm .pgm",
    "video": ".mp4 .m4v .mov .mkv .webm .avi .flv .ts .m2ts .mts .mpg .mpeg .wmv .3gp .ogv .h264",
}
_KIND_BY_SUFFIX = {suffix: kind for kind, names in _SUFFIXES.items() for suffix in names.split()}
_TABLE_SUFFIXES = (".json", ".jsonl", ".parquet", ".gz")
_MOST_FLAWS = 100


class Dataset(Protocol):
    flaws: list[Finding]  # those of the file itself; complete once ``records`` is exhausted

    def count(self) -> int: ...

    def records(self, wanted: Callable[[int], bool]) -> Iterator[Record]:
        """Those whose number is wanted, in order."""

    def write_clean(
        self, out: IO[bytes], errors: list[Finding], in_shard: Callable[[int], bool], compress: bool
    ) -> None: ...


def open_dataset(path: Path, root: Path | None) -> Dataset:
    if root is not None and not root.is_dir():
        raise RequestError(f"the root {root} is not a folder")
    try:
        if (path / lerobot.INFO).is_file():
            return lerobot.LeRobotFolder(path)
        if path.is_dir() or path.suffix.lower() in _KIND_BY_SUFFIX:
            return _MediaFolder(path)
        with path.open("rb") as file:
            is_parquet = file.read(4) == parquet_files.MAGIC
        table = parquet_files.ParquetFile(path) if is_parquet else TextFile(path)
        first = next(table.rows(), Row()).value
    except (OSError, EOFError, zlib.error) as error:
        raise RequestError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if isinstance(first, dict) and lerobot.SELECTION_KEY in first:
        return lerobot.LeRobotFolder(Path(first[lerobot.SELECTION_KEY]), first.get("episodes"))
    # Training scripts resolve relative paths against either of these.
    roots = (root,) if root else (path.parent, Path.cwd())
    return _Table(path, table, tuple(str(each.absolute()) for each in roots))


class _Table:
    def __init__(
        self, path: Path, table: parquet_files.ParquetFile | TextFile, roots: tuple[str, ...]
    ) -> None:
        self._path, self._table, self._roots = path, table, roots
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
            tasks, faults = layouts.interpret(row.value, self._roots)
            if tasks or any(kind == "tag_mismatch" for kind, _ in faults):
                return
            if found is None or found.startswith("line "):
                found = f"found {layouts.shape_of(row.value)}"
        raise RequestError(
            f"no record of {path} names an image or a video: {found or 'it has no records'}; "
            f"expected JSON, JSON Lines or Parquet with {layouts.EXPECTED}"
        )

    def count(self) -> int:
        return self._table.count()

    def records(self, wanted: Callable[[int], bool]) -> Iterator[Record]:
        number, self.flaws = -1, []
        for row in self._table.entries():
            if isinstance(row, Flaw):
                self._note(row, max(number, 0))
                continue
            number += 1
            if not wanted(number):
                continue
            if row.error is not None:
                yield Record(number, row.line, faults=(("malformed_record", row.error),))
            else:
                tasks, faults = layouts.interpret(row.value, self._roots)
                yield Record(number, row.line, tuple(tasks), tuple(faults))

    def _note(self, flaw: Flaw, after: int) -> None:
        if flaw.rest_unread or len(self.flaws) < _MOST_FLAWS:
            kind = UNREAD_REST if flaw.rest_unread else MALFORMED_FILE
            source = describe(self._path)
            self.flaws.append(Finding(after, "error", kind, source, flaw.detail, flaw.line))

    def write_clean(
        self, out: IO[bytes], errors: list[Finding], in_shard: Callable[[int], bool], compress: bool
    ) -> None:
        self._table.write(out, _usable(errors, in_shard), compress)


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
                    yield MediaTask(kind, {kind: os.path.join(folder, name)})

    def count(self) -> int:
        return sum(1 for _ in self._files())

    def records(self, wanted: Callable[[int], bool]) -> Iterator[Record]:
        return (Record(n, tasks=(task,)) for n, task in enumerate(self._files()) if wanted(n))

    def write_clean(
        self, out: IO[bytes], errors: list[Finding], in_shard: Callable[[int], bool], compress: bool
    ) -> None:
        """A JSON Lines list of the usable files."""
        with gzip.GzipFile("", "wb", fileobj=out) if compress else nullcontext(out) as file:
            for record in self.records(_usable(errors, in_shard)):
                for task in record.tasks:
                    assert isinstance(task, MediaTask)
                    file.write((json.dumps(task.part) + "\n").encode())


def _usable(errors: list[Finding], in_shard: Callable[[int], bool]) -> Callable[[int], bool]:
    bad = {finding.record for finding in errors}
    return lambda number: in_shard(number) and number not in bad
