"""The folder, archive or URL that a record's relative paths start from."""

from __future__ import annotations

import os
import posixpath
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from urllib.parse import quote

from qwen_vl_safe._records.cells import as_list
from qwen_vl_safe._sources.local import path_of
from qwen_vl_safe._sources.names import is_inline, is_remote
from qwen_vl_safe.errors import RequestError

Folder = str | os.PathLike[str]

_SOURCES_TRIED = 256
_TAR_MARK = slice(257, 262)
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz, zstd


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
        return self._joined(name.removeprefix("file://"))

    def _joined(self, name: str) -> str:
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


class ArchiveRoot(Roots):
    def __init__(self, scheme: str, archive: Folder) -> None:
        super().__init__(archive)
        self._scheme = scheme

    def _joined(self, name: str) -> str:
        return f"{self._scheme}://{_inner(name)}::{self._folders[0]}"


class UrlRoot(Roots):
    def __init__(self, url: str) -> None:
        self._folders = [url]

    def _joined(self, name: str) -> str:
        prefix, name = self._folders[0], _inner(name)
        if not prefix.lower().startswith(("http://", "https://")):
            return f"{prefix.rstrip('/')}/{name}"
        prefix, mark, query = prefix.partition("?")  # which may hold a signature
        return f"{prefix.rstrip('/')}/{quote(name)}{mark}{query}"


def _inner(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def named_root(root: Folder | None) -> Roots:
    """The root that the caller names, or else the current folder."""
    if root is None:
        return Roots(Path.cwd(), backslashes=True)
    name = os.fsdecode(root) if isinstance(root, (str, os.PathLike)) else ""
    if is_remote(name):
        return UrlRoot(name)
    if name.startswith("file:"):
        name = path_of(name)
    if os.path.isdir(name):
        return Roots(name, backslashes=True)
    if os.path.isfile(name):
        return ArchiveRoot(_scheme_of(name), name)
    raise RequestError(
        f"root must be a folder, a zip or tar archive, or a URL, not {str(root)!r:.200}"
    )


def _scheme_of(archive: str) -> str:
    with open(archive, "rb") as file:
        head = file.read(_TAR_MARK.stop)
    if head[_TAR_MARK] == b"ustar":
        return "tar"
    if head.startswith(_COMPRESSED):
        raise RequestError(
            f"the root {archive} is compressed as a whole, so each file in it would cost reading "
            "all before it; unpack it, to a folder or a plain tar"
        )
    if not zipfile.is_zipfile(archive):
        raise RequestError(f"the root {archive} is not a folder, nor a whole zip or tar archive")
    return "zip"


def likely_root(folders: Sequence[Path], sources: Iterable[object]) -> Roots:
    """One root for a whole dataset: the first folder that has any of its first media.

    Trying them all for each path would give a missing ``1.jpg`` the one of another dataset.
    """
    distinct = {os.path.realpath(folder): folder for folder in reversed(folders)}
    roots = [named_root(folder) for folder in folders if folder in distinct.values()]
    best = len(roots)
    for source in islice(sources, _SOURCES_TRIED) if len(distinct) > 1 else ():
        for name in islice(_relative_names(source), 1):
            found = (n for n, root in enumerate(roots[:best]) if os.path.exists(root._path(name)))
            best = next(found, best)
        if best == 0:
            break
    return roots[best % len(roots)]


def _relative_names(source: object) -> Iterator[str]:
    if isinstance(source, str) and _is_relative(source):
        yield source
    elif isinstance(source, Mapping) and source.get("bytes") is None:
        yield from _relative_names(source.get("path") or source.get("url"))
    for frame in as_list(source) or ():
        yield from _relative_names(frame)
