"""The files of one dataset: a file, the shards in a folder, or those that a pattern matches."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from qwen_vl_safe._records.parts import kind_named_by
from qwen_vl_safe.errors import RequestError

_TABLE = re.compile(r"\.(parquet|jsonl|ndjson|json|csv)(\.gz)?$", re.IGNORECASE)
_NOT_RECORDS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_OUR_OUTPUT = b'{"format": "qwen-vl-safe-'
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:id|idation|ing)?(?![a-z])")
_WILDCARD = re.compile(r"[*?\[]")
_DIGITS = re.compile(r"(\d+)")
_NAMES_LOOKED_AT = 64


def files_named_by(path: Path) -> list[Path]:
    """In order. The path is taken as it is written first, since a real name may hold a ``[``."""
    if path.is_dir():
        return _shards_of_folder(path)
    if path.exists():
        return [path]
    if not _WILDCARD.search(str(path)):
        raise RequestError(f"cannot read {path}: no such file")
    matches = [Path(name) for name in glob.glob(str(path), recursive=True)]
    files = [each for each in matches if each.is_file() and _holds_records(each)]
    if not files:
        raise RequestError(f"no file matches {path}")
    return sorted(files, key=_natural_order)


def tables_in(folder: Path) -> list[Path]:
    """The files of records at any depth. Hidden entries and folders of media are passed over."""
    try:
        return sorted(_tables_below(folder, is_top=True), key=_natural_order)
    except OSError as error:
        raise RequestError(f"cannot list {error.filename}: {error.strerror}") from error


def _tables_below(folder: Path, is_top: bool) -> Iterator[Path]:
    with os.scandir(folder) as listing:
        entries = list(islice(listing, _NAMES_LOOKED_AT))
        is_of_media = len(entries) == _NAMES_LOOKED_AT and all(
            kind_named_by(entry.name) for entry in entries
        )
        if is_of_media and not is_top:  # it may have millions of names
            return
        entries += listing
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _tables_below(Path(entry), is_top=False)
        elif _TABLE.search(entry.name) and _holds_records(Path(entry)):
            yield Path(entry)


def _holds_records(path: Path) -> bool:
    """A downloaded dataset has files that describe it, and a check may have left its own."""
    if path.name in _NOT_RECORDS:
        return False
    if ".json" not in path.name or not path.is_file():
        return True
    with path.open("rb") as file:
        return file.read(len(_OUR_OUTPUT)) != _OUR_OUTPUT


def _shards_of_folder(folder: Path) -> list[Path]:
    files = tables_in(folder)
    if not files:
        raise RequestError(f"{folder} holds no Parquet, JSON, JSON Lines or CSV file")
    by_format = {_format_of(file): file for file in files}
    by_split = {split: file for file in files for split in _splits_of(file.relative_to(folder))}
    for what, examples in (("formats", by_format), ("splits", by_split)):
        if len(examples) > 1:
            first, second, *_ = examples.values()
            raise RequestError(
                f"{folder} holds files of several {what}, such as {first} and {second}; name "
                "those that are meant by a pattern or a list"
            )
    return files


def _format_of(file: Path) -> str:
    return file.name.lower().removesuffix(".gz").rpartition(".")[2]


def _splits_of(name: Path) -> list[str]:
    """Training on a test split that lies in the same folder would spoil the score."""
    return _SPLIT.findall(name.stem.lower())[:1] or _SPLIT.findall(str(name.parent).lower())[-1:]


def _natural_order(path: Path) -> list[str]:
    return [piece.zfill(20) if piece.isdigit() else piece for piece in _DIGITS.split(str(path))]
