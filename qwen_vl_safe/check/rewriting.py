"""Points a record at the intact copies of its media, in the form that it had."""

from __future__ import annotations

import ast
import base64
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qwen_vl_safe.check.tasks import Address, Copy

_MEDIA_TYPES = {".png": "image/png", ".mp4": "video/mp4"}
_SOURCE_KEYS = ("url", "path", "base64", "video", "image")


def with_copies(record: Any, copies: Iterable[Copy]) -> Any:
    for address, path in copies:
        record = _put(record, address, path)
    return record


def _put(value: Any, address: Address, path: str) -> Any:
    if not address:
        return _in_place_of(value, path)
    step, rest = address[0], address[1:]
    if isinstance(value, str) and isinstance(step, str):  # ms-swift's <img>path</img>
        return value.replace(step, f"<img>{path}</img>")
    if isinstance(value, str):  # a conversation that is stored as text
        try:
            turns = json.loads(value)
        except json.JSONDecodeError:
            turns = ast.literal_eval(value)
        return json.dumps(_put(turns, address, path), ensure_ascii=False)
    value[step] = _put(value[step], rest, path)
    return value


def _in_place_of(source: Any, path: str) -> Any:
    """Media that the record held itself stays in it, since a table's column keeps its type."""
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
