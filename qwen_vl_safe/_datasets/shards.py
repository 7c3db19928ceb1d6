"""The files of one dataset: a file, the shards in a folder, or those that a pattern matches."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from qwen_vl_safe._records.parts import kind_named_by
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe.errors import RequestError, safe_line

_TABLE = re.compile(r"\.(parquet|jsonl|ndjson|json|csv)(\.gz)?$", re.IGNORECASE)
_NOT_RECORDS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_OUR_OUTPUT = b'{"format": "qwen-vl-safe-'
_SPLIT = re.compile(
    r"(?<![a-z])(?:mini)?(train|test|val|dev|eval)(?:id|idation|uation|ing|mini|set)?(?![a-z])"
)
_NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)")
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
    real = next(filter(Path.is_dir, path.parents))
    names = glob.glob(str(path.relative_to(real)), root_dir=real, recursive=True)
    # A link that leads nowhere is kept, to be refused when it is read.
    matches = (real / name for name in names)
    files = [each for each in matches if not each.is_dir() and _holds_records(each)]
    if not files:
        raise RequestError(f"no file matches {path}")
    _require_each_once(files)
    return sorted(files, key=_natural_order)


def tables_in(folder: Path) -> list[Path]:
    """The files of records at any depth. Hidden entries and folders of media are passed over."""
    try:
        return sorted(_tables_below(folder, folder.resolve(), set()), key=_natural_order)
    except OSError as error:
        raise RequestError(f"cannot list {error.filename}: {error.strerror}") from error


def _tables_below(folder: Path, top: Path, seen: set[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in seen or real in top.parents:  # a link that leads back
        return
    seen.add(real)
    with os.scandir(folder) as listing:
        entries = list(islice(listing, _NAMES_LOOKED_AT))
        is_of_media = len(entries) == _NAMES_LOOKED_AT and all(
            kind_named_by(entry.name) for entry in entries
        )
        if is_of_media and real != top:  # it may have millions of names
            return
        entries += listing
    for entry in sorted(entries, key=lambda each: (each.is_symlink(), each.name)):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _tables_below(Path(entry), top, seen)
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
    by_split = {_split_of(file.relative_to(folder)): file for file in files}
    for what, examples in (("formats", by_format), ("splits", by_split)):
        if len(examples) > 1:
            first, second, *_ = examples.values()
            raise RequestError(
                f"{folder} holds files of several {what}, such as {first} and {second}; name "
                "those that are meant by a pattern or a list"
            )
    _require_each_once(files)
    _tell_of_missing_shards(files)
    return files


def _require_each_once(files: list[Path]) -> None:
    for file in {file.with_suffix("") for file in files if file.suffix == ".gz"} & {*files}:
        raise RequestError(
            f"{file} is there both as it is and as .gz, so its records would be taken twice; name "
            "the files that are meant by a pattern or a list"
        )


def _tell_of_missing_shards(files: list[Path]) -> None:
    """The download may have stopped, or a part of the dataset may be all that is wanted."""
    numbered = filter(None, (_NUMBERED.match(str(file)) for file in files))
    for (series, total), count in Counter(each.groups() for each in numbered).items():
        if count < int(total):
            warn_once(f"{safe_line(series)} has only {count} of its {int(total)} shards.")


def _format_of(file: Path) -> str:
    return file.name.lower().removesuffix(".gz").rpartition(".")[2]


def _split_of(name: Path) -> str:
    """Training on a test split that lies in the same folder would spoil the score."""
    in_name, in_folders = (_SPLIT.findall(str(each).lower()) for each in (name.stem, name.parent))
    splits = [*in_name[:1], *in_folders[-1:]]
    return next((each for each in splits if each != "train"), "train")


def _natural_order(path: Path) -> list[str]:
    return [piece.zfill(20) if piece.isdigit() else piece for piece in _DIGITS.split(str(path))]
