r"""Labels for the assistant's turns, found by the turn markers that all Qwen templates use.

    <|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n
    marker 0            marker 1    marker 2                    marker 3
                                                           ^^^^^^^^^^^^^^^ labelled

The processor turns each picture into many tokens, so positions in the text say little about
positions in ``input_ids``. But each marker is one token, so markers can be matched by number.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from qwen_vl_safe._inputs.chat import PLAIN_CONVERSATION, Conversation, Template
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe.errors import InvalidElementError, RequestError

IGNORED = -100  # the label that torch's cross-entropy leaves out

_START, _END, _HEADER = "<|im_start|>", "<|im_end|>", "assistant\n"
_MARKER = re.compile(f"{re.escape(_START)}|{re.escape(_END)}")
_TURN = re.compile(rf"{re.escape(_START + _HEADER)}.*?(?:({re.escape(_END)})|\Z)", re.DOTALL)


class _Turn(NamedTuple):
    start: int  # the number of its first marker
    end: int | None  # that of its last; None if the turn is left open
    text: str  # from one to the other, without the first


def assistant_labels(
    templates: Sequence[Template], batch: Sequence[Conversation], texts: Sequence[str], inputs: Any
) -> Any:
    """Like ``inputs["input_ids"]``, with ``IGNORED`` for all but the assistant's turns."""
    processor, input_ids = templates[0].processor, inputs["input_ids"]
    if len(input_ids) != len(texts):
        raise RequestError("labels cannot go with return_overflowing_tokens")
    pads = [getattr(processor, f"{kind}_token", None) for kind in ("image", "video", "audio")]
    pad_ids = processor.tokenizer.convert_tokens_to_ids([pad for pad in pads if pad])
    rows = []
    for row, (template, conversation, text) in enumerate(zip(templates, batch, texts, strict=True)):
        ids = np.asarray(input_ids[row])
        real = real_tokens(inputs, row, processor.tokenizer)
        learned = np.zeros(len(ids), bool)
        turns = _turns(template, conversation, text)
        learned[real] = _in_turns(ids[real], turns, len(_MARKER.findall(text)), processor.tokenizer)
        if not learned.any():
            warn_once(
                "a conversation has nothing to learn: no turn has the role 'assistant', or all "
                "are marked or cut off. A batch of such samples has a loss of NaN.",
                topic="labels",
            )
        rows.append(np.where(learned & ~np.isin(ids, pad_ids), ids, IGNORED))
    if isinstance(input_ids, list):
        return [row.tolist() for row in rows]
    labels = np.stack(rows)
    return torch.from_numpy(labels) if isinstance(input_ids, torch.Tensor) else labels


def real_tokens(inputs: Any, row: int, tokenizer: Any) -> NDArray[np.bool_]:
    """A mask of the row's tokens that are not padding."""
    masks = inputs.get("attention_mask")
    values, padding = (inputs["input_ids"], tokenizer.pad_token_id) if masks is None else (masks, 0)
    real: NDArray[np.bool_] = np.asarray(values[row]) != padding
    return real


def _turns(template: Template, conversation: Conversation, text: str) -> list[_Turn]:
    skeleton = _with_only_the_templates_markers(template, conversation, text)
    markers = [marker.start() for marker in _MARKER.finditer(text)]
    turns = [
        _Turn(
            bisect_left(markers, turn.start()),
            bisect_left(markers, turn.start(1)) if turn[1] else None,
            text[turn.start() + len(_START) : turn.end()],
        )
        for turn in _TURN.finditer(skeleton)
        if turn[1] or not template.keywords["add_generation_prompt"]
    ]
    if not turns and not _TURN.search(template.render(PLAIN_CONVERSATION)):
        raise RequestError(
            f'labels="assistant" needs a chat template whose turns run from {_START}assistant '
            f"to {_END}, as Qwen's do"
        )
    marked = [_is_marked(each) for each in conversation if each.get("role") == "assistant"]
    if not any(marked):
        return turns
    if len(marked) != len(turns):
        raise InvalidElementError(
            f"the chat template makes {len(turns)} turns of the assistant's {len(marked)} "
            "messages, so those that are marked as not to be learned cannot be found"
        )
    return [turn for turn, is_marked in zip(turns, marked, strict=True) if not is_marked]


def _is_marked(message: Mapping[str, Any]) -> bool:
    """Whether ms-swift's ``"loss": false`` or OpenAI's ``"weight": 0`` marks it as not learned."""
    marks: tuple[Any, Any] = (message.get("loss"), message.get("weight"))
    return any(np.ndim(mark) == 0 and mark == 0 for mark in marks)


def _with_only_the_templates_markers(
    template: Template, conversation: Conversation, text: str
) -> str:
    """The text with any turn marker that a message quotes made harmless. Nothing else moves."""
    keywords = {
        name: value if name == "chat_template" else _without_bars(value)
        for name, value in template.keywords.items()
    }
    skeleton = replace(template, keywords=keywords).render(_without_bars(conversation))
    if len(skeleton) != len(text):
        raise InvalidElementError("the assistant's turns cannot be told from quoted turn markers")
    return skeleton


def _without_bars(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("|", "!")
    if isinstance(value, Mapping):
        return {_without_bars(key): _without_bars(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return (tuple if isinstance(value, tuple) else list)(map(_without_bars, value))
    return value


def _in_turns(
    ids: NDArray[Any], turns: Sequence[_Turn], markers_in_text: int, tokenizer: Any
) -> NDArray[np.bool_]:
    def encode(text: str) -> list[int]:
        tokens: list[int] = tokenizer.encode(text, add_special_tokens=False)
        return tokens

    marker_ids, header = encode(_START + _END), len(encode(_HEADER))
    if len(marker_ids) != 2:
        raise RequestError(f'labels="assistant" needs a tokenizer that has {_START} and {_END}')
    places = np.flatnonzero(np.isin(ids, marker_ids))
    cut_off = markers_in_text - len(places) if tokenizer.truncation_side == "left" else 0
    learned = np.zeros(len(ids), bool)
    for turn in turns:
        start = turn.start - cut_off
        end = len(places) if turn.end is None else turn.end - cut_off
        if end < 0 or start >= len(places):
            continue
        stop = places[end] + 1 if end < len(places) else len(ids)
        if start >= 0:
            learned[places[start] + 1 + header : stop] = True
        else:  # truncation took the turn's marker, and perhaps some of its header
            learned[max(0, stop - len(encode(turn.text)) + header) : stop] = True
    return learned
