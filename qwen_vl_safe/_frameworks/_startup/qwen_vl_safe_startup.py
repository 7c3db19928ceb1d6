"""Waits for a framework to be imported, and only then imports this package to adapt it.

Every Python under ``run`` imports this as it starts, whatever packages it has: through the
``sitecustomize`` beside it, or through ``qwen_vl_safe.pth`` if a launcher has replaced PYTHONPATH.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

_FRAMEWORKS = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_SHIM = os.path.join(_FRAMEWORKS, "_shim")
_SKIPPING_PACKAGES = ("qwenvl", "torch")


class _FirstImport:
    def __init__(self, awaited: set[str]) -> None:
        self._awaited = awaited

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        self._awaited = set()
        try:
            from qwen_vl_safe._frameworks.install import adapt_frameworks_in_environment
        except ImportError as error:
            sys.stderr.write(
                f"qwen-vl-safe: {sys.executable} cannot import this package, "
                f"so its frameworks load media by themselves: {error}\n"
            )
            sys.path[:] = [folder for folder in sys.path if folder != _SHIM]
            return None
        adapt_frameworks_in_environment()
        return importlib.util.find_spec(name)  # anew, for the hooks that were just added


def _begin() -> None:
    known = ModuleType("known")
    SourceFileLoader("known", os.path.join(_FRAMEWORKS, "known.py")).exec_module(known)
    awaited = set(known.DISTRIBUTIONS)
    if os.environ.get("QWEN_VL_SAFE_SKIP"):
        awaited.update(_SKIPPING_PACKAGES)
    if known.UPSTREAM in os.environ.get("QWEN_VL_SAFE_HOSTS", "").split(","):
        awaited.update((known.UPSTREAM, known.OMNI))
        if _SHIM not in sys.path:
            sys.path.insert(0, _SHIM)
    sys.meta_path.insert(0, _FirstImport(awaited))


_begin()
