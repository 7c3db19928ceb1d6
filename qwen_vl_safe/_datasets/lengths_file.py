"""The file that ``check --lengths`` writes. Each line says by a digest which record it is for."""

from __future__ import annotations

import json
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from qwen_vl_safe._datasets.findings import Outcome
from qwen_vl_safe._datasets.rows import with_copies
from qwen_vl_safe.errors import RequestError

NOT_COUNTED = -1
_FORMAT, _VERSION = "qwen-vl-safe-lengths", 1


class _OtherRecordsError(Exception):
    pass


class _Line(NamedTuple):
    dataset: str | None
    tokens: int
    usable: bool
    digests: list[str]  # none in a file that is older than digests


def digest_of(record: object) -> str:
    """A record's checksum. It ignores the file's format, the order of keys, and null values."""
    text = json.dumps(_comparable(record), sort_keys=True, default=str)
    return f"{zlib.crc32(text.encode()):08x}"


def _digests_of(record: object) -> set[str]:
    """A ``datasets`` table that was cast to ``Image`` holds each path of its file in an object."""
    plain = _with_plain_paths(record)
    if plain is record:
        return {digest_of(record)}
    return {digest_of(record), digest_of(plain)}


def _with_plain_paths(record: object) -> object:
    if not isinstance(record, dict):
        return record
    changed = {key: _plain_path(value) for key, value in record.items() if _is_path_object(value)}
    return record | changed if changed else record


def _is_path_object(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and first.keys() == {"bytes", "path"} and not first["bytes"]


def _plain_path(value: object) -> object:
    if isinstance(value, list):
        return [_plain_path(each) for each in value]
    return value.get("path") if isinstance(value, dict) else value


def _comparable(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _comparable(each) for key, each in value.items() if each is not None}
    if isinstance(value, (list, tuple)):
        return [_comparable(each) for each in value]
    if isinstance(value, float) and value.is_integer():  # an Arrow column may turn 2 into 2.0
        return int(value)
    return zlib.crc32(value) if isinstance(value, bytes) else value


def length_line(outcome: Outcome, record: object) -> bytes:
    entry: dict[str, object] = {"format": _FORMAT, "version": _VERSION}
    if outcome.dataset is not None:
        entry["dataset"] = outcome.dataset
    entry.update(record=outcome.record, tokens=outcome.tokens, usable=outcome.usable)
    entry["digest"] = digest_of(record)
    if outcome.copies:
        entry["clean_digest"] = digest_of(with_copies(record, outcome.copies))
    return (json.dumps(entry) + "\n").encode()


class LengthsFile:
    """It raises ``RequestError`` if the file cannot be read, or is for other records."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._taken: set[str | None] = set()
        if not path.is_file():
            raise RequestError(f"cannot read {path}: no such file")

    @cached_property
    def _starts(self) -> dict[str | None, tuple[int, int]]:
        """The offset and the number of each checked file's first line."""
        starts: dict[str | None, tuple[int, int]] = {}
        for offset, number, line in self._from(0, 1):
            starts.setdefault(line.dataset, (offset, number))
        return starts or {None: (0, 1)}

    def lengths_of(self, name: str, records: Iterable[object]) -> array[int]:
        """Each record's tokens, or ``NOT_COUNTED``.

        The records are a checked file or its clean copy, which may have another name by now. So if
        several files were checked, the records are gone through once for each that is tried.
        Files with the same rows, but other roots or budgets, are taken in their order.
        """
        refusals = []
        for dataset in sorted(self._starts, key=lambda each: (each != name, each in self._taken)):
            lines = partial(self._lines_of, dataset)
            has_digests = all(line.digests for line in islice(lines(), 1))
            try:
                if has_digests:
                    lengths = _matched_by_digest(lines(), records)
                else:
                    lengths = _matched_by_count(lines, records)
            except _OtherRecordsError as refusal:
                refusals.append(str(refusal))
            else:
                self._taken.add(dataset)
                return lengths
        raise RequestError(
            f"{self.path} is for other data: in {name}, {refusals[0]}; write it anew with "
            "`check --lengths`"
        )

    def _lines_of(self, dataset: str | None) -> Iterator[_Line]:
        lines = (line for *_, line in self._from(*self._starts[dataset]))
        return takewhile(lambda line: line.dataset == dataset, lines)

    def _from(self, offset: int, first: int) -> Iterator[tuple[int, int, _Line]]:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                for number, text in enumerate(file, first):
                    if text.strip():
                        yield offset, number, _parsed(text, self.path, number)
                    offset += len(text)
        except OSError as error:
            raise RequestError(f"cannot read {self.path}: {error.strerror}") from error


def _matched_by_digest(lines: Iterator[_Line], records: Iterable[object]) -> array[int]:
    lengths = array("q")
    for number, record in enumerate(records):
        digests = _digests_of(record)
        # The clean copy lacks the unusable records, so their lines may be passed over.
        line = next((each for each in lines if each.usable or digests & {*each.digests}), None)
        if line is None or digests.isdisjoint(line.digests):
            raise _OtherRecordsError(f"record {number} is not the one that was checked")
        lengths.append(line.tokens)
    if any(each.usable for each in lines):
        raise _OtherRecordsError(f"it has more records than the dataset's {len(lengths):,}")
    return lengths


def _matched_by_count(
    lines: Callable[[], Iterator[_Line]], records: Iterable[object]
) -> array[int]:
    count = sum(1 for _ in records)
    for only_usable in (False, True):
        lengths = array("q", (each.tokens for each in lines() if each.usable or not only_usable))
        if len(lengths) == count:
            return lengths
    raise _OtherRecordsError(f"it has {len(lengths):,} usable records, not {count:,}")


def _parsed(text: bytes, path: Path, number: int) -> _Line:
    try:
        entry = json.loads(text)
        version = entry["version"] if entry["format"] == _FORMAT else None
        if version == _VERSION:
            tokens = NOT_COUNTED if entry["tokens"] is None else int(entry["tokens"])
            digests = [entry[key] for key in ("digest", "clean_digest") if key in entry]
            return _Line(entry.get("dataset"), tokens, bool(entry["usable"]), digests)
    except (ValueError, TypeError, KeyError):
        version = None
    if version is None:
        raise RequestError(f"line {number} of {path} was not written by `check --lengths`")
    raise RequestError(
        f"{path} is in version {version!r} of its format; upgrade qwen-vl-safe to read it"
    )
