"""Writes a transformers processor's ``pixel_values`` in one pass, after its own resize."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from qwen_vl_safe._resize.extension import why_unavailable
from qwen_vl_safe.options import from_environment
from qwen_vl_safe.training.pixel_values import preprocess

# The host's ``_preprocess(part, media, **settings)``. It takes decoded and sampled tensors, and
# resizes, normalises and cuts them into patches.
HostsStage = Callable[..., Any]


class _ResizedError(Exception):
    """Carries a stack of resized pixels out of the host's code, before it normalises them."""


def suits(part: object, media: object, settings: Mapping[str, Any]) -> bool:
    return (
        type(part).__module__.startswith("transformers.")  # a user's subclass may do anything
        and hasattr(part, "rescale_and_normalize")
        and not settings.get("do_sample_frames")
        and isinstance(media, list)
        and all(isinstance(m, torch.Tensor) and m.dtype == torch.uint8 and m.is_cpu for m in media)
        and from_environment().kernels
        and not why_unavailable()
    )


def in_one_pass(stage: HostsStage, part: Any, media: list[Any], settings: dict[str, Any]) -> Any:
    """What ``stage`` returns, bit for bit."""
    if settings.get("do_resize"):
        resized = [_resized_by_host(stage, part, item, settings) for item in media]
        if any(item is None for item in resized):  # this release normalises in some other way
            return stage(part, media, **settings)
        media = resized
    unsampled = {"do_sample_frames": False, "video_metadata": ()}  # that is behind us

    def run(items: Any, **_: Any) -> Any:
        return stage(part, items, **{**settings, "do_resize": False})

    return preprocess(part, run, media, {**settings, **unsampled, "do_resize": False})


def _resized_by_host(stage: HostsStage, part: Any, item: Any, settings: dict[str, Any]) -> Any:
    """Each release sizes its input by other rules, and has them inside that one function."""

    def stop(stack: torch.Tensor, *_: object, **__: object) -> None:
        raise _ResizedError(stack[0])

    stopping = copy.copy(part)
    stopping.rescale_and_normalize = stop
    try:
        stage(stopping, [item], **settings)
    except _ResizedError as resized:
        return resized.args[0]
    return None
