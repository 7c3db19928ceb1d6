"""The rows of Arrow data, from a Parquet file or a ``datasets`` table, as JSON would give them."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from qwen_vl_safe._datasets.rows import Row
from qwen_vl_safe._records.cells import ExactObject

Arrow = Any  # pyarrow has no type annotations
_Decode = Callable[[Any], object]


def rows_of(batch: Arrow) -> list[Row]:
    """The rows of a record batch or a table."""
    values = batch.to_pylist()
    decode = _fields_decoder(batch.schema)
    return [Row(value if decode is None else decode(value), is_padded=True) for value in values]


def _decoder(kind: Arrow) -> _Decode | None:
    """What decodes the JSON texts in a value of this type. None if it has none."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _from_json
    if hasattr(kind, "key_type"):  # a map, which pyarrow gives as pairs
        item = _decoder(kind.item_type) or (lambda value: value)
        return lambda pairs: pairs and ExactObject((key, item(value)) for key, value in pairs)
    if hasattr(kind, "value_field"):
        inner = _decoder(kind.value_type)
        return inner and (lambda values: values and [inner(each) for each in values])
    return _fields_decoder([kind.field(number) for number in range(kind.num_fields)])


def _fields_decoder(fields: Arrow) -> _Decode | None:
    found = {field.name: _decoder(field.type) for field in fields}
    decoders = {name: decode for name, decode in found.items() if decode is not None}
    if not decoders:
        return None
    return lambda row: row and row | {name: each(row[name]) for name, each in decoders.items()}


def _from_json(text: str | None) -> object:
    try:
        return text and json.loads(text, object_hook=ExactObject)
    except ValueError:  # Arrow does not check it, so it is a plain text
        return text


class TableRows:
    """A ``datasets`` table, whose media stay as they are stored.

    It would decode an ``Image`` column itself, and so neither repair nor report a damaged file.
    """

    def __init__(self, table: Arrow) -> None:
        columns = table.format["columns"] if not table.format["output_all_columns"] else None
        self._table = table.with_format("arrow", columns=columns)
        self.fingerprint: str = self._table._fingerprint

    @staticmethod
    def suits(records: object) -> bool:
        """A table with a transform of the user's has to run that."""
        kind = type(records)
        is_table = kind.__module__.startswith("datasets.") and kind.__name__ == "Dataset"
        return is_table and getattr(records, "format", {}).get("type") != "custom"

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, number: int) -> Row:
        return rows_of(self._table[number])[0]
