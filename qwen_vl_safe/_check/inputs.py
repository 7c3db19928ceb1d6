"""What a check's arguments name: the files of datasets, folders of media, and LeRobot folders."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

from qwen_vl_safe._datasets import lerobot
from qwen_vl_safe._datasets.settings_files import read_settings
from qwen_vl_safe._datasets.shards import tables_in
from qwen_vl_safe._datasets.sources import Shard, Source, is_mix_file, shards_of, sources_of
from qwen_vl_safe._datasets.tables import open_table
from qwen_vl_safe._records.reader import Convert, RowReader
from qwen_vl_safe._records.record import Json, Purpose, RefusedError
from qwen_vl_safe._records.roots import Folder, named_root
from qwen_vl_safe._request.kinds import VISION_KINDS
from qwen_vl_safe.errors import RequestError

Given = Json | Sequence[str]  # a mix, or paths and patterns

KIND_BY_SUFFIX = {
    suffix: kind for kind, facts in VISION_KINDS.items() for suffix in facts.suffixes.split()
}
_TABLES_TRIED, _ROWS_TRIED = 64, 100


@dataclass(frozen=True)
class Inputs:
    given: Given
    root: Folder | None
    convert: Convert | None
    # By their names in findings: None for a lone one. A folder that is read whole counts as one.
    shards: Mapping[str | None, Shard]
    configs: Sequence[Path] = ()  # a training YAML

    @property
    def mix_files(self) -> list[Path]:
        if isinstance(self.given, Mapping):
            return []
        return [Path(name) for name in self.given if is_mix_file(Path(name).expanduser())]

    @property
    def is_mix(self) -> bool:
        return isinstance(self.given, Mapping) or bool(self.mix_files)

    def by_source(self) -> Iterator[tuple[Source, list[str | None]]]:
        """Each dataset, with the names of its shards."""
        for source, names in groupby(self.shards, lambda name: self.shards[name].source):
            yield source, list(names)

    def places(self) -> Iterator[Path]:
        """Each file, folder or pattern as it was written, in a mix too."""
        if isinstance(self.given, Mapping):
            yield from _places_in(self.given, Path())
            return
        for path in (Path(name).expanduser() for name in self.given):
            yield path
            if is_mix_file(path):
                yield from _places_in(read_settings(path), path.parent)


def inputs_of(
    given: Given, root: Folder | None, convert: Convert | None, configs: Sequence[Path] = ()
) -> Inputs:
    if convert is not None and not callable(convert):
        raise RequestError(f"convert must be a function of a row, not {convert!r:.60}")
    if root is not None:
        named_root(root)  # refuses one that is not there
    with refusing_unreadable("the input"):
        shards = list(_shards(given, root, convert))
    by_name: dict[str | None, Shard] = {shard.name: shard for shard in shards}
    if not shards or len(by_name) < len(shards) or _names_a_path_twice(given):
        raise RequestError("name one input or more, and each only once")
    if len(shards) == 1:
        by_name = {None: shards[0]}
    return Inputs(given, root, convert, by_name, configs)


@contextmanager
def refusing_unreadable(what: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        name, cause = getattr(error, "filename", None), getattr(error, "strerror", None)
        raise RequestError(f"cannot read {name or what}: {cause or error}") from error


def holds_media(path: Path, convert: Convert | None = None) -> bool:
    """Whether it is a file or folder of media, or a LeRobot folder, and not records in tables."""
    if not path.is_dir():
        return path.suffix.lower() in KIND_BY_SUFFIX
    if (path / lerobot.INFO).is_file():
        return True
    if convert is not None:
        return False
    tables = (table for table in tables_in(path) if not _describes_media(table))
    return not any(map(_has_conversations, islice(tables, _TABLES_TRIED)))


def _shards(given: Given, root: Folder | None, convert: Convert | None) -> Iterator[Shard]:
    if isinstance(given, Mapping):
        yield from shards_of(sources_of(given, root), convert)
        return
    for is_media, names in groupby(given, lambda name: holds_media(Path(name), convert)):
        if is_media:
            for name in names:
                yield Shard(name, Path(name), Source(name, (Path(name),)), RowReader())
        else:
            yield from shards_of(sources_of(list(names), root), convert)


def _names_a_path_twice(given: Given) -> bool:
    return not isinstance(given, Mapping) and len(set(map(os.path.realpath, given))) < len(given)


def _places_in(mix: Json, folder: Path) -> Iterator[Path]:
    entries = mix["datasets"]
    assert isinstance(entries, (list, tuple))  # ``sources_of`` has accepted it
    for entry in entries:
        written = entry["path"] if isinstance(entry, Mapping) else entry
        yield folder / os.path.expanduser(written)


def _describes_media(table: Path) -> bool:
    """Whether it is an image folder's ``metadata.jsonl``, or the notes on one file beside it."""
    if table.name.lower().startswith("metadata."):
        return True
    described = [table.with_suffix(suffix) for suffix in ("", *KIND_BY_SUFFIX)]
    return any(each.suffix.lower() in KIND_BY_SUFFIX and each.is_file() for each in described)


def _has_conversations(table: Path) -> bool:
    try:
        rows = list(islice(open_table(table).rows(), _ROWS_TRIED))
    except RequestError:  # a damaged shard is reported; another program's CSV is no shard
        return table.suffix.lower() == ".parquet"
    for row in rows:
        try:
            records = RowReader().read(row.value, row.is_padded)
        except RefusedError as refusal:
            if refusal.kind != "unknown_layout":
                return True
        else:
            if any(record.turns and record.purpose is not Purpose.MEDIA for record in records):
                return True
    return False
