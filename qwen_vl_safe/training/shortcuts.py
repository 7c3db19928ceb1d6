"""A copy of a Qwen-VL processor whose parts give the same results sooner."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from qwen_vl_safe.training import pad_runs, pixel_values


def with_shortcuts(processor: Any) -> Any:
    """The copy is shallow, and the processor itself is not changed."""
    tokens = (getattr(processor, name, None) for name in ("image_token", "video_token"))
    pads = [token for token in tokens if isinstance(token, str)]
    shortcuts: dict[str, Callable[..., Any]] = {
        "image_processor": _in_one_pass,
        "video_processor": _in_one_pass,
        "tokenizer": partial(pad_runs.tokenize, pads),
    }
    faster = copy.copy(processor)
    for name, shortcut in shortcuts.items():
        if (part := vars(faster).get(name)) is not None:
            vars(faster)[name] = _Diverted(part, shortcut)
    return faster


class _Diverted:
    """Stands for ``part`` in everything but a call, which goes to ``shortcut(part, ...)``."""

    def __init__(self, part: Any, shortcut: Callable[..., Any]) -> None:
        self._part, self._shortcut = part, shortcut

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_part"), name)  # a copy starts without it

    def __call__(self, *arguments: Any, **kwargs: Any) -> Any:
        return self._shortcut(self._part, *arguments, **kwargs)


def _in_one_pass(part: Any, *arguments: Any, **kwargs: Any) -> Any:
    named = [kwargs.pop(name) for name in ("images", "videos") if name in kwargs]
    media, *others = *arguments, *named
    if others:
        return part(media, *others, **kwargs)
    return pixel_values.preprocess(part, part, media, kwargs)
