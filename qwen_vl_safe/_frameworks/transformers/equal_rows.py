"""Runs a processor once on the equal rows of a batch, such as a prompt's generations in GRPO."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from PIL import Image

from qwen_vl_safe._frameworks.transformers.tensors import with_short_cuts
from qwen_vl_safe._image.twins import original_of
from qwen_vl_safe._models.family import Processor

if TYPE_CHECKING:
    from transformers import BatchFeature

_OF_EACH_ROW = {"input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids"}
_OF_EACH_IMAGE = {"pixel_values", "image_grid_thw"}


class _Row(NamedTuple):
    text: str
    images: list[object]


def run_on_distinct_rows(
    processor: Processor, arguments: Mapping[str, object], run: Callable[..., BatchFeature]
) -> BatchFeature:
    """What ``run()`` returns. That is the processor's call, and takes changed arguments."""
    rows = _rows_of(processor, arguments)
    numbers: dict[Hashable, int] = {}
    order = [numbers.setdefault(_identity(row), len(numbers)) for row in rows]
    if len(numbers) == len(rows) or not _treats_rows_alone(processor, arguments):
        return run()
    distinct = list(dict(zip(order, rows, strict=True)).values())
    result = run(text=[row.text for row in distinct], images=[row.images for row in distinct])
    if set(result) - _OF_EACH_ROW != _OF_EACH_IMAGE:
        return run()
    grids = result["image_grid_thw"].split([len(row.images) for row in distinct])
    patches = result["pixel_values"].split([int(each.prod(1).sum()) for each in grids])
    result["image_grid_thw"] = torch.cat([grids[number] for number in order])
    result["pixel_values"] = torch.cat([patches[number] for number in order])
    for name in _OF_EACH_ROW & set(result):
        result[name] = _in_order(result[name], order)
    return result


def _rows_of(processor: Processor, arguments: Mapping[str, object]) -> list[_Row]:
    """Nothing, unless each text has a list of images, and a place for each of them.

    A processor hands out the images in turn, whichever list they are in.
    """
    texts, groups = arguments.get("text"), arguments.get("images")
    token = getattr(processor, "image_token", None)
    if not (isinstance(texts, list) and isinstance(groups, list) and isinstance(token, str)):
        return []
    rows = [
        _Row(text, images)
        for text, images in zip(texts, groups, strict=False)
        if isinstance(text, str) and isinstance(images, list) and text.count(token) == len(images)
    ]
    are_all_read = len(rows) == len(texts) == len(groups)
    return rows if are_all_read and any(row.images for row in rows) else []


def _identity(row: _Row) -> Hashable:
    return row.text, *map(_identity_of_image, row.images)


def _identity_of_image(image: object) -> Hashable:
    if isinstance(image, Image.Image) and image.palette is None:  # each twin has its own
        original = original_of(image)
        if image.info.get("transparency") == original.info.get("transparency"):
            return id(original)
    return id(image)


def _treats_rows_alone(processor: Processor, arguments: Mapping[str, object]) -> bool:
    settings = {name: arguments[name] for name in arguments.keys() - {"self", "text", "images"}}
    return (
        _are_the_same_for_all(settings)
        and type(processor.tokenizer).__module__.startswith("transformers.")
        and with_short_cuts(processor.image_processor) is not None
    )


def _are_the_same_for_all(setting: object) -> bool:
    """A list may have an entry for each row. Arrays of NumPy are not put back in order."""
    if isinstance(setting, Mapping):
        gives_tensors = setting.get("return_tensors") in (None, "pt")
        return gives_tensors and all(map(_are_the_same_for_all, setting.values()))
    return isinstance(setting, str | int | float | None)


def _in_order(rows: torch.Tensor | Sequence[list[int]], order: list[int]) -> object:
    if isinstance(rows, torch.Tensor):
        return rows[order]
    return [rows[number].copy() for number in order]
