"""JSON and JSON Lines as people save them. The bytes decide the format, never the name."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from qwen_vl_safe.check.json_documents import read_document
from qwen_vl_safe.check.rewriting import with_copies
from qwen_vl_safe.check.rows import UNDECODABLE, Flaw, Row
from qwen_vl_safe.check.selection import Selection

_GZIP = b"\x1f\x8b"
_BROKEN_GZIP = (EOFError, zlib.error, gzip.BadGzipFile)
_BOM = "\ufeff"
_STRAY_MARKS = f"{_BOM}\x1a"  # left by joining files, and DOS's end mark
_AROUND_LINE = f" \t\r\n{_STRAY_MARKS}"
_MARK_UNDECODABLE = "qwen_vl_safe.mark"

codecs.register_error(_MARK_UNDECODABLE, lambda error: (UNDECODABLE, error.end))


class TextFile:
    def __init__(
        self, path: Path, copy_encoding: str | None = None, copy_as_array: bool = False
    ) -> None:
        self._path, self._copy_encoding, self._copy_as_array = path, copy_encoding, copy_as_array
        with path.open("rb") as file:
            self._gzipped = file.read(2) == _GZIP
        with self._bytes() as file:
            head = file.read(4)
        self.encoding = json.detect_encoding(head)
        self._has_big_endian_bom = head.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
        self.by_line = self._is_json_lines()

    def _bytes(self) -> IO[bytes]:
        return gzip.open(self._path) if self._gzipped else self._path.open("rb")  # type: ignore[return-value]

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        with io.TextIOWrapper(self._bytes(), self.encoding, _MARK_UNDECODABLE, newline="") as text:
            yield text

    def _lines(self) -> Iterator[Row | Flaw]:
        number = 0
        try:
            with self._text() as text:
                for number, line in enumerate(text, 1):
                    if (record := line.strip(_AROUND_LINE)) != line.strip(" \t\r\n"):
                        yield Flaw(number, "not valid JSON: a byte order mark or Ctrl-Z is in it")
                        line = f"{record}\n"
                    if record:
                        yield Row(line=number, text=line)
        except _BROKEN_GZIP as error:
            yield _gzip_flaw(number + 1, error)

    def _is_json_lines(self) -> bool:
        lines = list(islice((each for each in self._lines() if isinstance(each, Row)), 2))
        first = lines[0].text.strip() if lines else ""
        if first.startswith("["):  # an array, unless each line is one
            return len(lines) > 1 and _parsed(lines[0]).error is None
        return first != "{"

    def entries(self) -> Iterator[Row | Flaw]:
        if self.by_line:
            return (_parsed(each) if isinstance(each, Row) else each for each in self._lines())
        try:
            with self._text() as file:
                return read_document(file.read())
        except _BROKEN_GZIP as error:
            return iter([_gzip_flaw(1, error)])

    def rows(self) -> Iterator[Row]:
        return (each for each in self.entries() if isinstance(each, Row))

    def count(self) -> int:
        return sum(isinstance(e, Row) for e in (self._lines() if self.by_line else self.entries()))

    def write(self, out: IO[bytes], selection: Selection, compress: bool) -> None:
        """The kept records with their text and line ends as they were, unless they get copies."""
        if compress:
            with gzip.GzipFile("", "wb", fileobj=out) as packed:
                return self.write(packed, selection, False)  # type: ignore[arg-type]
        # Python's codecs write a BOM by themselves, but only in this machine's byte order.
        keeps_order = self._has_big_endian_bom and self._copy_encoding is None
        order, mark = ("-be", _BOM) if keeps_order else ("", "")
        encoding = self._copy_encoding or self.encoding + order
        encode = codecs.getincrementalencoder(encoding)("backslashreplace").encode
        by_line = self.by_line and not self._copy_as_array
        out.write(encode(mark if by_line else mark + "["))
        kept = (pair for pair in enumerate(self.rows()) if selection.keeps(pair[0]))
        for position, (number, row) in enumerate(kept):
            text = row.text
            if copies := selection.copies.get(number):
                line_end = text[len(text.rstrip()) :]
                text = json.dumps(with_copies(row.value, copies), ensure_ascii=False) + line_end
            out.write(encode(text if by_line else "," * bool(position) + "\n" + text.strip()))
        if not by_line:
            out.write(encode("\n]\n"))
        return None


def _gzip_flaw(line: int, error: Exception) -> Flaw:
    detail = f"the gzip file is cut off or corrupt ({error}); the rest of it cannot be read"
    return Flaw(line, detail, rest_unread=True)


def _parsed(row: Row) -> Row:
    try:
        return Row(json.loads(row.text), row.line, row.text).checked()
    except json.JSONDecodeError as error:
        return row._replace(error=f"not valid JSON: {error.msg}, at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return row._replace(error=f"not valid JSON: {error}")
