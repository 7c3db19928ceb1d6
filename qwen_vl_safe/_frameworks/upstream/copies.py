"""Finds the copy of upstream that the program would have imported, and reads how it was edited."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from qwen_vl_safe._frameworks.upstream import releases
from qwen_vl_safe._frameworks.upstream.releases import Generation
from qwen_vl_safe._frameworks.upstream.source import Source
from qwen_vl_safe.errors import summary_of

# Modules of upstream's two names, and the metadata that version checks look for.
SHIM = str(Path(__file__).resolve().parents[1] / "_shim")
_RELEASED = {*releases.VISION_PROCESS, *releases.AUDIO_PROCESS, *releases.INIT}


class CannotStandForError(Exception):
    """This package would not give what the copy gives. The message says why."""


@dataclass(frozen=True)
class Copy:
    """A release, perhaps with other constants. The defaults are true where none is installed."""

    generation: Generation = Generation.V0_0_13
    constants: dict[str, Any] = field(default_factory=dict)
    unused: frozenset[str] = frozenset()  # the constants that its own code never reads
    audio_constants: dict[str, Any] = field(default_factory=dict)


class ShimFirst:
    """An import finder that puts the shim ahead of the script's folder and of all the path."""

    def __init__(self, *names: str) -> None:
        self._names = names

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [SHIM]) if name in self._names else None


def find_hidden(name: str) -> ModuleSpec | None:
    """Every finder is asked, since an editable install may have one of its own."""
    # Another installation of this package may have put its shim on the path too.
    folders = [each for each in sys.path if Path(each).parts[-3:] != Path(SHIM).parts[-3:]]
    for finder in sys.meta_path:
        if finder is PathFinder:
            spec = PathFinder.find_spec(name, folders)
        elif hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, None)
        else:
            continue
        if spec is not None and not (spec.origin or "").startswith(SHIM):
            return spec
    return None


def location_of(spec: ModuleSpec) -> Path:
    folders = list(spec.submodule_search_locations or ())
    return Path(folders[0] if folders else spec.origin or spec.name)


def read_copy(spec: ModuleSpec) -> Copy:
    """Raises ``CannotStandForError`` unless only its constants differ from a release's."""
    location = location_of(spec)
    files = [location]
    if location.is_dir():
        files = [file for file in sorted(location.rglob("*.py")) if _is_module(file, location)]
    if not files and spec.origin is None:  # a folder of that name, which holds no code
        return Copy()
    try:
        return _from_sources({file: Source(file) for file in files})
    except CannotStandForError:
        raise
    except Exception as error:  # its constants are its own code, and may raise anything
        raise CannotStandForError(f"it must be run to be read ({summary_of(error)})") from error


def _is_module(file: Path, package: Path) -> bool:
    return all(part.isidentifier() for part in file.relative_to(package).with_suffix("").parts)


def _from_sources(sources: dict[Path, Source]) -> Copy:
    for file, source in sources.items():
        if source.fingerprint() not in _RELEASED:
            raise CannotStandForError(f"the code of its {file.name} differs from every release")
    by_name = {file.stem: source for file, source in sources.items()}
    if "vision_process" not in by_name:
        raise CannotStandForError("it has no vision_process.py")
    vision = by_name["vision_process"]
    generation = releases.VISION_PROCESS[vision.fingerprint()]
    if generation is Generation.V0_0_1:
        raise CannotStandForError("releases before 0.0.6 sample video by rules of their own")
    constants = vision.constants()
    unused = frozenset(constants.keys() - vision.names_used())
    audio_constants = by_name["audio_process"].constants() if "audio_process" in by_name else {}
    return Copy(generation, constants, unused, audio_constants)
