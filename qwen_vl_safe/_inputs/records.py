"""What a call was given, as conversations: messages as they are, and records by their layout."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qwen_vl_safe._datasets import layouts
from qwen_vl_safe._datasets.layouts import Roots
from qwen_vl_safe._datasets.records import Chat, is_pack
from qwen_vl_safe._request.parts import (
    as_batch,
    is_audio_part,
    is_given,
    is_sequence,
    kind_of,
    parts_of,
    source_in,
)
from qwen_vl_safe.errors import InvalidElementError, RequestError

Folder = str | os.PathLike[str]

_AUDIO_TAG = "<audio>"


def roots_for(root: Folder | None, *otherwise: Path) -> Roots:
    """Where relative paths are tried: in ``root``, or else in these folders and the current one."""
    if root is None:
        return Roots(*otherwise, Path.cwd(), backslashes=True)
    if not (isinstance(root, (str, os.PathLike)) and os.path.isdir(root)):
        raise RequestError(f"root must be a folder, not {root!r:.200}")
    return Roots(Path(root), backslashes=True)


def chats_in(given: Any, root: Folder | None) -> list[Chat]:
    """The chats in a conversation or a record, or in a list of either."""
    if isinstance(given, list) and given and all(isinstance(each, Chat) for each in given):
        return given
    if _is_record(given):
        given = [given]
    if is_sequence(given) and len(given) and all(map(_is_record, given)):
        roots = roots_for(root)
        return [_chat_of(record, roots, allow_stray_tags=True) for record in given]
    if isinstance(given, Mapping):
        raise RequestError(
            "conversations must be a list of messages, a record, or a list of either; "
            f"found {layouts.shape_of(given)}, and a record has {layouts.EXPECTED}"
        )
    batch = as_batch(given)[0]
    if root is not None:
        roots = roots_for(root)
        batch = [[_rooted(m, roots) for m in each] if is_sequence(each) else each for each in batch]
    return [Chat(messages, {}) for messages in batch]


def chats_of_row(row: Any, roots: Roots) -> list[Chat]:
    """The chats in a dataset's row, which may list several. It refuses what ``check`` refuses."""
    records = row if is_pack(row) else [row]
    return [_chat_of(each, roots, allow_stray_tags=False) for each in records]


def _is_record(value: Any) -> bool:
    if isinstance(value, Mapping):
        return layouts.is_record(value)
    # LLaVA's turns, which no chat template reads as they are.
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(t, Mapping) and "from" in t and "role" not in t for t in value)
    )


def _chat_of(record: Any, roots: Roots, allow_stray_tags: bool) -> Chat:
    """A record's chat. Its tags count as stray only if it has no column of media at all."""
    reading = layouts.interpret(record, roots)
    are_stray = allow_stray_tags and not layouts.has_media_column(record)
    for kind, detail in reading.faults:
        if not (kind == "tag_mismatch" and are_stray):
            raise InvalidElementError(f"the record cannot be used: {detail}")
    if reading.conversation is None:
        raise InvalidElementError(
            f"the record has no conversation, only {layouts.shape_of(record)}"
        )
    chat = reading.conversation()
    column = record.get("audios") if isinstance(record, Mapping) else None
    sources = [each for _, each in layouts.entries(column, ()) if is_given(each)]
    return chat._replace(messages=_with_audio(chat.messages, sources, roots))


def _with_audio(messages: list[dict[str, Any]], column: list[Any], roots: Roots) -> list[Any]:
    """Each ``<audio>`` tag, and each audio part without a source, takes the column's next entry."""
    slots: list[dict[str, Any]] = []

    def expanded(part: Any) -> Iterator[Any]:
        if is_audio_part(part) and not kind_of(part):
            copy = roots.task("audio", part, ()).part
            if source_in(part, "audio") is None:
                slots.append(copy)
            yield copy
        elif column and _AUDIO_TAG in layouts.text_of(part):
            for position, text in enumerate(layouts.text_of(part).split(_AUDIO_TAG)):
                if position:
                    slots.append({"type": "audio"})
                    yield slots[-1]
                yield {"type": "text", "text": text}
        else:
            yield part

    filled = []
    for message in messages:
        parts = parts_of(message) or [message["content"]]
        content = [each for part in parts for each in expanded(part)]
        is_text = len(content) == 1 and isinstance(content[0], str)
        filled.append(message if is_text else {**message, "content": content})
    if len(slots) != len(column):
        raise InvalidElementError(
            f"the record cannot be used: {len(slots)} {_AUDIO_TAG} tags for {len(column)} audios"
        )
    for slot, source in zip(slots, column, strict=True):
        slot["audio"] = roots.resolve(source)
    return filled


def _rooted(message: Any, roots: Roots) -> Any:
    if not (isinstance(message, Mapping) and (parts := parts_of(message))):
        return message
    content = []
    for part in parts:
        kind = kind_of(part) or ("audio" if is_audio_part(part) else None)
        content.append(part if kind is None else roots.task(kind, part, ()).part)
    return {**message, "content": content}
