"""The kernels in place of transformers' slow steps: decoding to a tensor, and ``pixel_values``."""

from __future__ import annotations

import base64
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from qwen_vl_safe._frameworks.media import WholeImage
from qwen_vl_safe._inputs.pixel_values import preprocess
from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._kernels.jpeg import matches
from qwen_vl_safe.options import Options

Decoder = Callable[[str], torch.Tensor]  # from a path or base64 text to upright RGB, channels first


# The host's ``_preprocess(part, media, **settings)``. It takes decoded and sampled tensors, and
# resizes, normalises and cuts them into patches.
HostsStage = Callable[..., Any]


def decode_as(hosts_decoder: Decoder, file: WholeImage) -> torch.Tensor:
    plain = file.plain
    if plain and not plain.may_be_turned() and _kernel_matches(hosts_decoder):
        pixels = np.empty((*plain.size, 3), np.uint8)
        if plain.decode_into(pixels):
            return torch.from_numpy(pixels).permute(2, 0, 1)  # those libraries' own layout
    return hosts_decoder(file.path or _as_text(file.data))


@functools.cache
def _kernel_matches(decoder: Decoder) -> bool:
    return matches(lambda data: decoder(_as_text(data)).permute(1, 2, 0).numpy())


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


class _ResizedError(Exception):
    """Carries a stack of resized pixels out of the host's code, before it normalises them."""


def suits(part: object, media: object, settings: Mapping[str, Any]) -> bool:
    return (
        type(part).__module__.startswith("transformers.")  # a user's subclass may do anything
        and hasattr(part, "rescale_and_normalize")
        and not settings.get("do_sample_frames")
        and isinstance(media, list)
        and all(isinstance(m, torch.Tensor) and m.dtype == torch.uint8 and m.is_cpu for m in media)
        and Options().kernels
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
