"""Reads a row as a trainer does, and remarks on its answers and boxes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._datasets.parquet import ParquetFile
from qwen_vl_safe._datasets.sources import Shard
from qwen_vl_safe._datasets.tables import open_table
from qwen_vl_safe._datasets.tasks import Chat, MediaTask
from qwen_vl_safe._frameworks.interpretation import Interpretation, Interpreter, as_we_read
from qwen_vl_safe._frameworks.rules import DOCUMENT, Trainer
from qwen_vl_safe._records.boxes import boxes_in_texts, is_well_formed, read_objects
from qwen_vl_safe._records.cells import copied
from qwen_vl_safe._records.reader import Convert, is_pack
from qwen_vl_safe._records.record import Purpose, RefusedError
from qwen_vl_safe.errors import MediaError, RequestError, is_machine_fault

# In preference data and in prompts for reinforcement learning, no answer follows the question.
_KEYS_OF_UNANSWERED = ("chosen", "prompt", "problem", "solution")
ANSWERING_ROLES = ("assistant", "function_call", "tool_call", DOCUMENT)
NOT_TRAINED_ON = {
    purpose: f"{purpose.value}, which ChatDataset does not train on"
    for purpose in Purpose
    if purpose is not Purpose.SUPERVISED
}


class TurnText(NamedTuple):
    role: str
    text: str  # with a tag for each part
    images: int  # how many the conversation has had by its end


def reader_for(settings: CheckSettings, shard: Shard) -> Interpreter:
    if settings.trainer.name is not None:
        return _trainers_reader(settings.trainer, shard)
    own = partial(
        as_we_read,
        reader=replace(shard.reader, convert=None),
        is_padded=isinstance(open_table(shard.path), ParquetFile),
        defaults=settings.defaults,
        hears_videos=settings.hears_videos,
    )
    read = partial(_with_remarks, own)
    if shard.reader.convert is None:
        return read
    return partial(_converted, read, shard.reader.convert)


def _trainers_reader(trainer: Trainer, shard: Shard) -> Interpreter:
    source = shard.source
    if shard.reader.convert is not None:
        raise RequestError(
            f"{trainer.title} reads the rows as they are, and would not convert them"
        )
    if source.defaults:
        keys = ", ".join(source.defaults)
        raise RequestError(f"{trainer.title} would not apply the {keys} of {source.name}")
    root = None if source.root is None else Path(source.root).absolute()
    if root is not None and not root.is_dir():
        raise RequestError(f"for {trainer.title}, the root must be a folder on this machine")
    read = partial(_with_remarks, trainer.interpreter(shard.path, root))
    return partial(_unpacked, read) if trainer.reads_packs else read


def _converted(read: Interpreter, convert: Convert, row: object) -> Interpretation:
    """A ``MediaError`` is the user's verdict on the record. Any other error is a bug of theirs."""
    try:
        converted = convert(copied(row))
    except MediaError as error:
        if is_machine_fault(error):
            raise
        return Interpretation(faults=[(type(error).__name__, str(error))])
    return read(converted)


def turn_texts(chat: Chat) -> Iterator[TurnText]:
    images = 0
    for message in chat.messages:
        text = message.get("content")
        if isinstance(text, list):
            text = "".join(map(_text_or_tag, text))
        text = text if isinstance(text, str) else ""
        images += text.count("<image>")
        yield TurnText(str(message.get("role")), text, images)


def _text_or_tag(part: object) -> str:
    if not isinstance(part, Mapping):
        return str(part)
    return f"<{part.get('type')}>" if part.get("text") is None else str(part["text"])


def _with_remarks(interpret: Interpreter, row: object) -> Interpretation:
    found = interpret(row)
    if found.chat is None:
        return found
    columns = row if isinstance(row, Mapping) else {}
    remarks = list(_remarks_on_purpose(found))
    is_unanswered = any(columns.get(key) is not None for key in _KEYS_OF_UNANSWERED)
    for chat in (found.chat, *found.chat.packed_with):
        turns = list(turn_texts(chat))
        remarks += _remarks_on_answers(chat, turns, is_unanswered)
    if not found.chat.packed_with:
        remarks += _attach_boxes(found, turns, columns.get("objects"))
    found.remarks += dict.fromkeys(remarks)
    return found


def _remarks_on_purpose(found: Interpretation) -> Iterator[str]:
    for record in found.records:
        if record.purpose in NOT_TRAINED_ON:
            yield NOT_TRAINED_ON[record.purpose]
        elif any(turn.is_learned and turn.weight != 1 for turn in record.turns):
            yield "records with a weight other than 0 or 1, which counts as 1"


def _remarks_on_answers(chat: Chat, turns: list[TurnText], is_unanswered: bool) -> Iterator[str]:
    for turn, message in zip(turns, chat.messages, strict=True):
        if turn.role == "assistant" and not turn.text.strip() and not message.get("tool_calls"):
            yield "records with an empty answer"
            return
    if not (is_unanswered or (turns and turns[-1].role in ANSWERING_ROLES)):
        yield "records that do not end with an answer"


def _attach_boxes(found: Interpretation, turns: Iterable[TurnText], objects: object) -> list[str]:
    """Gives each image's task its boxes, to be judged once its size is known. Returns remarks."""
    images = {
        position: task
        for position, task in enumerate(found.tasks)
        if isinstance(task, MediaTask) and task.kind == "image" and task.counts
    }
    if not images:
        return []
    boxes = list(boxes_in_texts((text, min(seen, len(images))) for _, text, seen in turns))
    remarks = []
    if objects:
        try:
            boxes += read_objects(objects, len(images)).boxes
        except RefusedError:
            remarks.append("records whose objects are not in ms-swift's form")
    if not all(map(is_well_formed, boxes)):
        remarks.append("records with a box that is not 2 or 4 numbers")
    if found.records:  # our own reader has attached them
        return remarks
    for number, (position, task) in enumerate(images.items()):
        own = [box for box in boxes if box.image == number and is_well_formed(box)]
        found.tasks[position] = task._replace(boxes=own)
    return remarks


def _unpacked(read: Interpreter, row: object) -> Interpretation:
    """Reads a pack as one record, which is usable only if every entry in it is."""
    if not (isinstance(row, list) and is_pack(row)):
        return read(row)
    pack, chats = Interpretation(), []
    for position, found in enumerate(map(read, row)):
        for task in found.tasks:
            if isinstance(task, MediaTask):
                task = task._replace(address=(position, *task.address))
            pack.tasks.append(task)
        pack.faults += ((k, f"{why} (entry {position} of its pack)") for k, why in found.faults)
        pack.remarks += (each for each in found.remarks if each not in pack.remarks)
        if found.chat is not None:
            chats.append(found.chat)
    if chats:
        pack.chat = chats[0]._replace(packed_with=chats[1:])
    return pack
