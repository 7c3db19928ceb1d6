"""Fits placeholders to the tokens that their records already have.

LLaMA-Factory counts an item's tokens when it tokenises, and loads it again for each batch. If the
file has vanished in between, or has come back, the pixels no longer fit the tokens.
"""

from __future__ import annotations

import math
import re
from collections.abc import MutableMapping, Sequence
from typing import Any, NoReturn

import torch

from qwen_vl_safe._frameworks.media import grey_image, load_item
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe.errors import DecodeError

_PIXELS_KEYS: dict[Kind, str] = {"image": "pixel_values", "video": "pixel_values_videos"}


def fit_to_tokens(
    inputs: MutableMapping[str, Any],
    kind: Kind,
    sources: Sequence[object],
    batch_ids: Sequence[Sequence[int]],
    plugin: Any,
    processor: Any,
) -> None:
    """Give each item that does not fit its tokens grey patches that do."""
    pixels_key, grid_key = _PIXELS_KEYS[kind], f"{kind}_grid_thw"
    if grid_key not in inputs or not plugin.expand_mm_tokens:
        return
    counts = _token_counts(processor.tokenizer.batch_decode(batch_ids), kind, plugin)
    grids, merge = inputs[grid_key].tolist(), processor.image_processor.merge_size
    if len(counts) != len(grids):  # as when a prompt was truncated, which is no fault of a file
        return
    patches = list(torch.split(torch.as_tensor(inputs[pixels_key]), list(map(math.prod, grids))))
    misfits = [n for n, steps in enumerate(counts) if sum(steps) * merge**2 != len(patches[n])]
    for number in misfits:
        patch = patches[number][:1]
        if not (patches[number] == patch).all():
            patch = _replace_with_grey(kind, sources[number], processor)
        steps, tokens = len(counts[number]), counts[number][0]
        rows = max(n for n in range(1, math.isqrt(tokens) + 1) if tokens % n == 0)
        grids[number] = [steps, rows * merge, tokens // rows * merge]
        patches[number] = patch.expand(math.prod(grids[number]), -1)
    if misfits:
        inputs[pixels_key], inputs[grid_key] = torch.cat(patches), torch.tensor(grids)


def _token_counts(texts: Sequence[str], kind: Kind, plugin: Any) -> list[list[int]]:
    """For each item, the lengths of its runs of pad tokens. Qwen3-VL has one for each time step."""
    pad = getattr(plugin, f"{kind}_token")
    start = getattr(plugin, "vision_bos_token", "<|vision_start|>")
    end = getattr(plugin, "vision_eos_token", "<|vision_end|>")
    run = rf"(?:<([\d.]+) seconds>)?{re.escape(start)}((?:{re.escape(pad)})+){re.escape(end)}"
    counts: list[list[int]] = []
    for text in texts:
        last_end, last_time = -1, math.inf
        for found in re.finditer(run, text):
            time = float(found[1] or "nan")
            if not (kind == "video" and found.start() == last_end and time > last_time):
                counts.append([])
            counts[-1].append(len(found[2]) // len(pad))
            last_end, last_time = found.end(), time
    return counts


def _replace_with_grey(kind: Kind, source: object, processor: Any) -> torch.Tensor:
    """One grey patch, for an item that loads but no longer fits its tokens. It is reported."""

    def refuse(*_: object) -> NoReturn:
        raise DecodeError("it has changed since it was tokenised; set overwrite_cache: true")

    def grey_patch() -> torch.Tensor:
        values = processor.image_processor([grey_image()], return_tensors="pt")["pixel_values"]
        return torch.as_tensor(values[:1])

    return load_item(kind, source, refuse, grey_patch, counted=False)
