"""Keeps stored pickles opening, wherever the code moves.

A pickle names a class or a function by its module. Public names give the package itself as theirs,
so no move touches a pickle. Earlier releases gave the module in which each name then lay, and those
paths are kept as alias modules.
"""

from __future__ import annotations

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import TypeVar

_PACKAGE = "qwen_vl_safe"
_Named = TypeVar("_Named")

_FACTOR_FUNCTIONS = ("round_by_factor", "ceil_by_factor", "floor_by_factor")
# Each former module, with the names that pickles ask of it.
_FORMER_PATHS: dict[str, tuple[str, ...]] = {
    "adoption": ("install",),
    "geometry": _FACTOR_FUNCTIONS,
    "images.colour": ("to_rgb",),
    "_images.colour": ("to_rgb",),
    "check.findings": ("Finding",),
    "check.scan": ("check_dataset",),
    "_datasets.layouts": ("Roots",),
    "hosts.adoption": ("install",),
    "hosts.lerobot": ("FrameTimestampError",),
    "training.collator": ("Collator",),
    "training.derived": ("_GroupByOrigin",),
    "training.frames": ("Frames", "Video", "fetch_frames", "open_video"),
    "training.guard": ("Guard",),
    "training.processor_inputs": ("prepare_inputs",),
    "training.skipping": ("SafeDataset", "safe_map"),
    "training.vision_inputs": ("VisionInputs", "count_vision_tokens", "load_vision"),
}
# The private names among them. Pickles name these modules too, so a move adds a former path.
_PRIVATE_HOMES = {
    "FrameTimestampError": "._frameworks.lerobot",
    "Guard": "._skipping.guard",
    "_GroupByOrigin": "._skipping.dataset",
    "Roots": "._records.roots",
}


def public(definition: _Named) -> _Named:
    """Marks a function or class that ``qwen_vl_safe`` exports.

    ``typing.get_type_hints`` looks a class's text annotations up in its module, which is now the
    package. So a module with a public dataclass has no ``from __future__ import annotations``.
    """
    definition.__module__ = _PACKAGE
    return definition


def register_former_paths() -> None:
    """The aliases import nothing until a pickle asks one for a name."""
    parents = {path.partition(".")[0] for path in _FORMER_PATHS} - {"_datasets"}  # which is real
    for path in {*_FORMER_PATHS, *parents}:
        module = module_from_spec(ModuleSpec(f"{_PACKAGE}.{path}", None, is_package=True))
        vars(module)["__getattr__"] = partial(_find, _FORMER_PATHS.get(path, ()))
        sys.modules[module.__name__] = module


def _find(names: tuple[str, ...], name: str) -> object:
    if name not in names:
        raise AttributeError(name)
    return getattr(importlib.import_module(_PRIVATE_HOMES.get(name, _PACKAGE), _PACKAGE), name)
