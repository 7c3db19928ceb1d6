"""What a call was given, as conversations: messages as they are, and records by their layout."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qwen_vl_safe._datasets import layouts
from qwen_vl_safe._datasets.layouts import Roots
from qwen_vl_safe._datasets.records import AudioTask, Chat, is_pack
from qwen_vl_safe._request.parts import as_batch, is_sequence, kind_of, parts_of
from qwen_vl_safe.errors import InvalidElementError, RequestError

Folder = str | os.PathLike[str]


def roots_for(root: Folder | None, *otherwise: Path) -> Roots:
    """Without ``root``, relative paths are tried in these folders and then in the current one."""
    if root is None:
        return Roots(*otherwise, Path.cwd(), backslashes=True)
    if not (isinstance(root, (str, os.PathLike)) and os.path.isdir(root)):
        raise RequestError(f"root must be a folder, not {root!r:.200}")
    return Roots(Path(root), backslashes=True)


def chats_in(given: Any, root: Folder | None) -> list[Chat]:
    """From a conversation or a record, or a list of either."""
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
    """A dataset's row is refused for all that ``check`` refuses. It may list several records."""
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
    """Tags are stray in a record that has no column of media at all, not even an empty one."""
    reading = layouts.interpret(record, roots)
    are_stray = allow_stray_tags and not layouts.has_media_column(record)
    for kind, detail in reading.faults:
        if not (kind == "tag_mismatch" and are_stray):
            raise InvalidElementError(f"the record cannot be used: {detail}")
    if reading.conversation is None:
        raise InvalidElementError(
            f"the record has no conversation, only {layouts.shape_of(record)}"
        )
    if any(isinstance(task, AudioTask) for task in reading.tasks):
        raise InvalidElementError("the record has audio, and only images and video are loaded")
    return reading.conversation()


def _rooted(message: Any, roots: Roots) -> Any:
    if not (isinstance(message, Mapping) and (parts := parts_of(message))):
        return message
    content = [roots.task(kind, p, ()).part if (kind := kind_of(p)) else p for p in parts]
    return {**message, "content": content}
