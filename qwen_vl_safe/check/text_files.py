"""JSON and JSON Lines as people save them. The bytes decide the format, never the name."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

_GZIP = b"\x1f\x8b"
_BOM = "\ufeff"
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_IGNORED_AROUND_LINE = f" \t\r\n{_BOM}\x1a"  # the last two: joined files, and DOS's end mark
_LINES_TO_SNIFF = 20


class Row(NamedTuple):
    value: Any = None
    line: int | None = None
    text: str = ""
    error: str | None = None


class TextFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._gzipped = file.read(2) == _GZIP
        with self._bytes() as file:
            head = file.read(4)
        self._encoding = json.detect_encoding(head)
        self._has_big_endian_bom = head.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
        self._by_line = self._is_json_lines()

    def _bytes(self) -> IO[bytes]:
        file: Any = gzip.open(self._path) if self._gzipped else self._path.open("rb")  # noqa: SIM115
        return file  # type: ignore[no-any-return]

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        errors = "surrogateescape" if self._encoding.startswith("utf-8") else "replace"
        with io.TextIOWrapper(self._bytes(), self._encoding, errors, newline="") as text:
            yield text

    def _lines(self) -> Iterator[Row]:
        number = 0
        try:
            with self._text() as text:
                for number, line in enumerate(text, 1):
                    if line.strip(_IGNORED_AROUND_LINE):
                        yield Row(line=number, text=line)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            yield Row(line=number + 1, error=f"the gzip file is cut off or corrupt here: {error}")

    def _is_json_lines(self) -> bool:
        lines = [row for row, _ in zip(self._lines(), range(_LINES_TO_SNIFF), strict=False)]
        first = lines[0].text.strip(_IGNORED_AROUND_LINE) if lines else ""
        if first.startswith("["):  # an array, unless each line is one
            return len(lines) > 1 and _parsed(lines[0]).error is None
        return first != "{"

    def rows(self) -> Iterator[Row]:
        return map(_parsed, self._lines()) if self._by_line else self._document_rows()

    def count(self) -> int:
        return sum(1 for _ in (self._lines() if self._by_line else self._document_rows()))

    def _document_rows(self) -> Iterator[Row]:
        """The elements of an array, or objects one after another, each with its own text."""
        try:
            with self._text() as file:
                text = file.read().rstrip(_IGNORED_AROUND_LINE)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            yield Row(line=1, error=f"the gzip file is cut off or corrupt: {error}")
            return
        is_array, decoder = text.lstrip().startswith("["), json.JSONDecoder()
        position, line, counted = text.index("[") + 1 if is_array else 0, 1, 0
        while (position := _end(_BETWEEN_RECORDS, text, position)) < len(text):
            if is_array and position == len(text) - 1 and text[position] == "]":
                return
            line, counted = line + text.count("\n", counted, position), position
            try:
                value, end = decoder.raw_decode(text, position)
                yield _checked(Row(value, line, text[position:end]))
            except (ValueError, RecursionError) as error:
                yield Row(line=line, error=f"not valid JSON: {error}")
                if (end := _next_at_same_indent(text, position)) < 0:
                    return
            position = end
        if is_array:
            yield Row(line=text.count("\n") + 1, error="the file ends before its closing bracket")

    def write(self, out: IO[bytes], keep: Callable[[int], bool], compress: bool) -> None:
        """The kept records with their text, encoding and line ends as they were."""
        if compress:
            with gzip.GzipFile("", "wb", fileobj=out) as packed:
                return self.write(packed, keep, False)  # type: ignore[arg-type]
        # Python's codecs write a BOM by themselves, but only in this machine's byte order.
        order, mark = ("-be", _BOM) if self._has_big_endian_bom else ("", "")
        encode = codecs.getincrementalencoder(self._encoding + order)().encode
        out.write(encode(mark if self._by_line else mark + "["))
        kept = (row for number, row in enumerate(self.rows()) if keep(number))
        for position, row in enumerate(kept):
            lead = "" if self._by_line else ",\n" if position else "\n"
            out.write(encode(lead + row.text))
        if not self._by_line:
            out.write(encode("\n]\n"))
        return None


def _end(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _next_at_same_indent(text: str, position: int) -> int:
    indent = text[text.rfind("\n", 0, position) + 1 : position]
    return -1 if indent.strip() else text.find(f"\n{indent}{{", position)


def _parsed(row: Row) -> Row:
    if row.error is not None:
        return row
    try:
        return _checked(row._replace(value=json.loads(row.text.strip(_IGNORED_AROUND_LINE))))
    except json.JSONDecodeError as error:
        return row._replace(error=f"not valid JSON: {error.msg}, at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return row._replace(error=f"not valid JSON: {error}")


def _checked(row: Row) -> Row:
    if not row.text.isascii() and _NOT_UTF8.search(row.text):
        return row._replace(error="the text is not valid UTF-8; save the file as UTF-8")
    return row
