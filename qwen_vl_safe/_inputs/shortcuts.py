"""A copy of a Qwen-VL processor whose parts give the same results sooner."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qwen_vl_safe._inputs import compact, pixel_values
from qwen_vl_safe._models.family import Processor
from qwen_vl_safe._models.model import holding_the_tokenizer

_CONVERSIONS: dict[str | None, Callable[[Any], Any]] = {
    None: np.ndarray.tolist,
    "np": np.asarray,
    "pt": torch.from_numpy,
}
# With anything else, such as truncation or offsets, the tokenizer has to see the whole text.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "padding": (True, False, "longest", "do_not_pad"),
    "padding_side": (None, "left", "right"),
    "return_tensors": tuple(_CONVERSIONS),
    "add_special_tokens": (True, False),
    "return_token_type_ids": (None, False),
}


def with_shortcuts(processor: Any, kernels: bool = True, compact_pixels: bool = False) -> Any:
    """The copy is shallow, and the processor itself is not changed."""
    tokens = (getattr(processor, name, None) for name in ("image_token", "video_token"))
    pads = [token for token in tokens if isinstance(token, str)]
    shortcuts: dict[str, Callable[..., Any]] = {
        "tokenizer": partial(tokenize, pads if kernels else ())
    }
    if kernels or compact_pixels:
        in_one_pass = partial(pixels_in_one_pass, compact_pixels)
        shortcuts.update(image_processor=in_one_pass, video_processor=in_one_pass)
    return diverted(processor, **shortcuts)


def diverted(processor: Processor, **shortcuts: Callable[..., object]) -> Processor:
    """A copy in which a call of each named part goes to ``shortcut(part, ...)``."""
    faster = copy.copy(processor)
    for name, shortcut in shortcuts.items():
        part = vars(faster).get(name)
        if part is not None:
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


def pixels_in_one_pass(compact_pixels: bool, part: Any, *arguments: Any, **kwargs: Any) -> Any:
    named = [kwargs.pop(name) for name in ("images", "videos") if name in kwargs]
    media, *others = *arguments, *named
    if compact_pixels:
        return compact.preprocess(part, media, kwargs)
    if others:
        return part(media, *others, **kwargs)
    return pixel_values.preprocess(part, part, media, kwargs)


def tokenize(pads: Sequence[str], tokenizer: Any, *arguments: Any, **kwargs: Any) -> Any:
    """What ``tokenizer(*arguments, **kwargs)`` returns.

    A photo takes thousands of pad tokens, and a tokenizer spends as long on each as on a word. So
    each run of them is tokenized as one, and its id is repeated afterwards.

        text     <|vision_start|><|image_pad|><|image_pad|><|image_pad|><|vision_end|>
        given    <|vision_start|><|image_pad|><|vision_end|>
    """
    result = None
    with holding_the_tokenizer():
        if pads and is_plain_call(tokenizer, arguments, kwargs):
            result = _by_runs(pads, tokenizer, arguments[0], kwargs)
        return tokenizer(*arguments, **kwargs) if result is None else result


def is_plain_call(tokenizer: Any, arguments: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return (
        type(tokenizer).__module__.startswith("transformers.")  # a subclass may do anything
        and tokenizer.pad_token_id is not None
        and len(arguments) == 1
        and isinstance(arguments[0], list)
        and all(isinstance(text, str) for text in arguments[0])
        and all(value in _HARMLESS.get(name, ()) for name, value in kwargs.items())
    )


def _by_runs(
    pads: Sequence[str], tokenizer: Any, texts: list[str], kwargs: Mapping[str, Any]
) -> Any | None:
    run = re.compile(f"({'|'.join(map(re.escape, pads))})\\1*")
    shortened = [_shortened(run, text) for text in texts]
    unpadded = {**kwargs, "padding": False, "return_tensors": None}
    short = tokenizer([text for text, _ in shortened], **unpadded)
    if list(short) != ["input_ids", "attention_mask"]:
        return None
    rows, pad_ids = [], set(tokenizer.convert_tokens_to_ids(pads))
    for ids, (_, lengths) in zip(short["input_ids"], shortened, strict=True):
        places = [place for place, token in enumerate(ids) if token in pad_ids]
        if len(places) != len(lengths):  # it does not take a pad for one token
            return None
        repeats = np.ones(len(ids), np.int64)
        repeats[places] = lengths
        rows.append(np.repeat(np.array(ids, np.int64), repeats))
    if len(set(map(len, rows))) > 1 and kwargs.get("padding") not in (True, "longest"):
        return None
    side = kwargs.get("padding_side") or tokenizer.padding_side
    padded = _padded(rows, tokenizer.pad_token_id, side)
    convert = _CONVERSIONS[kwargs.get("return_tensors")]
    return type(short)({name: convert(values) for name, values in padded.items()})


def _shortened(run: re.Pattern[str], text: str) -> tuple[str, list[int]]:
    lengths = []

    def first_token(found: re.Match[str]) -> str:
        lengths.append(len(found[0]) // len(found[1]))
        return found[1]

    return run.sub(first_token, text), lengths


def _padded(rows: list[NDArray[np.int64]], pad_id: int, side: str) -> dict[str, NDArray[np.int64]]:
    width = max(map(len, rows))
    ids = np.full((len(rows), width), pad_id, np.int64)
    mask = np.zeros_like(ids)
    for number, row in enumerate(rows):
        columns = slice(width - len(row), None) if side == "left" else slice(len(row))
        ids[number, columns], mask[number, columns] = row, 1
    return {"input_ids": ids, "attention_mask": mask}
