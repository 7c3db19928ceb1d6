"""Messages, read into turns: their roles, their marks for the loss, and their other keys."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from qwen_vl_safe._records import columns, settings, tags, tools
from qwen_vl_safe._records.cells import Cell, Fields, as_list, is_filled
from qwen_vl_safe._records.layouts import Message
from qwen_vl_safe._records.parts import Content, PartReader
from qwen_vl_safe._records.record import RefusedError, Text, Turn

_CALL, _IGNORED_ANSWER = "tool_call", "ignored_gpt"
_CALL_ID = "tool_call_id"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", _IGNORED_ANSWER), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), _CALL),
    **dict.fromkeys(("tool", "tool_response", "function_response", "function"), "tool"),
    **dict.fromkeys(("observation", "observations", "ipython"), "tool"),
}
_WEIGHT_KEYS = ("loss", "loss_scale", "loss_weight", "weight", "loss_mask", "step_loss_mask")
_TRAINED_KEYS = ("train", "training", "trainable")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_FLAGS = {"true": 1.0, "false": 0.0}
# Names that suggest a part of what is said, or a rule for what is learned.
_MEANINGFUL = re.compile(
    r"loss|mask|weight|train|learn|ignore|skip|label|think|thought|reason|refusal|action"
    r"|function|tool(?!_call_id|_use_id|_name)|content$|^text$|^value$|answer|response$|system"
)
_HARMLESS_KEYS = ("finish_reason", "stop_reason")
_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def read_turns(messages: list[Message], reader: PartReader) -> list[Turn]:
    turns: list[Turn] = []
    for message in messages:
        for turn in _turns_of(message, reader):
            if turns and _continues(turns[-1], turn):
                turns[-1] = replace(turns[-1], calls=turns[-1].calls + turn.calls)
            elif turns and not reader.is_verbatim and _is_one_answer(turns[-1], turn):
                turns[-1] = _joined(turns[-1], turn)
            else:
                turns.append(turn)
    if any(len(turn.calls) > 1 for turn in turns):
        return _with_results_in_order(turns)
    return turns


def _is_one_answer(earlier: Turn, turn: Turn) -> bool:
    """ms-swift joins answers in a row. Kept apart, they would teach the model to stop halfway."""
    is_own_call = bool(turn.calls) and not turn.parts
    return earlier.role == turn.role == "assistant" and not (earlier.calls or is_own_call)


def _joined(earlier: Turn, turn: Turn) -> Turn:
    if earlier.is_learned != turn.is_learned or turn.reasoning:
        raise RefusedError(
            "two turns of the 'assistant' in a row make one answer, of which a part cannot be "
            "marked or have reasoning; join them"
        )
    weight = max(earlier.weight, turn.weight)
    return replace(earlier, parts=earlier.parts + turn.parts, calls=turn.calls, weight=weight)


def _with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Templates show no ids, so only its place tells which call a result is for."""
    ordered: list[Turn] = []
    for is_result, run in groupby(turns, lambda turn: turn.role == "tool"):
        group = list(run)
        ids = [call.id for call in ordered[-1].calls] if ordered else []
        if is_result and all(each.extras.get(_CALL_ID) in filter(None, ids) for each in group):
            group.sort(key=lambda each: ids.index(each.extras[_CALL_ID]))
        ordered += group
    return ordered


def _continues(earlier: Turn, turn: Turn) -> bool:
    """Whether the turn is a call that belongs to the answer before it."""
    if not (turn.calls and turn.calls[0].is_own_turn and earlier.role == "assistant"):
        return False
    # In ms-swift, the mark on the first of several calls holds for them all.
    is_marked_alike = earlier.is_learned == turn.is_learned or (earlier.calls and turn.is_learned)
    return not turn.parts and bool(is_marked_alike)


def _turns_of(message: Message, reader: PartReader) -> Iterator[Turn]:
    fields = message.fields
    role = _role(message.role, reader)
    if role == _CALL:
        role, content = "assistant", _call_as_turn(message.content, reader)
    else:
        content = reader.content(message.content, role, message.is_column)
    for result, call_id in content.tool_results:
        yield Turn("tool", tuple(reader.content(result, "tool").parts), extras={_CALL_ID: call_id})
    if content.tool_results and not content.parts:
        return
    is_plain = as_list(message.content.value) is None
    turn = Turn(role, tuple(content.parts), tuple(content.calls), is_plain_text=is_plain)
    if content.reasoning:
        turn = replace(turn, reasoning="".join(content.reasoning))
    if fields:
        turn = _with_its_keys(turn, fields, reader)
    if message.is_context or message.role == _IGNORED_ANSWER:
        turn = replace(turn, weight=0)
    if (turn.calls or turn.reasoning) and role != "assistant" and not reader.is_verbatim:
        raise RefusedError(f"a turn of the {role} has tool calls or reasoning, as only answers may")
    if not (turn.parts or turn.calls or turn.reasoning):
        _require_content(message, reader)
    yield turn


def _role(given: object, reader: PartReader) -> str:
    if reader.is_verbatim:  # the template is asked whether it shows the role
        return str(given)
    role = _ROLES.get(str(given).lower().replace("-", "_"))
    if role is None:
        raise RefusedError(
            f"the role {given!r:.60} is not known; use system, user, assistant or tool"
        )
    return role


def _require_content(message: Message, reader: PartReader) -> None:
    is_empty_list = isinstance(message.content.value, list)
    if is_filled(message.content.value) or (is_empty_list and reader.is_verbatim):
        return
    found = "an empty list" if is_empty_list else "null"
    raise RefusedError(
        f"the content of a turn of {message.role!r:.60} is {found}; give it a text, or remove it"
    )


def _call_as_turn(cell: Cell, reader: PartReader) -> Content:
    content, value = Content(), cell.value
    thought = _LEADING_THOUGHT.match(value) if isinstance(value, str) else None
    if thought is not None:
        content.parts.append(Text(thought[0]))
        value = thought.string[thought.end() :]
    calls = tools.calls_in(value, reader.is_padded)
    content.calls = [call._replace(is_own_turn=True) for call in calls]
    return content


def _with_its_keys(turn: Turn, fields: Fields, reader: PartReader) -> Turn:
    calls, reasoning = turn.calls, turn.reasoning
    for key in ("tool_calls", "function_call"):
        cell = fields.take(key)
        if cell is not None:
            calls += tuple(tools.calls_in(cell.value, reader.is_padded))
    thought = fields.take(*(_REASONING_KEYS[:1] if reader.is_verbatim else _REASONING_KEYS))
    if thought is not None:
        if not isinstance(thought.value, str):
            raise RefusedError(f"a message's {thought.key!r} must be text")
        reasoning = thought.value + (reasoning or "")
    own_media = columns.media_in(fields, reader)
    if own_media:
        turn = tags.with_own_media(turn, own_media)
    if fields and not reader.is_verbatim:
        (turn,) = settings.with_settings([turn], fields, {}, is_supervised=True)
    weight = _weight(fields)
    extras = {cell.key: cell.value for cell in fields.unread()}
    if not reader.is_verbatim:
        _refuse_meaningful_keys(fields)
    return replace(turn, calls=calls, reasoning=reasoning, weight=weight, extras=extras)


def _weight(fields: Fields) -> float:
    weight = 1.0
    for key in (*_WEIGHT_KEYS, *_TRAINED_KEYS):
        mark = fields.take(key)
        if mark is not None:
            weight *= weight_in(mark)
    masked = fields.take("masked")  # torchtune's
    if masked is not None and weight_in(masked):
        return 0
    return weight


def weight_in(mark: Cell) -> float:
    text = str(mark.value).lower()
    try:
        weight = _FLAGS[text] if text in _FLAGS else float(text)
    except ValueError:
        weight = math.nan
    if not weight >= 0:
        raise RefusedError(
            f"{mark.key!r} must be true, false or a number from 0, not {mark.value!r:.60}"
        )
    return weight


def _refuse_meaningful_keys(fields: Fields) -> None:
    """See Note [A closed reader]."""
    for cell in fields.unread():
        name = cell.name
        is_suspect = _MEANINGFUL.search(name) and name not in _HARMLESS_KEYS
        if is_suspect or columns.kind_held_by(cell.value) is not None:
            raise RefusedError(
                f"a message has the key {cell.key!r}, which is not known and may change what is "
                "learned; remove it, or use 'content', 'loss', 'tool_calls' or 'images'"
            )
