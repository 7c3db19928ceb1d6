"""Module paths that stored pickles name, and where their objects live now."""

from __future__ import annotations

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

_NOW_IN = {
    "adoption": "qwen_vl_safe",
    "geometry": "qwen_vl_safe.vision_process",
    "images.colour": "qwen_vl_safe.vision_process",
    "images": "qwen_vl_safe.vision_process",
}
_NAMES = ("install", "round_by_factor", "ceil_by_factor", "floor_by_factor", "to_rgb")


def register() -> None:
    """The stand-ins import nothing until a pickle asks one for a name."""
    for path, home in _NOW_IN.items():
        module = module_from_spec(ModuleSpec(f"qwen_vl_safe.{path}", None, is_package=True))
        vars(module)["__getattr__"] = partial(_find, home)
        sys.modules[module.__name__] = module


def _find(home: str, name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(home), name)
