"""Runs a host's load as one of the engine's items: named, timed, logged and recorded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from qwen_vl_safe import vision_process
from qwen_vl_safe._engine.items import Item
from qwen_vl_safe._request.job import Job, Rendering
from qwen_vl_safe._request.parts import Kind
from qwen_vl_safe._runtime.threads import thread_budget
from qwen_vl_safe.errors import MediaError, cause_of
from qwen_vl_safe.repairs import Repair

PLACEHOLDER_SIDE = 224

_Value = TypeVar("_Value")


def load_item(
    kind: Kind,
    source: object,
    load: Callable[[Job, list[Repair]], _Value],
    placeholder: Callable[[], _Value] | None,
    rendering: Rendering | None = None,
    counted: bool = True,
) -> _Value:
    """``load`` adds its own repairs to the list; those of our public calls inside it are heard.

    A host cannot take a part out of its prompt, so ``on_unreadable="drop"`` raises here.
    """
    loader = vision_process._loader()
    if rendering is not None:
        loader = replace(loader, rendering=rendering)
    item = Item(kind, {kind: source})
    continued = None if counted else loader.job(thread_budget(loader.options.threads))
    with loader.single(item, continued) as (job, repairs):
        try:
            return load(job, repairs)
        except MediaError as error:
            if placeholder is None or job.options.on_unreadable != "placeholder":
                raise
            cause = f"{type(error).__name__}: {cause_of(error)}"
            repairs[:] = [Repair("placeholder", item.source, cause, 1.0)]
            return placeholder()
