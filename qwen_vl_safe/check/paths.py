"""Where a record's relative paths lead."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qwen_vl_safe._request.parts import Kind, source_in
from qwen_vl_safe._sources.forms import is_inline, is_remote
from qwen_vl_safe.check.tasks import Address, MediaTask


class Roots:
    """Folders to try in order. ``backslashes`` count as slashes, which no trainer allows."""

    def __init__(self, *folders: Path | str | None, backslashes: bool = False) -> None:
        self._folders = [str(Path(each).absolute()) for each in folders if each is not None]
        self._backslashes = backslashes

    def task(self, kind: Kind, part: Mapping[str, Any], address: Address) -> MediaTask:
        source = source_in(part, kind)
        rooted: dict[str, Any] = {} if source is None else {kind: self.resolve(source)}
        return MediaTask(kind, {**part, **rooted}, address)

    def resolve(self, source: Any) -> Any:
        if isinstance(source, list):
            return [self.resolve(frame) for frame in source]
        if isinstance(source, Mapping):
            named = () if source.get("bytes") is not None else ("path", "url")
            return {k: self.resolve(value) if k in named else value for k, value in source.items()}
        if not isinstance(source, str) or not source or is_remote(source) or is_inline(source):
            return source
        if source.startswith("file:///"):
            return source
        name = source.removeprefix("file://")
        names = dict.fromkeys((name.replace("\\", "/"), name)) if self._backslashes else [name]
        paths = list(dict.fromkeys(os.path.join(r, each) for r in self._folders for each in names))
        return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])
