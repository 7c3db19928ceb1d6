"""From one record, in any of the known layouts, to the media that training would load."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qwen_vl_safe._datasets.records import Address, AudioTask, Chat, Fault, MediaTask
from qwen_vl_safe._request.kinds import VISION_KINDS, Kind
from qwen_vl_safe._request.parts import (
    holds_media,
    is_audio_part,
    is_given,
    is_pair,
    is_sequence,
    kind_of,
    source_in,
)
from qwen_vl_safe._sources.names import is_inline, is_remote

_TURN_KEYS = ("messages", "conversations", "conversation", "prompt", "problem", "query")
_ANSWER_KEYS = {"prompt": "completion", "query": "response"}
_FRAMES_KEY = "video_frames"
_MEDIA_KEYS = (
    *(column for facts in VISION_KINDS.values() for column in facts.columns),
    _FRAMES_KEY,
)
_KNOWN_KEYS = frozenset((*_TURN_KEYS, *_MEDIA_KEYS, "audios"))
_LLAVA_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
TAGS = re.compile(f"<({'|'.join(VISION_KINDS)})>")
EXPECTED = (
    f"a conversation under one of {list(_TURN_KEYS)}, or media under one of {list(_MEDIA_KEYS)}"
)


class Roots:
    """Folders to try in order. ``backslashes`` count as slashes, which no trainer allows."""

    def __init__(self, *folders: Path | str | None, backslashes: bool = False) -> None:
        self._folders = [str(Path(each).absolute()) for each in folders if each is not None]
        self._backslashes = backslashes

    def task(self, kind: Kind, part: Mapping[str, Any], address: Address) -> MediaTask:
        source = source_in(part, kind)
        rooted: dict[str, Any] = {} if source is None else {kind: self.resolve(source)}
        return MediaTask(kind, {**part, **rooted}, address)

    def resolve(self, source: Any) -> Any:
        if is_sequence(source) and not is_pair(source):
            return [self.resolve(frame) for frame in source]
        if isinstance(source, os.PathLike):
            source = os.fsdecode(source)
        if isinstance(source, Mapping):
            named = () if source.get("bytes") is not None else ("path", "url")
            return {k: self.resolve(value) if k in named else value for k, value in source.items()}
        if not isinstance(source, str) or not source or is_remote(source) or is_inline(source):
            return source
        if source.startswith("file:///"):
            return source
        name = source.removeprefix("file://")
        names = dict.fromkeys((name.replace("\\", "/"), name)) if self._backslashes else [name]
        paths = list(dict.fromkeys(os.path.join(r, each) for r in self._folders for each in names))
        return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])


@dataclass
class Reading:
    """What a layout makes of a record."""

    tasks: list[MediaTask | AudioTask] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    chat: Callable[[], Chat] | None = None  # built on demand, with empty slots for the media
    conversation: Callable[[], Chat] | None = None  # the same, with the media in its parts

    def count(self, kind: Kind) -> int:
        return sum(isinstance(t, MediaTask) and t.kind == kind and t.counts for t in self.tasks)

    def require_tags(self, name: str, tags: int, given: int) -> None:
        if tags != given:
            self.faults.append(("tag_mismatch", f"{tags} <{name}> tags for {given} {name}s"))


Layout = Callable[[Any], Reading]


def is_record(value: Mapping[str, Any]) -> bool:
    """Whether a dict is a whole record, and not a single message."""
    has_turns = any(key in value for key in _TURN_KEYS) and "role" not in value
    return has_turns or (has_media_column(value) and not _is_turn(value))


def has_media_column(record: Any) -> bool:
    return isinstance(record, Mapping) and any(key in record for key in _MEDIA_KEYS)


def interpret(record: Any, roots: Roots) -> Reading:
    is_bare = isinstance(record, list) and all(map(_is_turn, record))
    if is_bare:
        record = {"messages": record}
    if not isinstance(record, Mapping) or _KNOWN_KEYS.isdisjoint(record):
        return unknown_layout(record, EXPECTED)
    found = _turns(record, is_bare)
    turns = [turn for _, turn in found or []]
    if not all(isinstance(turn, Mapping) for turn in turns):
        return Reading(faults=[("malformed_record", "the conversation is not a list of messages")])
    in_columns = list(_column_media(record, roots))
    reading, sounds = Reading(), list[AudioTask]()
    # A tag stands for the next entry of a column. So does a bare part, which may have keys for it.
    slots: dict[str, list[Mapping[str, Any]]] = {kind: [] for kind in VISION_KINDS}
    for address, part in (each for at, turn in found or [] for each in _parts(turn, at)):
        if (kind := kind_of(part)) is None:
            if is_audio_part(part) and source_in(part, "audio") is not None:
                sounds.append(AudioTask(roots.task("audio", part, address).part))
            if not isinstance(part, str) and holds_media(part):
                detail = "an image or video is inside another part, where no chat template sees it"
                reading.faults.append(("malformed_record", detail))
            for name in TAGS.findall(text_of(part)):
                slots[name].append({})
        elif (task := part_task(part, kind, address, roots)).address or not in_columns:
            reading.tasks.append(task)
        else:
            slots[kind].append({key: value for key, value in part.items() if value is not None})
    # Beside parts that carry their own media, a tag is only text.
    has_tags = bool(in_columns) or not reading.tasks
    if found is not None:
        for name, tags in slots.items() if has_tags else ():
            reading.require_tags(name, len(tags), sum(task.kind == name for task in in_columns))
        keys = {name: iter(each) for name, each in slots.items()}
        in_columns = [t._replace(part={**next(keys[t.kind], {}), **t.part}) for t in in_columns]
        reading.chat = lambda: _chat(record, turns, has_tags, _empty_slot)
        reading.conversation = lambda: _chat(
            record, turns, bool(in_columns), _slot_filler(in_columns, roots)
        )
    sounds += audios(record, "audios", roots)
    reading.tasks += [*in_columns, *rejected_media(record, roots), *sounds]
    return reading


def unknown_layout(record: Any, expected: str) -> Reading:
    return Reading(faults=[("unknown_layout", f"found {shape_of(record)}; expected {expected}")])


def shape_of(record: Any) -> str:
    return (
        f"the keys {list(record)}" if isinstance(record, Mapping) else f"a {type(record).__name__}"
    )


def entries(value: Any, address: Address) -> list[tuple[Address, Any]]:
    """A list's entries, a lone value as one, or none for None; each with its address."""
    if is_sequence(value) and not is_pair(value):
        return [((*address, index), entry) for index, entry in enumerate(value)]
    return [] if value is None else [(address, value)]


def column(record: Mapping[str, Any], key: str, kind: Kind, roots: Roots) -> Iterator[MediaTask]:
    for address, entry in entries(record[key] if _has_entries(record, key) else None, (key,)):
        if isinstance(entry, Mapping) and kind_of(entry) == kind:
            yield part_task(entry, kind, address, roots)
        else:
            yield roots.task(kind, {kind: entry}, address)


def _has_entries(record: Mapping[str, Any], key: str) -> bool:
    value = record.get(key)
    return is_given(value) and (hasattr(value, "shape") or bool(value))


def rejected_media(record: Mapping[str, Any], roots: Roots) -> Iterator[MediaTask]:
    for kind in VISION_KINDS:
        for task in column(record, f"rejected_{kind}s", kind, roots):
            yield task._replace(counts=False)


def audios(record: Mapping[str, Any], key: str, roots: Roots) -> list[AudioTask]:
    """The record's audio files. Samples that the record holds itself need no check."""
    sources = (source for _, source in entries(record.get(key), ()))
    named = (s for s in sources if isinstance(s, str) or (isinstance(s, Mapping) and s.get("path")))
    return [AudioTask({"audio": roots.resolve(source)}) for source in named]


def part_task(part: Mapping[str, Any], kind: Kind, address: Address, roots: Roots) -> MediaTask:
    """The task for one content part. The task's address is empty if the part has no source."""
    if (source := source_in(part, kind)) is not None:
        key = [key for key, value in part.items() if value is source][:1]
        return roots.task(kind, part, (*address, *key))
    if part.get("value") is not None:  # LLaMA-Factory's v1
        return roots.task(kind, {**part, kind: part["value"]}, (*address, "value"))
    if isinstance(block := part.get("source"), Mapping):  # Anthropic's
        data = block.get("data") and f"data:{block.get('media_type')};base64,{block['data']}"
        return roots.task(kind, {kind: data or block.get("url")}, (*address, "source"))
    return MediaTask(kind, dict(part))


def template_keywords(record: Mapping[str, Any]) -> dict[str, Any]:
    tools, given = record.get("tools"), record.get("chat_template_kwargs")
    tools = _stored_as_json(tools) if isinstance(tools, str) else tools
    # A record must not bring a template of its own.
    switches = {**given, "chat_template": None} if isinstance(given, Mapping) else None
    return {"tools": tools or None, "chat_template_kwargs": switches}


def _is_turn(entry: Any) -> bool:
    return isinstance(entry, Mapping) and bool({"role", "content", "from", "value"} & set(entry))


def _turns(record: Mapping[str, Any], is_bare: bool) -> list[tuple[Address, Any]] | None:
    given = [key for key in _TURN_KEYS if record.get(key) is not None]
    # A CSV file has an empty string where a row lacks a column.
    key = next((key for key in given if is_given(record[key])), given[0] if given else None)
    if key is None:
        return None
    turns = record[key]
    if key == "query" and isinstance(turns, str):
        turns = _missing_tags(record, turns) + turns
    if isinstance(turns, str):
        turns = _stored_as_json(turns) or [{"role": "user", "content": turns}]
    found = entries(turns, () if is_bare else (key,))
    answer = record.get(_ANSWER_KEYS[key]) if key in _ANSWER_KEYS else None
    if isinstance(answer, str) and answer:
        answer = [{"role": "assistant", "content": answer}]
    if isinstance(answer, list):
        found += entries(answer, (_ANSWER_KEYS[key],))
    has_system = any(isinstance(turn, Mapping) and _role(turn) == "system" for _, turn in found)
    if isinstance(system := record.get("system"), str) and system and not has_system:
        found.insert(0, (("system",), {"role": "system", "content": system}))
    return found


def _missing_tags(record: Mapping[str, Any], query: str) -> str:
    """The tags to put in front for media that has none, as ms-swift does in this layout."""
    kinds = [task.kind for task in _column_media(record, Roots("."))]
    return "".join(
        f"<{kind}>" * (kinds.count(kind) - query.count(f"<{kind}>")) for kind in VISION_KINDS
    )


def _stored_as_json(text: str) -> list[Any] | None:
    try:
        turns: list[Any] | None = json.loads(text) if text.startswith("[{") else None
    except (ValueError, RecursionError):  # then it is a prompt that happens to start that way
        return None
    return turns


def _parts(turn: Mapping[str, Any], address: Address) -> list[tuple[Address, Any]]:
    key = "value" if turn.get("content") is None else "content"
    return entries(turn.get(key), (*address, key))


def text_of(part: Any) -> str:
    text = (part.get("text") or part.get("value")) if isinstance(part, Mapping) else part
    return text if isinstance(text, str) else ""


def _role(turn: Mapping[str, Any]) -> Any:
    return turn.get("role") or _LLAVA_ROLES.get(str(turn.get("from")), turn.get("from"))


# Gives what takes the place of a part that is not text, or None to leave it out.
_Slot = Callable[[Mapping[str, Any]], dict[str, Any] | None]


def _empty_slot(part: Mapping[str, Any]) -> dict[str, Any] | None:
    return {"type": kind, kind: ""} if (kind := kind_of(part)) else None


def _slot_filler(in_columns: list[MediaTask], roots: Roots) -> _Slot:
    waiting = {
        kind: iter([task for task in in_columns if task.kind == kind]) for kind in VISION_KINDS
    }

    def fill(part: Mapping[str, Any]) -> dict[str, Any]:
        if (kind := kind_of(part)) is None:
            return dict(part)
        task = part_task(part, kind, ("content",), roots)
        return {**(task if task.address else next(waiting[kind], task)).part, "type": kind}

    return fill


def _chat(record: Mapping[str, Any], turns: list[Any], has_tags: bool, slot: _Slot) -> Chat:
    return Chat([_message(turn, has_tags, slot) for turn in turns], template_keywords(record))


def _message(turn: Mapping[str, Any], has_tags: bool, slot: _Slot) -> dict[str, Any]:
    """A turn as chat templates take it."""
    parts: list[dict[str, Any] | None] = []
    for _, part in _parts(turn, ()):
        if kind_of(part) is not None or is_audio_part(part):
            parts.append(slot(part))
            continue
        pieces = TAGS.split(text_of(part)) if has_tags else [text_of(part)]
        for position, piece in enumerate(pieces):
            if position % 2 == 1:
                parts.append(slot({"type": piece}))
            elif piece or len(pieces) == 1:  # an empty one beside a tag would shift parts' numbers
                parts.append({"type": "text", "text": piece})
    content = [part for part in parts if part is not None]
    others = {key: value for key, value in turn.items() if value is not None}
    is_text = all(part.get("type") == "text" for part in content)
    return {
        **others,
        "role": _role(turn),
        "content": "".join(map(text_of, content)) if is_text else content,
    }


def _column_media(record: Mapping[str, Any], roots: Roots) -> Iterator[MediaTask]:
    filled = [key for key in _MEDIA_KEYS if _has_entries(record, key)]
    frames = record.get(_FRAMES_KEY)
    has_frames = frames is not None and (_FRAMES_KEY in filled or not filled)
    for kind, facts in VISION_KINDS.items():
        if kind == "video" and has_frames:
            yield roots.task(kind, {kind: frames}, (_FRAMES_KEY,))
        elif key := next((key for key in facts.columns if key in filled), None):
            yield from column(record, key, kind, roots)
