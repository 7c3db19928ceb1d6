"""The datasets that an argument names: a file, a folder of shards, a pattern, a list, or a mix."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from qwen_vl_safe._datasets.rows import Row
from qwen_vl_safe._datasets.settings_files import YAML_SUFFIXES, read_settings
from qwen_vl_safe._datasets.shards import files_named_by
from qwen_vl_safe._datasets.tables import open_table, reading
from qwen_vl_safe._records.reader import Convert, RowReader
from qwen_vl_safe._records.record import Json
from qwen_vl_safe._records.roots import Folder, likely_root, named_root
from qwen_vl_safe._records.settings import BUDGET_KEYS
from qwen_vl_safe._request.requests import parse
from qwen_vl_safe._sources.names import is_remote
from qwen_vl_safe.errors import InvalidElementError, RequestError

_LIST_KEY = "datasets"
_OWN_KEYS = ("path", "root", "repeat", "name")
_STARTS_A_MIX = re.compile(rb'\A[^{\[]*\{\s*"datasets"\s*:')
_LARGEST_MIX_BYTES = 1 << 20
_START_BYTES = 4096
_MOST_REPEATS = 1000
_ROWS_ALL_READ, _THEN_EVERY, _MOST_ROWS_SEARCHED = 1000, 100, 100_000


@dataclass(frozen=True)
class Source:
    """One dataset."""

    name: str
    files: tuple[Path, ...]
    root: Folder | None = None
    repeat: float = 1
    defaults: Json = field(default_factory=dict)  # for its parts
    # Without a root: where its media may lie, if not beside its files.
    other_folders: tuple[Path, ...] = ()


class Shard(NamedTuple):
    """One file of a dataset."""

    name: str  # by which findings and the ledger know it
    path: Path
    source: Source
    reader: RowReader


def names_files(given: object) -> bool:
    """Whether it is for ``sources_of``, and is not the records themselves."""
    if isinstance(given, (list, tuple)):
        return bool(given) and all(isinstance(each, (str, os.PathLike)) for each in given)
    is_mix = isinstance(given, Mapping) and _LIST_KEY in given
    return is_mix or isinstance(given, (str, os.PathLike))


def sources_of(given: object, root: Folder | None) -> list[Source]:
    """``root`` serves each dataset that has none of its own. The names are all different."""
    if isinstance(given, Mapping):
        sources = _in_mix(given, Path(), "the mix", root)
    else:
        paths = given if isinstance(given, (list, tuple)) else [given]
        sources = [source for path in paths for source in _at(str(path), root)]
    seen = Counter[str]()
    for number, source in enumerate(sources):
        seen[source.name] += 1
        if seen[source.name] > 1:
            sources[number] = replace(source, name=f"{source.name} #{seen[source.name]}")
    return sources


def is_mix_file(path: Path) -> bool:
    is_small = path.is_file() and path.stat().st_size <= _LARGEST_MIX_BYTES
    if is_small and path.suffix.lower() in YAML_SUFFIXES:
        return _LIST_KEY in read_settings(path)
    if not (is_small and path.suffix.lower() == ".json"):
        return False
    with reading(path):
        table = open_table(path)
        first = next(table.rows(), Row()).value
    if first is None:  # a mix with a slip in it is told so, and is not called a bad record
        return _STARTS_A_MIX.search(path.read_bytes()) is not None
    return isinstance(first, Mapping) and _LIST_KEY in first and table.count() == 1


def _at(name: str, root: Folder | None) -> list[Source]:
    path = _local(name, Path())
    if is_mix_file(path):
        return _in_mix(read_settings(path, each_key_once=True), path.parent, name, root)
    if path.suffix.lower() in YAML_SUFFIXES and path.is_file():
        raise RequestError(f"{path} is not a mix: it lists no {_LIST_KEY!r}")
    folders = [Path.cwd()]
    if path.is_dir():
        _refuse_folder_of_a_mix(path)
        folders.insert(0, path)
    return [Source(name, tuple(files_named_by(path)), root, other_folders=tuple(folders))]


def _refuse_folder_of_a_mix(folder: Path) -> None:
    """Read as plain shards, its files would lose their roots, repeats and budgets."""
    for suffix in (".json", *YAML_SUFFIXES):
        for path in filter(Path.is_file, folder.glob(f"*{suffix}")):
            with path.open("rb") as file:
                may_be_a_mix = _LIST_KEY.encode() in file.read(_START_BYTES)
            if may_be_a_mix and is_mix_file(path):
                raise RequestError(
                    f"{folder} holds the mix {path.name}; name that file, or name the shards by "
                    "a pattern"
                )


def _local(name: str, folder: Path) -> Path:
    if is_remote(name):
        raise RequestError("a file of records must be on this machine; only its root may be a URL")
    path = folder / os.path.expanduser(name)
    if "\\" in name and not path.exists():  # a mix that was written on Windows
        return folder / name.replace("\\", "/")
    return path


def _in_mix(mix: Json, folder: Path, where: str, root: Folder | None) -> list[Source]:
    entries = mix.get(_LIST_KEY)
    if not (isinstance(entries, (list, tuple)) and entries):
        raise RequestError(f"{where} must list its datasets under {_LIST_KEY!r}")
    for key in mix.keys() - {_LIST_KEY}:
        raise RequestError(f"{where} has the unknown key {key!r}; put it beside a dataset's path")
    sources = []
    for number, entry in enumerate(entries):
        try:
            sources.append(_entry_of_mix(entry, folder, root))
        except (RequestError, InvalidElementError) as error:
            raise RequestError(f"{where}, dataset {number}: {error}") from error
    return sources


def _entry_of_mix(entry: object, folder: Path, root: Folder | None) -> Source:
    if not isinstance(entry, Mapping):
        entry = {"path": entry}
    given = {key: value for key, value in entry.items() if value is not None}
    for key in entry.keys() - {*_OWN_KEYS, *BUDGET_KEYS}:
        if str(key).isdigit():  # in YAML's braces, 0,5 is a 0 and then the key 5
            raise RequestError("a number has a comma in it; write it as 0.5 or 1000000")
        raise RequestError(
            f"the key {key!r} is not known; a dataset has {', '.join(_OWN_KEYS)} and a part's "
            "keys, such as max_pixels and fps"
        )
    if not all(isinstance(given.get(key, ""), (str, os.PathLike)) for key in ("path", "root")):
        raise RequestError("its path and its root must each be one text")
    if not given.get("path"):
        raise RequestError("it has no path")
    written = str(given["path"])
    path = _local(written, folder)
    if is_mix_file(path):
        raise RequestError(f"{path} is a mix itself; list its datasets here")
    if "root" in given:
        root = str(given["root"])
        root = root if is_remote(root) or root.startswith("file:") else _local(root, folder)
        named_root(root)  # refuses one that is not there
    defaults = {key: value for key, value in given.items() if key in BUDGET_KEYS}
    parse({**defaults, "video": "any"}, "video")
    folders = (path, folder) if path.is_dir() else (folder,)
    name, repeat = str(given.get("name", written)), _repeat(given.get("repeat", 1))
    return Source(name, tuple(files_named_by(path)), root, repeat, defaults, folders)


def _repeat(value: object) -> float:
    try:
        repeat = float(str(value))
    except ValueError:
        repeat = math.nan
    if not 0 <= repeat <= _MOST_REPEATS:
        raise RequestError(
            f"repeat is how often each record is taken, from 0 to {_MOST_REPEATS}, "
            f"and not {value!r:.60}"
        )
    return repeat


def shards_of(sources: Iterable[Source], convert: Convert | None) -> Iterator[Shard]:
    """Each file, with the reader of its rows. The files of a dataset in one folder share a root."""
    for source in sources:
        readers: dict[Path, RowReader] = {}
        for path in source.files:
            if path.parent not in readers:
                readers[path.parent] = _reader_for(source, path.parent, convert)
            yield Shard(_name_of(path, source), path, source, readers[path.parent])


def _name_of(path: Path, source: Source) -> str:
    if len(source.files) == 1:
        return source.name
    if Path(source.name).is_dir() or path.match(source.name):
        return str(path)
    shared = os.path.commonpath([file.parent for file in source.files])
    return f"{source.name}: {path.relative_to(shared)}"


def _reader_for(source: Source, folder: Path, convert: Convert | None) -> RowReader:
    reader = partial(RowReader, convert=convert, defaults=source.defaults)
    if source.root is not None:
        return reader(named_root(source.root))
    rows = (
        row for path in source.files if path.parent == folder for row in open_table(path).rows()
    )
    written = reader().sources_in(_thinned(row.value for row in rows if row.error is None))
    with reading(source.name):
        return reader(likely_root([folder, *source.other_folders], written))


def _thinned(rows: Iterable[object]) -> Iterator[object]:
    """The first rows, then some, and each that fills other columns.

    Where there is only text, every rank would otherwise read it all in search of a path.
    """
    seen = set()
    for number, row in enumerate(islice(rows, _MOST_ROWS_SEARCHED)):
        filled = frozenset(k for k, v in row.items() if v) if isinstance(row, dict) else None
        if number < _ROWS_ALL_READ or number % _THEN_EVERY == 0 or filled not in seen:
            seen.add(filled)
            yield row
