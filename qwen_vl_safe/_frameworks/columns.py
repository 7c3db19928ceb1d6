"""How the ``datasets`` library types a file's columns, which most trainers read their files with.

It makes an Arrow table, in which a column has one type. Up to 4.0, which is LLaMA-Factory's newest,
a JSON file with two types in one column is refused whole. The releases that ms-swift and TRL use
keep such a column as JSON. All of them fix a JSON Lines file's columns after its first 10 MiB.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from qwen_vl_safe._datasets.rows import Flaw, Row

Column = tuple[str | None, ...]  # the keys that lead to a value; None stands for a list's entries

_FIRST_CHUNK_BYTES = 10 << 20
_TEXT, _NUMBER, _FLAG = "text", "a number", "true or false"
_TYPE_NAMES = {
    str: _TEXT,
    int: _NUMBER,
    float: _NUMBER,
    bool: _FLAG,
    list: "a list",
    dict: "an object",
}


def _cells(value: Any, column: Column = ()) -> Iterator[tuple[Column, Any]]:
    """Every value in a record at any depth, each before those that it holds."""
    waiting = [(column, value)]
    while waiting:
        column, value = waiting.pop()
        yield column, value
        if isinstance(value, dict):
            waiting += [((*column, key), each) for key, each in reversed(value.items())]
        elif isinstance(value, list):
            waiting += [((*column, None), each) for each in reversed(value)]


def _typed_cells(record: Any) -> dict[tuple[Column, str], None]:
    """The record's columns with their types, as the keys of a dict, which keeps their order."""
    cells = _cells(record) if isinstance(record, dict) else ()
    return {(at, _TYPE_NAMES[type(value)]): None for at, value in cells if value is not None}


def _name_of(column: Column) -> str:
    return repr("".join("[]" if key is None else f".{key}" for key in column)[1:200])


class _UsualType(NamedTuple):
    name: str
    first_record: int


class MixedColumns:
    """The columns that hold several types. In each, the type that most records have is right."""

    def __init__(self, rows: Iterable[Row]) -> None:
        counts = defaultdict[Column, Counter[str]](Counter)
        first_records: dict[tuple[Column, str], int] = {}
        for number, row in enumerate(rows):
            for column, name in _typed_cells(row.value):
                counts[column][name] += 1
                first_records.setdefault((column, name), number)
        self._usual: dict[Column, _UsualType] = {}
        for column, names in counts.items():
            if len(names) > 1:
                name = names.most_common(1)[0][0]
                self._usual[column] = _UsualType(name, first_records[column, name])

    def objection_to(self, record: Any) -> str | None:
        for column, name in _typed_cells(record) if self._usual else ():
            if (usual := self._usual.get(column)) and usual.name != name:
                return (
                    f"the column {_name_of(column)} holds {name} here, and {usual.name} in record "
                    f"{usual.first_record}"
                )
        return None


class _FirstChunk:
    """The columns that ``datasets`` takes from the start of a file."""

    def __init__(self, keeps_mixed: bool) -> None:
        self._keeps_mixed = keeps_mixed
        self._types = defaultdict[Column, set[type]](set)
        self._keys: dict[Column, set[str]] = {}
        self._as_json: set[Column] = set()  # these take any value later

    def learn(self, record: Any) -> None:
        for column, value in _cells(record):
            types = self._types[column]
            if value is None or not column:
                continue
            types.add(type(value))
            is_mixed = len({_TYPE_NAMES[each] for each in types}) > 1
            if isinstance(value, dict):
                is_mixed |= not value or self._keys.setdefault(column, set(value)) != set(value)
            if is_mixed and self._keeps_mixed:
                self._as_json.add(column)

    def objections_to(self, record: Any) -> Iterator[tuple[Column, str]]:
        passed_over = set(self._as_json)
        for column, value in _cells(record):
            if column in passed_over or column[:-1] in passed_over:
                passed_over.add(column)
            elif column and (objection := self._objection(column, value)):
                passed_over.add(column)
                yield column, objection

    def _objection(self, column: Column, value: Any) -> str | None:
        types = self._types.get(column)
        if value is None:
            return "is absent from" if types is None and column[-1] is not None else None
        if not types:
            return "has no value in"
        if types == {int} and isinstance(value, float) and not value.is_integer():
            return "holds a fraction here, and only whole numbers in"
        name, earlier = _TYPE_NAMES[type(value)], {_TYPE_NAMES[each] for each in types}
        becomes_text = earlier == {_TEXT} and name in (_NUMBER, _FLAG)
        if name in earlier or becomes_text or not self._keeps_mixed:  # MixedColumns reports that
            return None
        return f"holds {name} here, and {earlier.pop()} in"


def late_columns(rows: Iterable[Row], keeps_mixed: bool) -> Iterator[Flaw]:
    """The columns of a JSON Lines file whose later values do not fit their first type."""
    first_chunk, offset, reported = _FirstChunk(keeps_mixed), 0, set[Column]()
    for number, row in enumerate(rows):
        record = row.value if isinstance(row.value, dict) else {}
        if offset <= _FIRST_CHUNK_BYTES:
            first_chunk.learn(record)
            offset += len(row.text.encode(errors="replace"))
            continue
        for column, objection in first_chunk.objections_to(record):
            if column not in reported:
                reported.add(column)
                detail = (
                    f"the column {_name_of(column)} {objection} the first 10 MiB, so `datasets` "
                    f"refuses the file at record {number}; it reads a JSON array, as --write-clean "
                    "then writes"
                )
                yield Flaw(row.line, detail, record=number)


class CsvColumns:
    """A CSV file's cells as ``datasets`` gives them: a column of numbers is no longer text."""

    def __init__(self, rows: Iterable[Row], keeps_empty: bool) -> None:
        self._empty = "" if keeps_empty else None
        is_numeric: dict[str, bool] = {}
        for row in rows:
            for name, cell in (row.value or {}).items():
                if is_numeric.get(name, True) and (cell is not None or keeps_empty):
                    is_numeric[name] = _is_number(cell or "")
        self.numeric = [name for name in is_numeric if is_numeric[name]]

    def as_read(self, record: Mapping[str, str | None]) -> dict[str, object]:
        return {
            name: self._empty if cell is None else float(cell) if name in self.numeric else cell
            for name, cell in record.items()
        }


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return cell.isascii() and "_" not in cell
