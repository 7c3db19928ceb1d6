"""Acts on another library's module when it is imported, without importing it."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from qwen_vl_safe._runtime.logs import warn_once

Action = Callable[[ModuleType], None]


def when_imported(name: str, action: Action) -> None:
    """Call ``action`` right after the module's code has run, or now if it has."""
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.actions.setdefault(name, []).append(action)
    if (module := sys.modules.get(name)) is not None:
        action(module)


class _Watcher:
    """An import finder that finds nothing itself. It wraps the loader that another has found."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = {}
        self._asking = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        asked = vars(self._asking).setdefault("names", set())
        if name not in self.actions or name in asked:
            return None
        asked.add(name)  # other libraries' finders ask all the rest too
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            asked.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _LoadThenAct(spec, self.actions[name])  # type: ignore[assignment]
        return spec


class _LoadThenAct:
    def __init__(self, spec: ModuleSpec, actions: list[Action]) -> None:
        assert spec.loader is not None
        self._spec, self._actions = spec, actions
        self._loader: Loader = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for action in self._actions:
            action(module)


_WATCHER = _Watcher()


def wrap_on_import(
    module_name: str, path: str, around: Callable[..., Any], *, optional: bool = False
) -> None:
    """Sends each call of a module's "function" or "Class.method" to ``around(original, ...)``.

    It does not look at the arguments, and so is cheap enough for what runs at every step.
    """

    def wrap(module: ModuleType) -> None:
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        original = getattr(owner, name, None)
        if original is None:
            if not optional:
                warn_once(f"{module_name}.{path} is gone, so its version is not supported")
            return

        @functools.wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return around(original, *arguments, **keywords)

        setattr(owner, name, wrapped)

    when_imported(module_name, wrap)
