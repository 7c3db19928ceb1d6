"""A processor's result for one text and its images, put together without calling the processor.

For a small record, a processor spends as long on sorting and checking its keywords as on the text
and the pixels. Those keywords are the same for every record. So the processor is watched once, to
learn what it asks of its parts, and a trial must show that the same calls give the same result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image

from qwen_vl_safe._inputs.call import Keywords
from qwen_vl_safe._inputs.shortcuts import diverted, is_plain_call, pixels_in_one_pass
from qwen_vl_safe._loader.handlers import shape_of
from qwen_vl_safe._models.family import Processor
from qwen_vl_safe._models.model import Model, holding_the_tokenizer
from qwen_vl_safe._runtime.trials import result_of_trial

if TYPE_CHECKING:
    from transformers import BatchFeature


_TOKEN_TYPES = "mm_token_type_ids"
_MOST_RECIPES = 8  # for one processor

# The processor's own result for a text and its images.
Run = Callable[[Processor, str, list[Image.Image]], "BatchFeature"]


class Recipe(NamedTuple):
    for_images: Keywords  # what the processor passes to its image processor
    has_token_types: bool
    result_type: type[BatchFeature]

    def inputs(
        self, model: Model, ids: Sequence[int], images: list[Image.Image], compact: bool
    ) -> BatchFeature:
        """``ids`` are those of the text, with one pad token for each image."""
        processor = model.processor
        short = np.array(ids, np.int64)
        is_pad = short == processor.tokenizer.convert_tokens_to_ids(processor.image_token)
        repeats = np.ones_like(short)
        repeats[is_pad] = [model.pad_tokens(shape_of(each)) for each in images]
        row = short.repeat(repeats)
        text = {"input_ids": row, "attention_mask": np.ones_like(row)}
        if self.has_token_types:
            text[_TOKEN_TYPES] = is_pad.astype(np.int64).repeat(repeats)
        result = self.result_type({key: torch.from_numpy(each[None]) for key, each in text.items()})
        if images:
            part = processor.image_processor
            result.update(pixels_in_one_pass(compact, part, images, **self.for_images))
        return result


_RECIPES: WeakKeyDictionary[Processor, dict[str, Recipe | None]] = WeakKeyDictionary()


def recipe_for(model: Model, keywords: Keywords, run: Run) -> Recipe | None:
    """None if the processor has to be called."""
    processor = model.processor
    call = type(processor).__call__
    modules = (type(processor).__module__, getattr(call, "__module__", None) or "")
    # A user's subclass or patch may do what no trial shows.
    if not all(name.startswith("transformers.") for name in modules):
        return None
    tokenizer = processor.tokenizer
    parts = (id(call), id(tokenizer), id(processor.image_processor), model.factor)
    settings = (tokenizer.num_special_tokens_to_add(), tokenizer.model_input_names)  # may be edited
    known, key = _RECIPES.setdefault(processor, {}), repr((keywords, parts, settings))
    if key in known:
        return known[key]
    if len(known) >= _MOST_RECIPES:
        return None
    trial = partial(_learned, model, run)
    known[key] = result_of_trial(trial, "the processor is called for each record")
    return known[key]


def _learned(model: Model, run: Run) -> Recipe | None:
    for_images: Keywords = {}
    are_plain = []

    def watch_text(tokenizer: Processor, *arguments: object, **kwargs: object) -> object:
        are_plain.append(is_plain_call(tokenizer, arguments, kwargs))
        with holding_the_tokenizer():
            return tokenizer(*arguments, **kwargs)

    def watch_images(part: Processor, *arguments: object, **kwargs: object) -> object:
        for_images.update({key: value for key, value in kwargs.items() if key != "images"})
        return part(*arguments, **kwargs)

    watched = diverted(model.processor, tokenizer=watch_text, image_processor=watch_images)
    side, pad = model.factor, model.processor.image_token
    images = [Image.new("RGB", (side * n, side * 2), (40 * n, 90, 200)) for n in (1, 3)]
    trials = [(f"One{pad} and\n{pad}two.", images), ("No image.", [])]
    right = [run(watched, *trial) for trial in trials]
    recipe = Recipe(for_images, _TOKEN_TYPES in right[0], type(right[0]))
    ours = [recipe.inputs(model, model.encode(text), given, False) for text, given in trials]
    return recipe if all(are_plain) and all(map(_are_equal, right, ours)) else None


def _are_equal(right: BatchFeature, ours: BatchFeature) -> bool:
    return list(right) == list(ours) and all(
        isinstance(value, torch.Tensor)
        and isinstance(ours[key], torch.Tensor)
        and value.dtype == ours[key].dtype
        and torch.equal(value, ours[key])
        for key, value in right.items()
    )
