"""A row's values as tables hold them: empty in several ways, stored as text, padded with nulls."""

from __future__ import annotations

import ast
import json
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from qwen_vl_safe._records.record import Address, Json, RefusedError
from qwen_vl_safe._request.parts import is_pair, is_sequence


class ExactObject(dict[str, object]):
    """An object that was stored as JSON text. Its nulls are its own, and not a table's padding."""


class Cell(NamedTuple):
    """A value, and where it lies in its row."""

    at: Address
    value: object

    @property
    def key(self) -> str:
        return str(self.at[-1])

    @property
    def name(self) -> str:
        return _name_of(self.at[-1])


@lru_cache(maxsize=1024)
def _name_of(key: Hashable) -> str:
    """A key as we spell it. A spreadsheet's header may be "Video Start", or end in a space."""
    return "_".join(str(key).lower().split())


class Fields:
    """The keys of a row, a message or a part, in any case. It notes which have been read."""

    def __init__(self, given: Json, at: Address = ()) -> None:
        self.given, self.at = given, at
        self._unread: dict[str, str] = {}
        for key, value in given.items():
            if is_filled(value):
                name = _name_of(key)
                is_taken = name in self._unread or name in given
                self._unread[key if is_taken else name] = key

    def __bool__(self) -> bool:
        return bool(self._unread)

    def peek(self, *names: str) -> Cell | None:
        """The first of these keys that has a value and has not been read."""
        for name in names:
            if name in self._unread:
                key = self._unread[name]
                return Cell((*self.at, key), self.given[key])
        return None

    def take(self, *names: str) -> Cell | None:
        """``peek``, after which the key counts as read."""
        for name in names:
            if name in self._unread:
                key = self._unread.pop(name)
                return Cell((*self.at, key), self.given[key])
        return None

    def unread(self) -> Iterator[Cell]:
        for key in list(self._unread.values()):
            yield Cell((*self.at, key), self.given[key])


def is_filled(value: object) -> bool:
    """Tables give a column that a row lacks as null, NaN, or an empty text, list or object."""
    if value is None:
        return False
    if isinstance(value, (str, list, dict, tuple)):
        return len(value) > 0
    if isinstance(value, float):
        return not math.isnan(value)
    return not isinstance(value, np.ndarray) or value.size > 0


def as_list(value: object) -> Sequence[object] | None:
    """The value if it is a list of entries. A ``(video, metadata)`` pair is one entry."""
    if isinstance(value, str):  # the usual case, which the test for any sequence is slow to tell
        return None
    if is_sequence(value) and not is_pair(value):
        return cast("Sequence[object]", value)
    return None


def entries(value: object, at: Address) -> list[Cell]:
    """A list's entries, a lone value as one, or none for None."""
    listed = as_list(value)
    if listed is not None:
        return [_cell(entry, (*at, index)) for index, entry in enumerate(listed)]
    if value is None:
        return []
    return [Cell(at, value)]


def _cell(entry: object, at: Address) -> Cell:
    """A layout may gather a list from cells that lie elsewhere."""
    return entry if isinstance(entry, Cell) else Cell(at, entry)


def decoded(value: object) -> object:
    """The list or object that a text holds, as JSON or as pandas writes it. Else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, object_hook=ExactObject)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return value  # a text that only starts that way


def json_text(value: object, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise RefusedError(f"{what} is neither text nor JSON ({error}); give it as text") from error


def _plain(value: object) -> object:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def null_keys(value: object) -> Iterator[str]:
    """Each key, at any depth, whose null may be a table's padding."""
    if isinstance(value, Mapping) and not isinstance(value, ExactObject):
        for key, inner in value.items():
            if inner is None:
                yield key
            yield from null_keys(inner)
    for entry in as_list(value) or ():
        yield from null_keys(entry)


def without_nulls(value: object) -> object:
    """Arrow gives every object of a column the keys of all the others, as nulls."""
    if isinstance(value, Mapping) and not isinstance(value, ExactObject):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    listed = as_list(value)
    if listed is None:
        return value
    return [without_nulls(entry) for entry in listed]


def copied(value: object) -> object:
    """A copy of the lists and objects, which shares the texts and the media."""
    if isinstance(value, dict):
        inner = {key: copied(each) for key, each in value.items()}
        return ExactObject(inner) if isinstance(value, ExactObject) else inner
    if isinstance(value, list):
        return [copied(entry) for entry in value]
    return value


def shape_of(value: object) -> str:
    """What a value is, in a few words for a message."""
    if isinstance(value, Mapping):
        return f"the keys {list(value)!r:.300}"
    if value is None:
        return "null"
    return f"a {type(value).__name__}"
