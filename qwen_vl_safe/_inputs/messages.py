"""A record, written as the messages that a chat template takes."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from qwen_vl_safe._models.family import Markup
from qwen_vl_safe._records.boxes import BOX_TAG, NAME_TAG
from qwen_vl_safe._records.cells import json_text
from qwen_vl_safe._records.record import Medium, Part, Record, Text, ToolCall, Turn

Message = dict[str, object]

_OBJECT_TAG = re.compile(f"{NAME_TAG}|{BOX_TAG}")
_BOX_IN_JSON = re.compile(rf'"\s*:\s*{BOX_TAG}')


def messages_of(record: Record, shown: Collection[tuple[int, int]] | None = None) -> list[Message]:
    """``shown`` has the numbers of the turn and part of each medium that has a place in the text.

    None stands for all of them.
    """
    messages = []
    for position, turn in enumerate(record.turns):
        parts = [
            part
            for index, part in enumerate(turn.parts)
            if isinstance(part, Text) or shown is None or (position, index) in shown
        ]
        message: Message = {**turn.extras, "role": turn.role, "content": turn.text}
        is_list = record.is_verbatim and not turn.is_plain_text
        if is_list or any(isinstance(part, Medium) for part in parts):
            message["content"] = [_content_part(part) for part in parts]
        if turn.calls:
            message["tool_calls"] = [_tool_call(call) for call in turn.calls]
        if turn.reasoning is not None:
            message["reasoning_content"] = turn.reasoning
        messages.append(message)
    return messages


def _content_part(part: Part) -> dict[str, str]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": part.kind, part.kind: ""}


def _tool_call(call: ToolCall) -> dict[str, object]:
    function = {"name": call.name, "arguments": call.arguments}
    if call.id is None:
        return {"type": "function", "function": function}
    return {"id": call.id, "type": "function", "function": function}


def with_objects_filled(record: Record, boxes: Sequence[list[int]], markup: Markup) -> Record:
    """Writes the names and ``boxes`` of its ``objects`` in place of their tags, as ms-swift does.

    Markers inside JSON would spoil it, so there the values are written plainly.
    """
    assert record.objects is not None
    is_json = any(_BOX_IN_JSON.search(turn.text) for turn in record.turns)
    if is_json or os.environ.get("QWENVL_BBOX_FORMAT", "legacy") != "legacy":
        names, corners = record.objects.names, [str(box) for box in boxes]
    else:
        names = [markup.object_name.format(name) for name in record.objects.names]
        corners = [markup.box.format(corners_in_text(box)) for box in boxes]
    waiting = {NAME_TAG: iter(names), BOX_TAG: iter(corners)}

    def filled(part: Part) -> Part:
        if isinstance(part, Medium):
            return part
        return Text(_OBJECT_TAG.sub(lambda tag: next(waiting[tag[0]], tag[0]), part.text))

    turns = [replace(turn, parts=tuple(map(filled, turn.parts))) for turn in record.turns]
    return replace(record, turns=tuple(turns))


def corners_in_text(box: Sequence[float]) -> str:
    return ",".join(f"({x},{y})" for x, y in zip(box[::2], box[1::2], strict=True))


def with_markup_written(
    messages: list[Message], record: Record, names: Collection[str], markup: Markup
) -> list[Message]:
    """Writes into the text what the template would leave out. It reads only these ``names``.

    A record's reasoning, and a tool call that is a turn of its own, are text that the record says
    is to be learned. The trainers that define those forms write them like this too.
    """
    calls = [call for turn in record.turns for call in turn.calls]
    writes_calls = "tool_calls" not in names and any(call.is_own_turn for call in calls)
    writes_reasoning = "reasoning_content" not in names and not record.is_verbatim
    if not (writes_calls or (writes_reasoning and any(turn.reasoning for turn in record.turns))):
        return messages
    written: list[Message] = []
    for position, (message, turn) in enumerate(zip(messages, record.turns, strict=True)):
        message, before, after = dict(message), "", ""
        if writes_reasoning and message.pop("reasoning_content", None):
            before = markup.reasoning.format(str(turn.reasoning).strip())
            if turn.calls and not (turn.text or writes_calls):  # the template adds a line break
                before = before.removesuffix("\n")
        if writes_calls and message.pop("tool_calls", None):
            after = "\n" * bool(turn.text) + "\n".join(_written_calls(turn, markup))
        if writes_calls and turn.role == "tool":
            message["role"] = "user"
            before, after = markup.tool_result.split("{}")
        parts = [_content_part(Text(before)), *_parts_in(message), _content_part(Text(after))]
        if writes_calls and turn.role == "tool" == record.turns[position - 1].role and written:
            parts = [*_parts_in(written.pop()), _content_part(Text("\n")), *parts]
        written.append({**message, "content": parts})
    return written


def _written_calls(turn: Turn, markup: Markup) -> Iterator[str]:
    for call in turn.calls:
        name, arguments = json.dumps(call.name, ensure_ascii=False), json_text(call.arguments, "")
        yield markup.tool_call.format(f'{{"name": {name}, "arguments": {arguments}}}')


def _parts_in(message: Message) -> list[object]:
    content = message["content"]
    return content if isinstance(content, list) else [_content_part(Text(str(content)))]
