"""A file's rows and flaws, and how repaired copies take the place of a row's media."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from qwen_vl_safe._datasets.findings import Copy
from qwen_vl_safe._records.cells import decoded
from qwen_vl_safe._records.record import Address

UNDECODABLE = "\udcff"  # stands for bytes that are not valid in the file's encoding
_HAS_UNDECODABLE = re.compile("[\udc80-\udcff]")

_AROUND_A_NAME = re.compile("(<[^<>]+>)[^<>]+(<[^<>]+>)")
_MEDIA_TYPES = {".png": "image/png", ".mp4": "video/mp4"}
_SOURCE_KEYS = ("url", "path", "base64", "video", "image")


class Row(NamedTuple):
    value: Any = None
    line: int | None = None
    text: str = ""
    error: str | None = None
    is_padded: bool = False  # by Arrow, which gives its objects the keys of other rows

    def checked(self) -> Row:
        if not self.text.isascii() and _HAS_UNDECODABLE.search(self.text):
            return self._replace(error="the text is not valid UTF-8; save the file as UTF-8")
        return self


class Flaw(NamedTuple):
    """A fault for which other programs refuse a file, though we can read its records."""

    line: int | None
    detail: str
    rest_unread: bool = False
    record: int | None = None  # if it is not the one that was read last


def with_copies(record: Any, copies: Iterable[Copy]) -> Any:
    """Changes the record in place, and returns it."""
    for address, path in copies:
        record = _put(record, address, path)
    return record


def _put(value: Any, address: Address, path: str) -> Any:
    if not address:
        return _in_place_of(value, path)
    step, rest = address[0], address[1:]
    tags = _AROUND_A_NAME.fullmatch(str(step))  # such as <img>name</img>
    if tags and isinstance(value, str):
        return value.replace(tags[0], f"{tags[1]}{path}{tags[2]}")
    if isinstance(value, str):  # a list or an object that is stored as text
        return json.dumps(_put(decoded(value), address, path), ensure_ascii=False)
    if isinstance(value, dict) and isinstance(step, int):  # an object of lists, with a turn's key
        key, rest = rest[0], (step, *rest[1:])
        value[key] = _put(value[key], rest, path)
        return value
    value[step] = _put(value[step], rest, path)
    return value


def _in_place_of(source: Any, path: str) -> Any:
    """The value that replaces a damaged source.

    Media that the record held as bytes stays bytes, since a table's column must keep its type.
    """
    if isinstance(source, bytes):
        return Path(path).read_bytes()
    if not isinstance(source, dict):
        return path
    if source.get("bytes") is not None:
        named = {"path": path} if "path" in source else {}
        return {**source, "bytes": Path(path).read_bytes(), **named}
    if source.get("data") is not None:
        data = base64.b64encode(Path(path).read_bytes()).decode()
        return {**source, "data": data, "media_type": _MEDIA_TYPES[Path(path).suffix]}
    key = next((key for key in _SOURCE_KEYS if source.get(key) is not None), "path")
    return {**source, key: _in_place_of(source.get(key), path)}
