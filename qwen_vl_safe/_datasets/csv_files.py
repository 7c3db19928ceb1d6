"""CSV with a header row, as the trainers read it. Only its name identifies it."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Mapping
from pathlib import Path

from qwen_vl_safe._datasets.findings import CleanSelection
from qwen_vl_safe._datasets.json_files import BROKEN_GZIP, TextFile, gzip_flaw
from qwen_vl_safe._datasets.rows import Flaw, Row, with_copies
from qwen_vl_safe.errors import RequestError

_LONGEST_CELL = 2**31 - 1  # a cell may hold an image in base64
_OTHER_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}


def is_csv(path: Path) -> bool:
    return path.name.lower().endswith((".csv", ".csv.gz"))


class CsvFile(TextFile):
    """A record maps each column's name to its text, or to None if the cell is empty."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        first = next(self._cell_rows(), None)
        self._header = first if isinstance(first, Row) else Row([])
        names = self._header.value
        for mark, marks in _OTHER_SEPARATORS.items():
            if len(names) == 1 and mark in names[0]:
                raise RequestError(f"{path} is separated by {marks}; save it with commas")
        for name in filter(None, names):
            if names.count(name) > 1:
                raise RequestError(f"{path} has two columns named {name!r:.60}")

    def _is_json_lines(self) -> bool:
        return False

    def _cell_rows(self) -> Iterator[Row | Flaw]:
        """Each row's cells, with the text that they were read from. A cell may span lines."""
        taken: list[str] = []
        ran_out = False

        def lines() -> Iterator[str]:
            nonlocal ran_out
            with self._text() as text:
                for line in text:
                    taken.append(line)
                    yield line
            ran_out = True

        reader, line = csv.reader(lines()), 1
        while True:
            usual_limit = csv.field_size_limit(_LONGEST_CELL)  # it is the whole process's
            try:
                cells = next(reader, None)
            except BROKEN_GZIP as error:
                yield gzip_flaw(line, error)
                return
            except csv.Error as error:
                yield Flaw(line, f"not valid CSV: {error}; the rest cannot be read", True)
                return
            finally:
                csv.field_size_limit(usual_limit)
            if cells is None:
                return
            if ran_out:
                yield Flaw(line, "a quote is never closed; the rest cannot be read", True)
                return
            if (text := "".join(taken)).strip():
                yield Row(cells, line, text).checked()
            line += len(taken)
            taken.clear()

    def entries(self) -> Iterator[Row | Flaw]:
        for each in self._cell_rows():
            if isinstance(each, Flaw):
                yield each
            elif each.line != self._header.line:
                yield self._named(each)

    def _named(self, row: Row) -> Row:
        names, cells = self._header.value, row.value
        if len(cells) > len(names):
            detail = f"{len(cells)} cells under a header of {len(names)}, {names!r:.200}"
            return row._replace(value=None, error=f"not valid CSV: {detail}")
        if not any(cells):  # as spreadsheets leave below the data
            return row._replace(value=None, error="an empty row")
        record = dict.fromkeys(names) | {n: c for n, c in zip(names, cells, strict=False) if c}
        return row._replace(value=record)

    def _copy(self, selection: CleanSelection, by_line: bool | None) -> Iterator[str]:
        yield self._header.text
        for number, row in enumerate(self.rows()):
            if selection.keeps(number):
                copies = selection.copies.get(number)
                yield self._line_of(with_copies(row.value, copies)) if copies else row.text

    def _line_of(self, record: Mapping[str, str | None]) -> str:
        csv.writer(line := io.StringIO()).writerow(record[name] for name in self._header.value)
        header = self._header.text
        return line.getvalue().removesuffix("\r\n") + header[len(header.rstrip("\r\n")) :]
