"""Where a record comes from: its dataset's name, its number there, and its id."""

from __future__ import annotations

import os
import reprlib
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping, Sized
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from qwen_vl_safe._skipping.pools import place_of
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe.errors import without_secrets

_LONGEST_ID = 1000
_labels_used: Counter[str] = Counter()
_names: dict[Hashable, str] = {}


class Origin(NamedTuple):
    dataset: str
    record: int | None
    record_id: str | None = None
    is_stream: bool = False  # ``record`` is then a position in one worker's stream

    def fields(self) -> dict[str, object]:
        named = {"dataset": self.dataset, "record": self.record, "record_id": self.record_id}
        return {**named, "stream": True} if self.is_stream else dict(named)

    def with_id(self, record_id: object) -> Origin:
        """With this id, unless it has one."""
        if record_id is None or self.record_id is not None:
            return self
        text = str(record_id)
        text = describe(text) if "://" in text else without_secrets(text)
        return self._replace(record_id=text[:_LONGEST_ID])


def id_of(record: object) -> object:
    return record.get("id") if isinstance(record, Mapping) else None


def id_in(dataset: Any, index: int) -> object:
    """A record's id, from a dataset that can tell it without loading the record."""
    if type(dataset) in (list, tuple):
        return id_of(dataset[index])
    if _is_table(dataset) and "id" in dataset.column_names:
        return dataset.with_format(None).select_columns("id")[index]["id"]
    return None


def id_by_source(dataset: Any, index: int, source: str) -> object:
    """The id of a bad record, from a list of records that a dataset of the user's own holds.

    The dataset may number its records in another way, so the one found must name the file.
    """
    part, index = place_of(dataset, index)
    for rows in getattr(part, "__dict__", {}).values():
        if type(rows) not in (list, tuple) or len(rows) != len(part):
            continue
        if id_of(rows[index]) is not None and _names_it(rows[index], source):
            return id_of(rows[index])
    return None


def _names_it(value: object, source: str) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return any(_names_it(each, source) for each in value)
    if not isinstance(value, (str, os.PathLike)):
        return False
    name = str(value)
    return name == source or source.endswith(os.sep + name)


def new_name(dataset: Any) -> str:
    """A name for a dataset that has no file, such as "list[300]" and then "list[300] #2".

    Every rank runs the same program, and so comes to the same names.
    """
    label = type(dataset).__name__
    if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
        label += f"[{len(dataset)}]"
    _labels_used[label] += 1
    count = _labels_used[label]
    return label if count == 1 else f"{label} #{count}"


def name_of(dataset: Any) -> str:
    """The same name at each pass over a dataset that is not ours."""
    key: Hashable = id(dataset)
    if _is_table(dataset):  # the Trainer derives a new one for each evaluation
        key = dataset._fingerprint
    elif type(dataset).__weakrefoffset__ == 0:  # a list, whose id another may get after it
        key = (key, reprlib.repr(dataset))
    elif key not in _names:
        weakref.finalize(dataset, _names.pop, key, None)
    if key not in _names:
        _names[key] = new_name(dataset)
    return _names[key]


def _is_table(dataset: object) -> bool:
    names = getattr(dataset, "__dict__", ())  # its own, and not those of a table that it wraps
    return "_fingerprint" in names and hasattr(dataset, "select_columns")
