"""Joins samples from ``prepare_inputs`` into a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from qwen_vl_safe._inputs.labels import IGNORED
from qwen_vl_safe._pickling import public
from qwen_vl_safe.errors import RequestError

if TYPE_CHECKING:
    from transformers import BatchFeature

_PER_TOKEN = ("input_ids", "attention_mask", "labels", "mm_token_type_ids", "token_type_ids")
_PER_ITEM = (
    *("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw"),
    *("second_per_grid_ts", "video_second_per_grid"),
)


@public
class Collator:
    """Batches samples from ``prepare_inputs``, with or without images and videos.

    Values for each token are padded, on the tokenizer's ``padding_side``. Patches, grids and rates
    are joined in order. A key of your own is padded with 0 if it has the shape of ``input_ids``,
    and otherwise gathered into a tensor or a list.

    Args:
        processor: The one that made the samples.

    Raises:
        RequestError: It has no tokenizer with a pad token.
    """

    def __init__(self, processor: Any) -> None:
        if getattr(getattr(processor, "tokenizer", None), "pad_token_id", None) is None:
            raise RequestError("Collator needs a processor whose tokenizer has a pad token")
        self.processor = processor

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> BatchFeature:
        """One batch of tensors. The samples are not changed.

        Args:
            samples: Results of ``prepare_inputs``, each for one conversation or several.

        Raises:
            RequestError: There are no samples, one has no ``input_ids``, or only some have labels.
        """
        from transformers import BatchFeature

        if not samples or not all(isinstance(s, Mapping) and "input_ids" in s for s in samples):
            raise RequestError("Collator takes a list of samples from prepare_inputs")
        if len({"labels" in sample for sample in samples}) > 1:
            raise RequestError("some samples have labels and some do not")
        keys = dict.fromkeys(key for sample in samples for key in sample)
        return BatchFeature({key: self._batched(key, samples) for key in keys})

    def _batched(self, key: str, samples: Sequence[Mapping[str, Any]]) -> Any:
        having = [sample for sample in samples if sample.get(key) is not None]
        if key in _PER_ITEM and having:
            tensors = [_tensor(sample[key]) for sample in having]
            return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
        if key in _PER_TOKEN or (having and all(_is_per_token(key, each) for each in having)):
            return self._padded(key, [row for sample in samples for row in _rows(key, sample)])
        return _gathered([sample.get(key) for sample in samples])

    def _padded(self, key: str, rows: list[torch.Tensor]) -> torch.Tensor:
        tokenizer, longest = self.processor.tokenizer, max(map(len, rows))
        filler = {"input_ids": tokenizer.pad_token_id, "labels": IGNORED}.get(key, 0)
        padded = []
        for row in rows:
            gap = longest - len(row)
            sides = (gap, 0) if tokenizer.padding_side == "left" else (0, gap)
            padded.append(torch.nn.functional.pad(row, sides, value=filler))
        return torch.stack(padded)


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, list) and value and isinstance(value[0], (torch.Tensor, np.ndarray)):
        return torch.stack([torch.as_tensor(each) for each in value])
    return torch.as_tensor(value)


def _rows(key: str, sample: Mapping[str, Any]) -> list[torch.Tensor]:
    if (value := sample.get(key)) is None:
        filler = {"attention_mask": 1, "labels": IGNORED}.get(key, 0)
        return [torch.full_like(row, filler) for row in _rows("input_ids", sample)]
    rows = value if np.ndim(value[0]) else [value]
    return [torch.as_tensor(row) for row in rows]


def _is_per_token(key: str, sample: Mapping[str, Any]) -> bool:
    shape = getattr(sample[key], "shape", None)
    return shape is not None and shape == getattr(sample["input_ids"], "shape", None)


def _gathered(values: list[Any]) -> Any:
    numeric = all(isinstance(value, (Number, torch.Tensor)) for value in values)
    if numeric and len({np.shape(value) for value in values}) == 1:
        return torch.stack([torch.as_tensor(value) for value in values])
    return values
