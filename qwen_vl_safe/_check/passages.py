"""A record's text for showing, turn by turn, in spans that are learned or not."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from qwen_vl_safe._check.counting import Counted
from qwen_vl_safe._check.reading import ANSWERING_ROLES, turn_texts
from qwen_vl_safe._datasets.tasks import Chat, Measure
from qwen_vl_safe._inputs.messages import messages_of, with_objects_filled
from qwen_vl_safe._models.family import Family
from qwen_vl_safe._models.model import Model
from qwen_vl_safe._records.boxes import has_object_tags, in_model_units
from qwen_vl_safe._records.record import Record


class Span(NamedTuple):
    text: str
    is_learned: bool = False


class Passage(NamedTuple):
    role: str  # empty if the text is the template's, which names the role itself
    spans: list[Span]


def turn_passages(
    chat: Chat, records: Sequence[Record], measures: Sequence[Measure], family: Family
) -> list[Passage]:
    """The turns as the record has them, for when there is no processor to render them."""
    chats, passages = [chat, *chat.packed_with], []
    images = [each for each in measures if each.kind == "image"]
    for number, each in enumerate(chats):
        learned = [message.get("role") in ANSWERING_ROLES for message in each.messages]
        if len(records) == len(chats):
            record = records[number]
            learned = [turn.is_learned for turn in record.turns]
            each = each._replace(messages=messages_of(_with_boxes(record, images, family)))
            del images[: sum(medium.kind == "image" for medium in record.media)]
        if each.keywords.get("tools"):
            passages.append(Passage("tools", [Span(_as_json(each.keywords["tools"]))]))
        for (role, text), is_learned in zip(_texts(each), learned, strict=True):
            passages.append(Passage(role, [Span(text, is_learned)]))
    return passages


def _with_boxes(record: Record, images: Sequence[Measure], family: Family) -> Record:
    """Its ``objects`` in place of their tags, if all of its images have loaded."""
    is_whole = len(images) >= sum(medium.kind == "image" for medium in record.media)
    if record.objects is None or not has_object_tags(record.turns) or not is_whole:
        return record
    numbers = []
    for box in record.objects.boxes:
        frame = images[box.image].frame
        if frame is None:
            return record
        numbers.append(in_model_units(box, frame))
    return with_objects_filled(record, numbers, family.markup)


def _texts(chat: Chat) -> Iterator[tuple[str, str]]:
    for turn, message in zip(turn_texts(chat), chat.messages, strict=True):
        calls = message.get("tool_calls")
        pieces = [message.get("reasoning_content"), turn.text, calls and _as_json(calls)]
        yield turn.role, "\n".join(str(piece) for piece in pieces if piece)


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def prompt_passages(counted: Counted, model: Model) -> list[Passage]:
    """The text as the template writes it. A trainer's own labels are not known."""
    spans = [Span(counted.prompt)]
    if counted.labelled is not None:
        spans = []
        for is_learned, run in groupby(counted.labelled, lambda token: token[1]):
            ids = [token for token, _ in run]
            text = model.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            spans.append(Span(text, is_learned))
    start, turns = model.family.markup.turn_start, [list[Span]()]
    for span in spans:
        first, *others = span.text.split(start)
        if first:
            turns[-1].append(span._replace(text=first))
        turns += ([span._replace(text=start + text)] for text in others)
    return [Passage("", turn) for turn in turns if turn]
