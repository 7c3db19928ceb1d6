"""The folders that a record's relative paths start from."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from qwen_vl_safe._records.cells import as_list
from qwen_vl_safe._sources.local import path_of
from qwen_vl_safe._sources.names import is_inline, is_remote
from qwen_vl_safe.errors import RequestError

Folder = str | os.PathLike[str]

_SOURCES_TRIED = 256


class Roots:
    """Folders to try in order. With none, paths stay as they are.

    Our own reading has one folder. Some trainers try two, and none takes ``backslashes``.
    """

    def __init__(self, *folders: Folder | None, backslashes: bool = False) -> None:
        self._folders = [str(Path(each).absolute()) for each in folders if each is not None]
        self._backslashes = backslashes

    def resolve(self, source: object) -> object:
        if not self._folders:
            return source
        if isinstance(source, (str, os.PathLike)):
            return self._path(os.fsdecode(source))
        if isinstance(source, Mapping):
            if source.get("bytes") is not None:
                return source
            named = {key: self.resolve(source[key]) for key in ("path", "url") if key in source}
            return {**source, **named}
        frames = as_list(source)
        if frames is None:
            return source
        return [self.resolve(frame) for frame in frames]

    def _path(self, name: str) -> str:
        if not _is_relative(name):
            return name
        name = name.removeprefix("file://")
        spellings = [name]
        if self._backslashes and "\\" in name:
            spellings.insert(0, name.replace("\\", "/"))
        paths = [os.path.join(folder, each) for folder in self._folders for each in spellings]
        if len(paths) == 1:
            return paths[0]
        return next(filter(os.path.exists, paths), paths[0])


def _is_relative(name: str) -> bool:
    if name.startswith("file:"):
        return not (name.startswith("file:///") or os.path.isabs(path_of(name)))
    return bool(name) and not (os.path.isabs(name) or is_remote(name) or is_inline(name))


def named_root(root: Folder | None) -> Roots:
    """The folder that the caller names, or else the current one."""
    if root is None:
        return Roots(Path.cwd(), backslashes=True)
    if not (isinstance(root, (str, os.PathLike)) and os.path.isdir(root)):
        raise RequestError(f"root must be a folder, not {root!r:.200}")
    return Roots(root, backslashes=True)


def likely_root(beside: Path, sources: Iterable[object]) -> Roots:
    """One root for a whole file: its own folder, unless its first media lie only in the current.

    Trying both for each path would give a missing ``1.jpg`` the one of another dataset.
    """
    own, current = named_root(beside), named_root(None)
    if os.path.samefile(beside, "."):
        return own
    found_in_current = False
    for source in islice(sources, _SOURCES_TRIED):
        for name in islice(_relative_names(source), 1):
            if os.path.exists(own._path(name)):
                return own
            found_in_current |= os.path.exists(current._path(name))
    return current if found_in_current else own


def _relative_names(source: object) -> Iterator[str]:
    if isinstance(source, str) and _is_relative(source):
        yield source
    elif isinstance(source, Mapping) and source.get("bytes") is None:
        yield from _relative_names(source.get("path") or source.get("url"))
    for frame in as_list(source) or ():
        yield from _relative_names(frame)
