"""From one record, in any of the known layouts, to the media that training would load."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from qwen_vl_safe._request.parts import Kind, kind_of, parts_of, source_in
from qwen_vl_safe._sources.forms import is_inline, is_remote
from qwen_vl_safe.check.findings import MediaTask

_TURN_KEYS = ("messages", "conversations", "conversation", "prompt", "problem")
_COLUMNS: dict[Kind, tuple[str, ...]] = {"image": ("images", "image"), "video": ("videos", "video")}
_FRAMES_KEY = "video_frames"
_MEDIA_KEYS = (*_COLUMNS["image"], *_COLUMNS["video"], _FRAMES_KEY)
EXPECTED = (
    f"a conversation under one of {list(_TURN_KEYS)}, or media under one of {list(_MEDIA_KEYS)}"
)

Fault = tuple[str, str]


def interpret(record: Any, roots: tuple[str, ...]) -> tuple[list[MediaTask], list[Fault]]:
    if isinstance(record, list) and all(map(_is_turn, record)):
        record = {"messages": record}
    if not isinstance(record, Mapping) or not {*_TURN_KEYS, *_MEDIA_KEYS} & set(record):
        return [], [("unknown_layout", f"found {shape_of(record)}; expected {EXPECTED}")]
    turns = _turns(record)
    if turns is not None and not all(isinstance(turn, Mapping) for turn in turns):
        return [], [("malformed_record", "the conversation is not a list of messages")]
    in_columns = list(_column_media(record))
    in_parts, slots = [], dict.fromkeys(_COLUMNS, 0)
    for part in _parts(turns or []):
        if (kind := kind_of(part)) is None:
            text = part.get("text") if isinstance(part, Mapping) else part
            for name in slots:
                slots[name] += text.count(f"<{name}>") if isinstance(text, str) else 0
        elif in_columns and source_in(part, kind) is None:
            slots[kind] += 1  # a bare part stands for the next entry of a column, as a tag does
        else:
            in_parts.append(MediaTask(kind, dict(part)))
    faults = []
    # Beside parts that carry their own media, a tag is only text.
    if turns is not None and (in_columns or not in_parts):
        for name, tags in slots.items():
            if tags != (given := sum(task.kind == name for task in in_columns)):
                faults.append(("tag_mismatch", f"{tags} <{name}> tags for {given} {name}s"))
    return [_rooted_task(task, roots) for task in in_parts + in_columns], faults


def shape_of(record: Any) -> str:
    return (
        f"the keys {list(record)}" if isinstance(record, Mapping) else f"a {type(record).__name__}"
    )


def _is_turn(entry: Any) -> bool:
    return isinstance(entry, Mapping) and bool({"role", "content", "from", "value"} & set(entry))


def _turns(record: Mapping[str, Any]) -> list[Any] | None:
    turns = next((record[key] for key in _TURN_KEYS if record.get(key) is not None), None)
    if isinstance(turns, str):
        return _stored_as_json(turns) or [{"content": turns}]
    return turns if turns is None or isinstance(turns, list) else [turns]


def _stored_as_json(text: str) -> list[Any] | None:
    try:
        turns: list[Any] | None = json.loads(text) if text.startswith("[{") else None
    except ValueError:  # then it is a prompt that happens to start that way
        return None
    return turns


def _parts(turns: list[Any]) -> Iterator[Any]:
    for turn in turns:
        content = turn.get("value") if turn.get("content") is None else turn["content"]
        yield from ([content] if isinstance(content, str) else parts_of({"content": content}))


def _column_media(record: Mapping[str, Any]) -> Iterator[MediaTask]:
    frames = record.get(_FRAMES_KEY)
    has_frames = frames is not None and (bool(frames) or not any(map(record.get, _MEDIA_KEYS)))
    for kind, keys in _COLUMNS.items():
        value = next((record[key] for key in keys if record.get(key)), None)
        if kind == "video" and has_frames:
            value = [frames]
        for entry in value if isinstance(value, list) else [] if value is None else [value]:
            is_part = isinstance(entry, Mapping) and kind_of(entry) == kind
            yield MediaTask(kind, dict(entry) if is_part else {kind: entry})


def _rooted_task(task: MediaTask, roots: tuple[str, ...]) -> MediaTask:
    source = source_in(task.part, task.kind)
    return (
        task
        if source is None
        else MediaTask(task.kind, {**task.part, task.kind: _rooted(source, roots)})
    )


def _rooted(source: Any, roots: tuple[str, ...]) -> Any:
    if isinstance(source, list):
        return [_rooted(frame, roots) for frame in source]
    if isinstance(source, Mapping):
        named = () if source.get("bytes") is not None else ("path", "url")
        return {
            key: _rooted(value, roots) if key in named else value for key, value in source.items()
        }
    if not isinstance(source, str) or not source or is_remote(source) or is_inline(source):
        return source
    if source.startswith("file:///"):
        return source
    name = source.removeprefix("file://")
    spellings = dict.fromkeys((name.replace("\\", "/"), name))
    paths = list(dict.fromkeys(os.path.join(root, each) for root in roots for each in spellings))
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])
