"""Reads a row as a trainer does, and then checks its boxes, answers and packs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from qwen_vl_safe._datasets.boxes import (
    boxes_in_objects,
    boxes_in_text,
    is_well_formed,
    may_hold_boxes,
)
from qwen_vl_safe._datasets.layouts import Layout, Reading
from qwen_vl_safe._datasets.records import Box, Chat, MediaTask, is_pack
from qwen_vl_safe._frameworks.rules import DOCUMENT, Trainer

# In preference data and in prompts for reinforcement learning, no answer follows the question.
_KEYS_OF_UNANSWERED = ("chosen", "prompt", "problem", "solution")
_ANSWERING_ROLES = ("assistant", "function_call", "tool_call", DOCUMENT)


class TurnText(NamedTuple):
    role: str
    text: str  # with a tag for each part
    images: int  # how many the conversation has had by its end


def reader_for(trainer: Trainer, path: Path, root: Path | None) -> Layout:
    read = partial(_with_remarks, trainer.layout(path, root))
    return partial(_unpacked, read) if trainer.reads_packs else read


def turn_texts(chat: Chat) -> Iterator[TurnText]:
    images = 0
    for message in chat.messages:
        text = message.get("content")
        if isinstance(text, list):
            text = "".join(map(_text_or_tag, text))
        text = text if isinstance(text, str) else ""
        images += text.count("<image>")
        yield TurnText(str(message.get("role")), text, images)


def _text_or_tag(part: Any) -> str:
    if not isinstance(part, Mapping):
        return str(part)
    return f"<{part.get('type')}>" if part.get("text") is None else str(part["text"])


def _with_remarks(layout: Layout, record: Any) -> Reading:
    reading = layout(record)
    if reading.chat is not None:
        chat, columns = reading.chat(), record if isinstance(record, Mapping) else {}
        reading.chat = lambda: chat
        turns = list(turn_texts(chat))
        reading.remarks += _remarks_on_answers(chat, turns, columns)
        if columns.get("objects") or any(may_hold_boxes(turn.text) for turn in turns):
            _attach_boxes(reading, turns, columns.get("objects"))
    return reading


def _remarks_on_answers(chat: Chat, turns: list[TurnText], columns: Mapping[str, Any]) -> list[str]:
    for turn, message in zip(turns, chat.messages, strict=True):
        if turn.role == "assistant" and not turn.text.strip() and not message.get("tool_calls"):
            return ["records with an empty answer"]
    is_answered = bool(turns) and turns[-1].role in _ANSWERING_ROLES
    if is_answered or any(columns.get(key) is not None for key in _KEYS_OF_UNANSWERED):
        return []
    return ["records that do not end with an answer"]


def _attach_boxes(reading: Reading, turns: list[TurnText], objects: Any) -> None:
    """Gives each image's task its boxes, so that they are judged once its size is known."""
    images = {
        position: task
        for position, task in enumerate(reading.tasks)
        if isinstance(task, MediaTask) and task.kind == "image" and task.counts
    }
    if not images:
        return
    # Text does not say which image a box is on, so it goes on the last one before the turn's end.
    found: list[tuple[int, Box]] = [
        (min(max(seen, 1), len(images)) - 1, box)
        for _, text, seen in turns
        for box in boxes_in_text(text)
    ]
    try:
        found += boxes_in_objects(objects) if objects else []
    except ValueError:
        reading.remarks.append("records whose objects are not in ms-swift's form")
    if not all(is_well_formed(box) for _, box in found):
        reading.remarks.append("records with a box that is not 2 or 4 numbers")
    for number, (position, task) in enumerate(images.items()):
        own = (number, number - len(images))  # ms-swift takes negative numbers too
        if boxes := [box for image, box in found if image in own and is_well_formed(box)]:
            reading.tasks[position] = task._replace(boxes=boxes)


def _unpacked(read: Layout, row: Any) -> Reading:
    """Reads a pack as one record, which is usable only if every entry in it is."""
    if not is_pack(row):
        return read(row)
    pack, chats = Reading(), []
    for position, reading in enumerate(map(read, row)):
        pack.tasks += (
            task._replace(address=(position, *task.address))
            if isinstance(task, MediaTask)
            else task
            for task in reading.tasks
        )
        pack.faults += (
            (kind, f"{why} (entry {position} of its pack)") for kind, why in reading.faults
        )
        pack.remarks += (each for each in reading.remarks if each not in pack.remarks)
        if reading.chat is not None:
            chats.append(reading.chat())
    if chats:
        pack.chat = lambda: chats[0]._replace(packed_with=chats[1:])
    return pack
