"""A message's content, read into text, media, reasoning and tool calls."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from qwen_vl_safe._records import tools
from qwen_vl_safe._records.cells import (
    Cell,
    Fields,
    as_list,
    entries,
    is_filled,
    json_text,
    null_keys,
    shape_of,
)
from qwen_vl_safe._records.record import Json, Medium, Named, Part, RefusedError, Text, ToolCall
from qwen_vl_safe._records.roots import Roots
from qwen_vl_safe._request.kinds import KINDS, Kind
from qwen_vl_safe._request.parts import holds_media, source_in
from qwen_vl_safe._sources.names import is_inline, is_remote

_KIND_OF_KEY = {key: kind for kind, facts in KINDS.items() for key in facts.part_keys}
_KIND_OF_TYPE: dict[str, Kind] = {**_KIND_OF_KEY, "input_image": "image", "input_video": "video"}
_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking")
_CALL_TYPES = ("tool_call", "tool_use", "function_call")
_TEXT_KEYS = ("text", "value", "content")
_HARMLESS_KEYS = ("type", "id", "index", "cache_control", "annotations", "signature", "detail")
_SOURCE_KEYS = ("path", "url", "base64", "bytes", "value", "content", "source")
SOUND_SUFFIXES = ".wav .mp3 .flac .ogg .opus .m4a .aac .aiff .aif .wma .amr .mka"
_KIND_OF_SUFFIX: dict[str, Kind] = {
    **{suffix: kind for kind, facts in KINDS.items() for suffix in facts.suffixes.split()},
    **dict.fromkeys(SOUND_SUFFIXES.split(), "audio"),
}
_SUFFIX = re.compile(r"[^\n]{1,2000}?(\.\w{2,5})(?:[?#][^\n]*)?")
# A file that the text itself names: as in ms-swift and Qwen-VL, and in many Qwen2-VL tutorials.
_INLINE = re.compile(
    r"<(?P<tag>img|image|video|audio)>(?P<name>[^<>\n]+)</(?P=tag)>"
    r"|<\|(?:vision_start|audio_bos|startofspeech)\|>!?(?P<path>[^<>\n]+)<\|\w+\|>"
)


def kind_named_by(name: object) -> Kind | None:
    """The kind of file that a text names, by its suffix."""
    if not isinstance(name, str):
        return None
    if name.startswith("data:"):
        return _KIND_OF_KEY.get(name[5:10])
    found = _SUFFIX.fullmatch(name)
    return None if found is None else _KIND_OF_SUFFIX.get(found[1].lower())


@dataclass
class Content:
    parts: list[Part] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    # Anthropic's, inside a user's turn: each one's content, and the id of its call.
    tool_results: list[tuple[Cell, object]] = field(default_factory=list)


@dataclass(frozen=True)
class PartReader:
    roots: Roots
    is_padded: bool = False  # its objects have the keys of other rows, as nulls
    is_verbatim: bool = False

    def content(self, cell: Cell, role: str, is_column: bool = False) -> Content:
        content = Content()
        if isinstance(cell.value, str):
            content.parts += self._text(cell, role)
        elif role in ("assistant", "tool") and self._is_data(cell.value, role, is_column):
            content.parts.append(Text(self._as_text(cell.value, role)))
        else:
            for entry in entries(cell.value, cell.at):
                self._add(entry, role, content)
        return content

    def _is_data(self, value: object, role: str, is_column: bool) -> bool:
        """Whether an answer is a number, a list or an object, and not made of content parts."""
        listed = as_list(value)
        if value is None or (self.is_verbatim and all(isinstance(e, str) for e in listed or [0])):
            return False
        if listed is not None and len(listed) == 0:
            return role == "tool" and not self.is_verbatim
        is_part = _is_typed_text if is_column else _is_part
        return not any(is_part(entry.value) for entry in entries(value, ()))

    def _as_text(self, value: object, role: str) -> str:
        if self.is_padded:
            for key in null_keys(value):
                raise RefusedError(
                    f"the {role}'s object has null under {key!r}, which a table also gives for "
                    "another row's key; store the object as JSON text"
                )
        return json_text(value, f"the {role}'s content")

    def _add(self, cell: Cell, role: str, content: Content) -> None:
        part = cell.value
        if isinstance(part, (int, float)) and is_filled(part):
            content.parts.append(Text(json_text(part, "a part")))
            return
        if isinstance(part, str):
            content.parts += self._text(cell, role)
            return
        if isinstance(part, Named):
            content.parts.append(self.medium(cell._replace(value=part.source), part.kind))
            return
        if not isinstance(part, Mapping):
            raise RefusedError(_misplaced(part, f"a part of a message is {shape_of(part)}"))
        declared, kind = part.get("type"), _kind_of_part(part)
        if kind is not None:
            if kind == "image" and is_filled(part.get("video")):
                raise RefusedError("a part has both an image and a video; give each its own part")
            content.parts.append(self.medium(cell, kind))
            content.parts += self._text_beside_medium(Fields(part, cell.at), role)
        elif declared in _CALL_TYPES:
            call = next((part[key] for key in ("value", declared) if part.get(key)), None)
            content.calls += tools.calls_in(call or _without_empty(part), self.is_padded)
        elif declared == "tool_result":
            result = Cell((*cell.at, "content"), part.get("content") or "")
            content.tool_results.append((result, part.get("tool_use_id")))
        elif declared in _REASONING_TYPES:
            content.reasoning.append(str(_only_text(cell, part, _REASONING_TYPES).value))
        elif declared in _TEXT_TYPES or (not declared and part.get("text") is not None):
            is_as_given = self.is_verbatim and not holds_media(part)
            text = _only_text(cell, part, refuses_others=not is_as_given)
            if content.calls and str(text.value).strip():
                raise RefusedError("text follows a tool call, and templates put it in front")
            if not isinstance(text.value, str):
                text = text._replace(value=self._as_text(text.value, role))
            content.parts += self._text(text, role)
        else:
            what = f"the type {declared!r:.60}" if declared else shape_of(part)
            known = "text, image, video, audio, reasoning or tool_call"
            raise RefusedError(_misplaced(part, f"a part has {what}; give it the type {known}"))

    def _text_beside_medium(self, fields: Fields, role: str) -> Iterator[Part]:
        text = fields.peek("text")
        if text is not None and isinstance(text.value, str) and not self.is_verbatim:
            yield from self._text(text, role)

    def _text(self, cell: Cell, role: str) -> Iterator[Part]:
        """The text, with each file that it names inline as a medium."""
        text, start = str(cell.value), 0
        may_name_files = not self.is_verbatim and ("</" in text or "<|" in text)
        for found in _INLINE.finditer(text) if may_name_files else ():
            name = (found["name"] or found["path"]).strip()
            kind = _inline_kind(found["tag"], name, role)
            if kind is None:
                continue
            if found.start() > start:
                yield Text(text[start : found.start()])
            yield Medium(kind, self.roots.resolve(name), address=(*cell.at, found[0]))
            start = found.end()
        if start < len(text) or not text:
            yield Text(text[start:])

    def medium(self, cell: Cell, kind: Kind) -> Medium:
        """A content part, or a column's entry. A part without a source is a slot for a column."""
        part = cell.value
        if not isinstance(part, Mapping):
            return Medium(kind, self.roots.resolve(part), address=cell.at)
        source = _source_of(cell, part, kind)
        not_settings = (*KINDS[kind].part_keys, *_SOURCE_KEYS, "type", "text", "array")
        settings = {k: v for k, v in part.items() if k not in not_settings and is_filled(v)}
        return Medium(kind, self.roots.resolve(source.value), settings, source.at)


def _source_of(cell: Cell, part: Json, kind: Kind) -> Cell:
    if not part.get("type") and all(part.get(key) is None for key in KINDS[kind].part_keys):
        return cell  # such as {"bytes": ..., "path": ...}, which the loader unwraps
    source = source_in(part, kind)
    if source is not None:
        keys = [key for key, value in part.items() if value is source]
        return Cell((*cell.at, *keys[:1]), source)
    block = part.get("source")  # Anthropic's
    if isinstance(block, Mapping):
        inline = block.get("data") and f"data:{block.get('media_type')};base64,{block['data']}"
        return Cell((*cell.at, "source"), inline or block.get("url"))
    for key in ("value", "content"):  # LLaMA-Factory's v1, and torchtune
        if part.get(key) is not None:
            return Cell((*cell.at, key), part[key])
    return Cell((), None)


def _kind_of_part(part: Json) -> Kind | None:
    for key, kind in _KIND_OF_KEY.items():
        if is_filled(part.get(key)):
            return kind
    declared = part.get("type")
    if declared:
        return _KIND_OF_TYPE.get(str(declared))
    if is_filled(part.get("text")):
        return None
    return next((kind for key, kind in _KIND_OF_KEY.items() if part.get(key) is not None), None)


def _is_typed_text(value: object) -> bool:
    if not isinstance(value, Mapping) or value.get("type") not in _TEXT_TYPES:
        return False
    return all(key in (*_TEXT_KEYS, "type") for key in _without_empty(value))


def _is_part(value: object) -> bool:
    """Whether it is a content part, and not an object that a model is to write."""
    if not isinstance(value, Mapping):
        return False
    if value.get("type"):
        known = (*_KIND_OF_TYPE, *_TEXT_TYPES, *_REASONING_TYPES, *_CALL_TYPES, "tool_result")
        # An unknown part holds its payload under its type, or under one of the usual keys.
        payloads = (str(value["type"]), *_TEXT_KEYS, "data")
        return value["type"] in known or any(key in value for key in payloads)
    keys = {key for key, inner in value.items() if inner is not None}
    return keys == {"text"} or (len(keys) == 1 and keys <= _KIND_OF_KEY.keys())


def _only_text(
    cell: Cell, part: Json, other_keys: tuple[str, ...] = (), refuses_others: bool = True
) -> Cell:
    fields, keys = Fields(part, cell.at), (*_TEXT_KEYS, *other_keys)
    text = fields.take(*keys)
    for other in fields.unread():
        if refuses_others and other.key not in _HARMLESS_KEYS:
            detail = f"a text part has the unknown key {other.key!r}; remove it"
            raise RefusedError(_misplaced(part, detail))
    if text is not None:
        return text
    if all(part.get(key) is None for key in keys):
        raise RefusedError("a text part's text is null; give it a text, or remove the part")
    return Cell(cell.at, "")


def _inline_kind(tag: str | None, name: str, role: str) -> Kind | None:
    """None if the tags only quote something, as in HTML."""
    named = kind_named_by(name)
    if tag is None:
        return named or "image"
    if tag == "img" and role != "assistant":
        return "image"
    kind = _KIND_OF_KEY.get(tag, "image")
    is_source = named == kind or is_remote(name) or is_inline(name)
    return kind if is_source and (tag == "img" or role != "assistant") else None


def _misplaced(part: object, otherwise: str) -> str:
    if holds_media(part):
        return (
            "an image or video is where a chat template would not see it; "
            'give each its own part, such as {"type": "image", "image": ...}'
        )
    return otherwise


def _without_empty(part: Json) -> Json:
    return {key: value for key, value in part.items() if is_filled(value)}
