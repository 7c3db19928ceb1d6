"""A file's rows by number, with no Python object kept for any of them.

Forked workers come to copy every object that they touch, so a list of a million records grows in
each. Here they share an open file and two arrays of offsets. JSON Lines in UTF-8 is read where it
lies. No other format can be entered at any row cheaply, so its rows are written once to a temporary
file, which has no name and so cannot outlive the run.
"""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterable, Iterator
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any

import numpy as np

from qwen_vl_safe._datasets.json_files import AROUND_LINE, TextFile, parsed
from qwen_vl_safe._datasets.rows import Flaw, Row
from qwen_vl_safe._datasets.tables import open_table
from qwen_vl_safe.errors import RequestError, is_machine_fault, summary_of


class FileRows:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            table = open_table(self.path)
            self._in_place = False
            if isinstance(table, TextFile) and _is_plain_json_lines(table):
                self._index_lines(table)
            else:
                self._copy_rows(table.entries())
        except (OSError, EOFError, zlib.error) as error:
            if is_machine_fault(error):
                raise
            raise RequestError(f"cannot read {path} ({summary_of(error)})") from error
        self._state = self._current_state()

    def _index_lines(self, table: TextFile) -> None:
        self._in_place = True
        self._own(os.open(self.path, os.O_RDONLY))
        with self.path.open(encoding="latin-1", newline="") as file:  # a character for each byte
            sizes = np.fromiter(map(len, file), np.int64)
        lines = np.fromiter((row.line for row in self._rows(table.lines())), np.int64) - 1
        self._ends = np.cumsum(sizes)[lines]
        self._starts = self._ends - sizes[lines]

    def _copy_rows(self, entries: Iterable[Row | Flaw]) -> None:
        offsets = array("q", [0])
        with tempfile.TemporaryFile() as file:
            for row in self._rows(entries):
                stored = (row.value, row.error, row.is_padded)
                offsets.append(offsets[-1] + file.write(pickle.dumps(stored)))
            self._own(os.dup(file.fileno()))
        self._starts, self._ends = np.asarray(offsets)[:-1], np.asarray(offsets)[1:]

    def _rows(self, entries: Iterable[Row | Flaw]) -> Iterator[Row]:
        for entry in entries:
            if isinstance(entry, Row):
                yield entry
            elif entry.rest_unread:
                raise RequestError(f"{self.path}, line {entry.line}: {entry.detail}")

    def _own(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def _current_state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Row:
        start, end = int(self._starts[number]), int(self._ends[number])
        data = os.pread(self._descriptor, end - start, start)
        if not self._in_place:
            value, error, is_padded = pickle.loads(data)
            return Row(value, error=error, is_padded=is_padded)
        row = parsed(Row(text=data.decode(errors="surrogateescape").strip(AROUND_LINE)))
        if row.error is not None and self._current_state() != self._state:
            raise RequestError(f"{self.path} has been rewritten since it was opened")
        return row

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker is handed the open file. Any other copy reads the path anew."""
        if context.get_spawning_popen() is None:
            return FileRows, (self.path,)
        return _inherited, (vars(self), reduction.DupFd(self._descriptor))


def _is_plain_json_lines(table: TextFile) -> bool:
    return table.by_line and not table.gzipped and table.encoding.startswith("utf-8")


def _inherited(state: dict[str, Any], descriptor: Any) -> FileRows:
    rows = object.__new__(FileRows)
    vars(rows).update(state)
    rows._own(descriptor.detach())
    return rows
