"""Where the clean copy of each input goes, and the mix that names the copies of a mix."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from qwen_vl_safe._check.inputs import Inputs, holds_media
from qwen_vl_safe._datasets.settings_files import YAML_SUFFIXES
from qwen_vl_safe._datasets.shards import tables_in
from qwen_vl_safe._datasets.sources import Shard, Source
from qwen_vl_safe._sources.names import is_remote
from qwen_vl_safe.errors import BackendUnavailableError, RequestError

_TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".parquet", ".gz")
_NOT_IN_NAMES = re.compile(r"[^\w-]+")
_LONGEST_NAME = 40


class _Entry(NamedTuple):
    """A dataset of the clean mix."""

    keys: dict[str, object]
    shards: list[str | None]


@dataclass
class CleanCopies:
    named: Path | None = None  # what the user is to load afterwards
    targets: dict[str | None, Path] = field(default_factory=dict)  # by the shard's name
    mix_file: Path | None = None
    entries: list[_Entry] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        return [*self.targets.values(), *filter(None, [self.mix_file])]

    def mix_text(self, emptied: Collection[str | None] = ()) -> str:
        """It leaves out a dataset whose shards are all ``emptied``, for which a mix is refused."""
        assert self.mix_file is not None
        filled = [each for each in self.entries if any(n not in emptied for n in each.shards)]
        return _text_of({"datasets": [each.keys for each in filled or self.entries]}, self.mix_file)


def clean_copies_of(inputs: Inputs, clean: Path | None) -> CleanCopies:
    if clean is None:
        return CleanCopies()
    shards, suffix = inputs.shards, clean.suffix.lower()
    is_folder = clean.is_dir() or not (clean.exists() or suffix)
    is_several = inputs.is_mix or len(shards) > 1
    if not is_folder and (suffix in YAML_SUFFIXES or (is_several and suffix == ".json")):
        folder = _NOT_IN_NAMES.sub("_", clean.stem) + "-records"  # it becomes a part of patterns
        return _as_mix(inputs, clean, clean.with_name(folder))
    if not is_several and not (is_folder and _is_one_of_many(shards[None])):
        return CleanCopies(clean, {None: clean})
    if not is_folder:
        raise RequestError(
            f"each input gets its own clean copy, so {clean} must be a folder, or a mix that "
            "ends in .yaml or .json"
        )
    if inputs.is_mix:
        name = next((each.name for each in inputs.mix_files), "mix.json")
        return _as_mix(inputs, clean / name, clean)
    names = _names_of_copies(list(shards.values()))
    files = [clean / name for name in names]
    if clean.is_dir() and any(map(_is_one_of_many, shards.values())):
        refuse_new_shards(inputs, files)  # or the input's own shards would be called strangers
        _refuse_strangers(tables_in(clean), files)
    return CleanCopies(clean, dict(zip(shards, files, strict=True)))


def note_on_roots(inputs: Inputs, copies: CleanCopies) -> str | None:
    """Rows are copied unchanged, so in another folder their paths would name other files."""
    if copies.mix_file is not None or inputs.root is not None:
        return None
    tables = {name: each for name, each in inputs.shards.items() if not holds_media(each.path)}
    roots = {name: _root_of(shard) for name, shard in tables.items()}
    if all(root == os.path.realpath(copies.targets[name].parent) for name, root in roots.items()):
        return None
    first, *others = set(roots.values())
    where = "several folders" if others else f"{first}, so give that as the root"
    return (
        f"Any relative paths in them start from {where}. A copy named clean.yaml keeps its roots."
    )


def refuse_new_shards(inputs: Inputs, outputs: Sequence[Path]) -> None:
    """Refuses an output that the input would take in next time, so that records came twice."""
    whole = {shard.path for shard in inputs.shards.values()}
    resolved = [output.resolve() for output in outputs]
    for place in (each for each in inputs.places() if each not in whole):
        for output in resolved:
            if _is_named_by(place.resolve(), output):
                raise RequestError(
                    f"{output} would be read as a part of {place}; write it somewhere else"
                )


def _is_named_by(place: Path, output: Path) -> bool:
    if place.is_dir():
        return output.is_relative_to(place) and output.suffix.lower() in _TABLE_SUFFIXES
    return not place.exists() and _matches(output.parts, place.parts)


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """As ``glob`` would, for a file that does not exist yet."""
    if not names or not pattern:
        return not names and not pattern
    if pattern[0] == "**":
        return any(_matches(names[skipped:], pattern[1:]) for skipped in range(len(names) + 1))
    return fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def _is_one_of_many(shard: Shard) -> bool:
    """Whether a folder or a pattern names it."""
    return Path(shard.source.name).expanduser() != shard.path


def _names_of_copies(shards: Sequence[Shard]) -> list[Path]:
    """The inputs' own names, below as many of their folders as it takes to keep them in order."""
    paths = [Path(os.path.abspath(shard.path)) for shard in shards]
    paths = [path.with_name(f"{path.name}.jsonl") if path.is_dir() else path for path in paths]
    are_distinct = len({path.name for path in paths}) == len(paths)
    if are_distinct and all(len(shard.source.files) == 1 for shard in shards):
        return [Path(path.name) for path in paths]
    shared = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(shared) for path in paths]


def _as_mix(inputs: Inputs, mix_file: Path, folder: Path) -> CleanCopies:
    copies = CleanCopies(mix_file, mix_file=mix_file)
    for number, (source, root, names) in enumerate(_entries(inputs)):
        words = _NOT_IN_NAMES.sub("_", source.name).strip("_")[-_LONGEST_NAME:]
        own = folder / f"{number}-{words}"
        files = [own / each for each in _names_of_copies([inputs.shards[name] for name in names])]
        copies.targets.update(zip(names, files, strict=True))
        path = files[0]
        if len(files) > 1:
            _refuse_strangers(filter(Path.is_file, own.rglob("[!.]*")), files)
            path = own / "**" / "*"  # as a folder, it could be refused for having several splits
        written = path.relative_to(mix_file.parent).as_posix()
        entry = {"path": written, "name": source.name, "root": root, "repeat": source.repeat}
        copies.entries.append(_Entry({**entry, **source.defaults}, names))
    copies.mix_text()  # tells of a missing PyYAML before the check, and not after it
    return copies


def _entries(inputs: Inputs) -> Iterator[tuple[Source, str, list[str | None]]]:
    """A dataset whose shards have found different roots needs an entry for each root."""
    for source, names in inputs.by_source():
        if holds_media(source.files[0]):
            raise RequestError(f"a mix lists files of records, and {source.name} is none")
        for root, own in groupby(names, lambda name: _root_of(inputs.shards[name])):
            yield source, root, list(own)


def _root_of(shard: Shard) -> str:
    root = str(shard.source.root or shard.reader.roots.resolve("."))
    if is_remote(root) or root.startswith("file:"):
        return root
    return os.path.realpath(root)


def _refuse_strangers(found: Iterable[Path], files: Sequence[Path]) -> None:
    for stranger in sorted(set(found) - set(files)):
        raise RequestError(
            f"{stranger} would be read as a part of the clean copy; remove it, or write the copy "
            "somewhere else"
        )


def _text_of(mix: dict[str, list[dict[str, object]]], file: Path) -> str:
    if file.suffix.lower() not in YAML_SUFFIXES:
        return json.dumps(mix, indent=2) + "\n"
    try:
        import yaml  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise BackendUnavailableError("writing YAML needs PyYAML: pip install pyyaml") from error
    return str(yaml.safe_dump(mix, sort_keys=False, allow_unicode=True))
