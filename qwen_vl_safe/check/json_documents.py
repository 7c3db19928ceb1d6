"""A JSON array, record by record. All that ``json.load`` would reject is reported."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from qwen_vl_safe.check.rows import Flaw, Row

_SPACE = " \t\r\n"
_BETWEEN_RECORDS = re.compile("[\\s,\ufeff\x1a]*")
_OBJECT_WITH_KEY = re.compile(r'\{\s*"')
_DECODER = json.JSONDecoder()


def read_document(text: str) -> Iterator[Row | Flaw]:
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
                yield Row(line=line, error=f"not valid JSON: {error}; the rest goes unread")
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
    """Where the indentation says that it ends, or -1 if that might skip another record too."""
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
