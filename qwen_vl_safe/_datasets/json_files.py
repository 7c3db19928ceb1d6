"""JSON and JSON Lines as people save them. The bytes decide the format, never the name."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import IO, Any

from qwen_vl_safe._datasets.findings import CleanSelection, CopyFormat
from qwen_vl_safe._datasets.rows import UNDECODABLE, Flaw, Row, with_copies

_GZIP = b"\x1f\x8b"
BROKEN_GZIP = (EOFError, zlib.error, gzip.BadGzipFile)
_BOM = "\ufeff"
_STRAY_MARKS = f"{_BOM}\x1a"  # left by joining files, and DOS's end mark
AROUND_LINE = f" \t\r\n{_STRAY_MARKS}"
_MARK_UNDECODABLE = "qwen_vl_safe.mark"
_SPACE = " \t\r\n"
_BETWEEN_RECORDS = re.compile("[\\s,\ufeff\x1a]*")
_OBJECT_WITH_KEY = re.compile(r'\{\s*"')
_BEFORE_FIRST = re.compile(r"[ \t\r\n]*\[[ \t\r\n]*")
_BETWEEN_ELEMENTS = re.compile(r"[ \t\r\n]*,[ \t\r\n]*")
_PIECE, _LONGEST_ELEMENT = 1 << 20, 1 << 27  # in characters
_LONGEST_LINE_OF_ONE_RECORD = 1 << 23  # if that is a list, of messages or of packed records
_DECODER = json.JSONDecoder()

codecs.register_error(_MARK_UNDECODABLE, lambda error: (UNDECODABLE, error.end))


class TextFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self.gzipped = file.read(2) == _GZIP
        with self._bytes() as file:
            head = file.read(4)
        self.encoding = json.detect_encoding(head)
        self._has_big_endian_bom = head.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
        self.by_line = self._is_json_lines()

    def _bytes(self) -> IO[bytes]:
        return gzip.open(self._path) if self.gzipped else self._path.open("rb")  # type: ignore[return-value]

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        with io.TextIOWrapper(self._bytes(), self.encoding, _MARK_UNDECODABLE, newline="") as text:
            yield text

    def lines(self) -> Iterator[Row | Flaw]:
        number = 0
        try:
            with self._text() as text:
                for number, line in enumerate(text, 1):
                    if (record := line.strip(AROUND_LINE)) != line.strip(" \t\r\n"):
                        yield Flaw(number, "not valid JSON: a byte order mark or Ctrl-Z is in it")
                        line = f"{record}\n"
                    if record:
                        yield Row(line=number, text=line)
        except BROKEN_GZIP as error:
            yield gzip_flaw(number + 1, error)

    def first_blank_line(self) -> int | None:
        try:
            with self._text() as text:
                return next((n for n, line in enumerate(text, 1) if not line.strip()), None)
        except BROKEN_GZIP:  # reading the records reports it
            return None

    def _is_json_lines(self) -> bool:
        if self._starts_with_a_long_array():  # which is not read whole only to find that out
            return False
        lines = list(islice((each for each in self.lines() if isinstance(each, Row)), 2))
        first = lines[0].text.strip() if lines else ""
        if first.startswith("["):  # an array, unless each line is one
            return len(lines) > 1 and parsed(lines[0]).error is None
        return first != "{"

    def _starts_with_a_long_array(self) -> bool:
        try:
            with self._text() as text:
                start = text.readline(_LONGEST_LINE_OF_ONE_RECORD)
        except BROKEN_GZIP:  # reading the records reports it
            return False
        return len(start) == _LONGEST_LINE_OF_ONE_RECORD and start.lstrip().startswith("[")

    def entries(self) -> Iterator[Row | Flaw]:
        if self.by_line:
            return (parsed(each) if isinstance(each, Row) else each for each in self.lines())
        return self._document()

    def _document(self) -> Iterator[Row | Flaw]:
        """A sound array is read a piece at a time. Making sense of any other takes all of it."""
        try:
            with self._text() as file:
                unsound_after = yield from _read_sound_array(file)
            if unsound_after is None:
                return
            with self._text() as file:
                text = file.read()
        except BROKEN_GZIP as error:
            yield gzip_flaw(1, error)
            return
        yield from islice(_read_document(text), unsound_after, None)

    def rows(self) -> Iterator[Row]:
        return (each for each in self.entries() if isinstance(each, Row))

    def count(self) -> int:
        return sum(isinstance(e, Row) for e in (self.lines() if self.by_line else self.entries()))

    def write(self, out: IO[bytes], selection: CleanSelection, form: CopyFormat) -> None:
        """Writes the kept records as they were, unless a record names a repaired copy."""
        # Python's codecs write a BOM by themselves, but only in this machine's byte order.
        keeps_order = self._has_big_endian_bom and form.encoding is None
        order, mark = ("-be", _BOM) if keeps_order else ("", "")
        encoding = form.encoding or self.encoding + order
        encode = codecs.getincrementalencoder(encoding)("backslashreplace").encode
        with gzip.GzipFile("", "wb", fileobj=out) if form.compress else nullcontext(out) as file:
            file.write(encode(mark))
            for text in self._copy(selection, form.by_line):
                file.write(encode(text))

    def _copy(self, selection: CleanSelection, by_line: bool | None) -> Iterator[str]:
        by_line = self.by_line if by_line is None else by_line
        if not by_line:
            yield "["
        kept = (pair for pair in enumerate(self.rows()) if selection.keeps(pair[0]))
        for position, (number, row) in enumerate(kept):
            text, copies = row.text, selection.copies.get(number, ())
            if copies or (by_line and not self.by_line):
                line_end = text[len(text.rstrip()) :] if self.by_line else "\n"
                text = json.dumps(with_copies(row.value, copies), ensure_ascii=False) + line_end
            yield text if by_line else "," * bool(position) + "\n" + text.strip()
        if not by_line:
            yield "\n]\n"


def gzip_flaw(line: int, error: Exception) -> Flaw:
    detail = f"the gzip file is cut off or corrupt ({error}); the rest of it cannot be read"
    return Flaw(line, detail, rest_unread=True)


def parsed(row: Row) -> Row:
    try:
        return Row(json.loads(row.text), row.line, row.text).checked()
    except json.JSONDecodeError as error:
        return row._replace(error=f"not valid JSON: {error.msg}, at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return row._replace(error=f"not valid JSON: {error}")


def _read_sound_array(file: IO[str]) -> Generator[Row, None, int | None]:
    """The elements up to the first irregularity. Returns how many those are, or None for all."""
    text, end, line, count = "", 0, 1, 0
    lead = _BEFORE_FIRST
    while True:
        gap = lead.match(text, end)
        element = None if gap is None else _whole_element(text, gap.end())
        if gap is not None and element is not None:
            line += text.count("\n", end, gap.end())
            value, end = element
            row = Row(value, line, text[gap.end() : end])
            yield row.checked()
            line, count, lead = line + row.text.count("\n"), count + 1, _BETWEEN_ELEMENTS
            continue
        text, end = text[end:], 0
        more = "" if len(text) > _LONGEST_ELEMENT else file.read(max(_PIECE, len(text)))
        if not more:
            return None if count and text.strip(_SPACE) == "]" and not file.read(1) else count
        text += more


def _whole_element(text: str, start: int) -> tuple[object, int] | None:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):  # it goes on in the next piece, or it is broken
        return None
    return (value, end) if isinstance(value, (dict, list)) else None


def _read_document(text: str) -> Iterator[Row | Flaw]:
    """The elements of an array, or objects one after another, each with its own text."""
    opening = _after_gap(text, 0)
    is_array = text.startswith("[", opening)
    line, counted = 1 + text.count("\n", 0, opening), opening
    if junk := text[:opening].strip(_SPACE):
        yield Flaw(1, f"not valid JSON: it starts with {junk[:20]!r}")
    end, records, previous = opening + is_array, 0, None
    while True:
        start = _after_gap(text, end)
        line, counted = line + text.count("\n", counted, start), start
        closes = start == len(text) or (is_array and text[start] == "]")
        expected = "," if is_array and records and not closes else ""
        found = text[end:start].strip(_SPACE)
        if records == 1 and not is_array and not closes:
            yield Flaw(line, "neither JSON nor JSON Lines: the records are not in an array")
        elif found != expected and start < len(text) + (not is_array):
            wrong = f"{found[:20]!r} is out of place" if found else "a comma is missing"
            yield Flaw(line, f"not valid JSON: {wrong}")
        if closes:
            break
        records += 1
        try:
            previous, end = _DECODER.raw_decode(text, start)
            yield Row(previous, line, text[start:end]).checked()
        except (ValueError, RecursionError) as error:
            end = _end_of_broken_record(text, start, previous)
            if end < 0:
                yield Row(line=line, error=f"not valid JSON: {error}; the rest cannot be read")
                yield _unread(text, start, line)
                return
            last = line + text.count("\n", start, end)
            yield Row(line=line, error=f"not valid JSON: {error} (the record ends on line {last})")
    if is_array and start == len(text):
        yield Flaw(line, "the file ends before its closing bracket; the rest cannot be read", True)
    elif is_array and _after_gap(text, start + 1) < len(text):
        yield _unread(text, start + 1, line, "the array closes early, and ")
    elif is_array and (junk := text[start + 1 :].strip(_SPACE)):
        yield Flaw(line, f"not valid JSON: it ends with {junk[:20]!r}")


def _after_gap(text: str, position: int) -> int:
    gap = _BETWEEN_RECORDS.match(text, position)
    return gap.end() if gap else position


def _unread(text: str, position: int, line: int, reason: str = "") -> Flaw:
    size = f"{len(text) - position:,} of {len(text):,} characters"
    detail = f"{reason}the rest of the file cannot be read ({size}); no record in it was checked"
    return Flaw(line, detail, rest_unread=True)


def _end_of_broken_record(text: str, start: int, previous: Any) -> int:
    """Where a broken record ends, going by its indentation; -1 if that might skip a good one."""
    indent = text[text.rfind("\n", 0, start) + 1 : start]
    if indent.strip():
        return -1
    following = text.find(f"\n{indent}{{", start)
    if following < 0 and (following := text.rfind("\n]", start)) < 0:
        return -1
    broken = text[start:following].rstrip(_SPACE).removesuffix(",")
    lines = broken.split("\n")
    nested = all(line.startswith((f"{indent} ", f"{indent}\t")) for line in lines[1:-1])
    if not nested or (len(lines) == 1 and broken.rstrip() == "{"):
        return -1
    neighbours = [previous, _object_at(text, _after_gap(text, following))]
    shapes = [set(each) for each in neighbours if isinstance(each, dict)]
    inner = (_object_at(broken, found.start()) for found in _OBJECT_WITH_KEY.finditer(broken, 1))
    if not shapes or any(each and set(each) & shape for each in inner for shape in shapes):
        return -1
    return start + len(broken)


def _object_at(text: str, position: int) -> Any:
    try:
        return _DECODER.raw_decode(text, position)[0]
    except (ValueError, RecursionError):  # then no record starts here
        return None
