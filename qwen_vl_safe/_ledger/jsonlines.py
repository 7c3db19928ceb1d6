"""The versioned JSON Lines in which ledgers and check reports are stored."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qwen_vl_safe.errors import RequestError

LEDGER, CHECK = "qwen-vl-safe-ledger", "qwen-vl-safe-check"
VERSIONS = {LEDGER: 3, CHECK: 2}  # those that are written; older ones are read too


def encode(format_name: str, entry: Mapping[str, Any]) -> bytes:
    """Every line names its format and version, so files can be joined or cut freely."""
    header = {"format": format_name, "version": VERSIONS[format_name]}
    return (json.dumps({**header, **entry}) + "\n").encode()


def read(path: Path) -> Iterator[tuple[dict[str, Any] | None, int]]:
    """Each entry and the offset after it. None stands for a line that is torn or not ours."""
    offset = 0
    with path.open("rb") as file:
        for line in file:
            offset += len(line)
            if line.strip():
                yield _decode(line, path), offset


def _decode(line: bytes, path: Path) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    if not isinstance(entry, dict) or str(entry.get("format")) not in VERSIONS:
        return None
    if entry.get("version") not in range(1, VERSIONS[entry["format"]] + 1):
        raise RequestError(
            f"{path} is in version {entry.get('version')!r} of its format; "
            "upgrade qwen-vl-safe to read it"
        )
    return entry
