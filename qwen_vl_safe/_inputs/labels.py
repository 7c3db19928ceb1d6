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
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._inputs.chat import PLAIN_CONVERSATION
from qwen_vl_safe._inputs.plan import Plan
from qwen_vl_safe._models.family import Markup, Processor
from qwen_vl_safe._models.model import Model
from qwen_vl_safe._request.kinds import KINDS
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe._runtime.tensors import is_tensor
from qwen_vl_safe.errors import InvalidElementError, RequestError

IGNORED = -100  # the label that torch's cross-entropy leaves out

Inputs = Mapping[str, Any]  # whose values are lists, arrays or tensors, as the caller asked


class _Answer(NamedTuple):
    start: int  # the number of its first marker
    end: int | None  # that of its last; None if the turn is left open
    text: str  # from one to the other, without the first


class _SpecialIds(NamedTuple):
    markers: list[int]
    header_length: int  # the tokens between an answer's marker and its text
    pads: list[int]  # those of media


_SPECIAL_IDS: WeakKeyDictionary[Processor, _SpecialIds] = WeakKeyDictionary()


def assistant_labels(plans: Sequence[Plan], inputs: Inputs) -> object:
    """Like ``inputs["input_ids"]``, with ``IGNORED`` for all but the assistant's turns."""
    import torch

    model, input_ids = plans[0].model, inputs["input_ids"]
    if len(input_ids) != len(plans):
        raise RequestError("labels cannot go with return_overflowing_tokens")
    tokenizer = model.processor.tokenizer
    pad_ids = _special_ids(model).pads
    rows = []
    for row, plan in enumerate(plans):
        ids, real = np.asarray(input_ids[row]), real_tokens(inputs, row, tokenizer)
        markers = _markers_in(plan.text, model.family.markup)
        learned = np.zeros(len(ids), bool)
        learned[real] = _in_answers(ids[real], _answers(plan, markers), len(markers), model)
        if not learned.any() and not plan.template.keywords["add_generation_prompt"]:
            warn_once(
                "a conversation has nothing to learn: no turn has the role 'assistant', or all "
                "are marked or cut off. A batch of such samples has a loss of NaN.",
                topic="labels",
            )
        rows.append(np.where(learned & ~_is_among(ids, pad_ids), ids, IGNORED))
    if isinstance(input_ids, list):
        return [row.tolist() for row in rows]
    labels = np.stack(rows)
    return torch.from_numpy(labels) if is_tensor(input_ids) else labels


def real_tokens(inputs: Inputs, row: int, tokenizer: Processor) -> NDArray[np.bool_]:
    """A mask of the row's tokens that are not padding."""
    masks = inputs.get("attention_mask")
    values, padding = (inputs["input_ids"], tokenizer.pad_token_id) if masks is None else (masks, 0)
    real: NDArray[np.bool_] = np.asarray(values[row]) != padding
    return real


def _special_ids(model: Model) -> _SpecialIds:
    processor, markup = model.processor, model.family.markup
    if processor.tokenizer not in _SPECIAL_IDS:
        markers = model.encode(markup.turn_start + markup.turn_end)
        if len(markers) != 2:
            raise RequestError(
                f'labels="assistant" needs a tokenizer that has {markup.turn_start} and '
                f"{markup.turn_end}"
            )
        tokens = filter(None, (getattr(processor, f"{kind}_token", None) for kind in KINDS))
        pads = processor.tokenizer.convert_tokens_to_ids(list(tokens))
        header = model.encode(markup.answer_header)
        _SPECIAL_IDS[processor.tokenizer] = _SpecialIds(markers, len(header), pads)
    return _SPECIAL_IDS[processor.tokenizer]


def _is_among(ids: NDArray[np.int64], few: list[int]) -> NDArray[np.bool_]:
    """``np.isin``, which takes several times as long for so few."""
    return np.asarray((ids == np.array(few)[:, None]).any(axis=0))


def _markers_in(text: str, markup: Markup) -> list[int]:
    either = f"{re.escape(markup.turn_start)}|{re.escape(markup.turn_end)}"
    return [marker.start() for marker in re.finditer(either, text)]


def _answers(plan: Plan, markers: list[int]) -> list[_Answer]:
    """Those that are to be learned."""
    start, end, header = plan.model.family.markup[:3]
    pattern = re.compile(rf"{re.escape(start + header)}.*?(?:({re.escape(end)})|\Z)", re.DOTALL)
    answers = [
        _Answer(
            bisect_left(markers, turn.start()),
            bisect_left(markers, turn.start(1)) if turn[1] else None,
            plan.text[turn.start() + len(start) : turn.end()],
        )
        for turn in pattern.finditer(_with_only_the_templates_markers(plan))
        if turn[1] or not plan.template.keywords["add_generation_prompt"]
    ]
    if not answers and not pattern.search(plan.template.render(PLAIN_CONVERSATION)):
        raise RequestError(
            f'labels="assistant" needs a chat template whose turns run from {start}assistant '
            f"to {end}, as Qwen's do"
        )
    learned = [turn.is_learned for turn in plan.record.turns if turn.role == "assistant"]
    if all(learned):
        return answers
    if len(learned) != len(answers):
        raise InvalidElementError(
            f"the chat template makes {len(answers)} turns of the assistant's {len(learned)} "
            "messages, so those that are marked as not to be learned cannot be found"
        )
    return [answer for answer, is_learned in zip(answers, learned, strict=True) if is_learned]


def _with_only_the_templates_markers(plan: Plan) -> str:
    """The text with any turn marker that a message quotes made harmless. Nothing else moves."""
    given = {k: v for k, v in plan.template.keywords.items() if k != "chat_template"}
    if "|" not in repr((plan.messages, given)):
        return plan.text
    messages, keywords = _without_bars(plan.messages), _without_bars(given)
    template = replace(plan.template, keywords={**plan.template.keywords, **keywords})
    skeleton = template.render(messages)
    if len(skeleton) != len(plan.text):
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


def _in_answers(
    ids: NDArray[np.int64], answers: Sequence[_Answer], markers_in_text: int, model: Model
) -> NDArray[np.bool_]:
    tokenizer = model.processor.tokenizer
    marker_ids, header, _ = _special_ids(model)
    places = np.flatnonzero(_is_among(ids, marker_ids))
    cut_off = markers_in_text - len(places) if tokenizer.truncation_side == "left" else 0
    learned = np.zeros(len(ids), bool)
    for turn in answers:
        start = turn.start - cut_off
        end = len(places) if turn.end is None else turn.end - cut_off
        if end < 0 or start >= len(places):
            continue
        stop = places[end] + 1 if end < len(places) else len(ids)
        if start >= 0:
            learned[places[start] + 1 + header : stop] = True
        else:  # truncation took the turn's marker, and perhaps some of its header
            learned[max(0, stop - len(model.encode(turn.text)) + header) : stop] = True
    return learned
