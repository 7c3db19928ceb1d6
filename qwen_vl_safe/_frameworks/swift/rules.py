"""ms-swift 4.6, with its Qwen-VL templates."""

from __future__ import annotations

import ast
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._datasets.tasks import Chat, Measure, MediaTask
from qwen_vl_safe._frameworks.interpretation import (
    Interpretation,
    Interpreter,
    rooted_task,
    sounds_under,
    template_keywords,
)
from qwen_vl_safe._frameworks.rules import (
    BASE64,
    FILE_URL,
    FRAMES,
    HTTP,
    IMAGE_SLOT,
    PATH,
    STORED,
    VIDEO_SLOT,
    Forms,
    Measured,
    Measurer,
    RejectedError,
    Trainer,
    as_json,
    entries,
    field_of,
    list_in,
    object_in,
    render_text,
    replace_in_order,
    rounds_in,
    text_in,
)
from qwen_vl_safe._image.decode import image_header_size
from qwen_vl_safe._inputs.messages import corners_in_text
from qwen_vl_safe._models.family import Family
from qwen_vl_safe._records.cells import Cell
from qwen_vl_safe._records.parts import PartReader
from qwen_vl_safe._records.record import Address
from qwen_vl_safe._records.roots import Roots
from qwen_vl_safe._request.geometry import Rules, Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe._request.limits import image_target
from qwen_vl_safe._request.requests import parse
from qwen_vl_safe.errors import RequestError

if TYPE_CHECKING:
    from qwen_vl_safe._models.model import Model

_KINDS: tuple[Kind, ...] = ("image", "video")
_TURN_KEYS = ("messages", "conversation", "conversations")
_QUERY_KEYS = ("query", "prompt", "input", "instruction", "question", "problem")
_RESPONSE_KEYS = (
    *("response", "answer", "output", "targets", "target", "answer_key", "answers", "solution"),
    *("text", "completion", "content"),
)
_ANY_CASE_KEYS = frozenset(
    (*_QUERY_KEYS, *_RESPONSE_KEYS, "system", "system_prompt", "image", "images", "video", "videos")
)
_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), "tool_call"),
    **dict.fromkeys(
        ("tool", "tool_response", "function_response", "observation", "observations"), "tool"
    ),
}
_CONSTANTS = (
    *("max_ratio", "frame_factor", "fps", "fps_min_frames", "fps_max_frames", "spatial_merge_size"),
    *(f"{kind}_{bound}_token_num" for kind in _KINDS for bound in ("min", "max")),
)
_PIXEL_VARIABLES = {
    "max_pixels": "image_max_token_num",
    "min_pixels": "image_min_token_num",
    "video_max_pixels": "video_max_token_num",
    "video_min_pixels": "video_min_token_num",
}
_IMG = re.compile("<img>(.+?)</img>")

Turn = tuple[str, Any, Address]  # its role, its content, and where the content is


class Swift(Trainer):
    name, title, sizing = "swift", "ms-swift", None
    follows = MappingProxyType({"ms-swift": "4.6"})
    turns_images = False
    file_reader, keeps_empty_cells = "datasets", True
    forms = Forms(
        image=(PATH, HTTP, BASE64, STORED),
        video=(PATH, HTTP, BASE64, FRAMES),
        frame=(PATH, HTTP, FILE_URL, BASE64),
    )

    def __init__(self) -> None:
        names = (*_CONSTANTS, *_PIXEL_VARIABLES)
        self.variables = {name: _variable(name) for name in names if os.environ.get(name.upper())}
        self.root_image_dir = os.environ.get("ROOT_IMAGE_DIR")
        self.plain_boxes = os.environ.get("QWENVL_BBOX_FORMAT", "legacy") != "legacy"

    def rules(self, rules: Rules, factor: int) -> Rules:
        given = self.variables
        tokens = {
            new: given[old] // factor**2 for old, new in _PIXEL_VARIABLES.items() if old in given
        }
        return replace(rules, **tokens | {k: v for k, v in given.items() if k in _CONSTANTS})

    def interpreter(self, path: Path, root: Path | None) -> Interpreter:
        roots = Roots(Path.cwd(), root or self.root_image_dir)
        return self.guarded(partial(self._read, roots=roots))

    def _read(self, record: Mapping[str, Any], roots: Roots) -> Interpretation:
        spellings = {key.lower(): key for key in record if key.lower() in _ANY_CASE_KEYS}
        record = {**record, **{name: record[key] for name, key in spellings.items()}}
        budget = record.get("chat_template_kwargs") or {}
        found, messages = Interpretation(), list[dict[str, Any]]()

        def add(kind: Kind, source: Any, address: Address) -> None:
            # ROOT_IMAGE_DIR does not reach a list's frames.
            where = Roots(Path.cwd()) if isinstance(source, list) else roots
            address = (spellings.get(str(address[0]), address[0]), *address[1:]) if address else ()
            part = {**object_in(budget, "chat_template_kwargs"), kind: source}
            found.tasks.append(self.task(kind, part, address, where))

        for role, content, address in _turns(record):
            if role in ("tool", "tool_call") and not isinstance(content, str):
                content = as_json(content, "a tool's message")
            text = ""
            for piece, media in _pieces(content, address):
                text += piece
                if media is not None:
                    add(*media)
            messages.append({"role": role, "content": text})
        for kind in _KINDS:
            if record.get(f"{kind}s", record.get(kind)) == "":
                raise RejectedError(f"it takes an empty {kind}s cell for the name of a file")
            key = next(filter(record.get, (f"{kind}s", kind)), None)
            if key and found.count(kind):
                raise RejectedError(f"it has {kind}s both in its messages and under {key!r}")
            for address, source in entries(record[key], (key,)) if key else ():
                add(kind, source, address)
        if not found.count("image"):
            for message, (_, _, address) in zip(messages, _turns(record), strict=True):
                for name in filter(os.path.isfile, _IMG.findall(message["content"])):
                    add("image", name, (*address, f"<img>{name}</img>"))
                message["content"] = _IMG.sub("<image>", message["content"])
        _check_preference(record, messages)
        _add_missing_tags(messages, found)
        chat = Chat(_in_rounds(messages), template_keywords(record), _objects(record, found))
        found.chat = chat
        for kind in _KINDS:
            for address, source in entries(record.get(f"rejected_{kind}s"), (f"rejected_{kind}s",)):
                task = rooted_task(kind, {kind: source}, address, roots)
                found.tasks.append(task._replace(counts=False))
        found.tasks += sounds_under("audios" if "audios" in record else "audio", record, roots)
        return found

    def measure(self, task: MediaTask, job: Job, load: Measurer) -> Measured:
        if task.kind == "video":
            is_list = isinstance(task.part["video"], list)
            return load({**task.part, "sample_fps": job.rules.fps} if is_list else task.part)
        measure, repairs = load(task.part)
        size = stored = image_header_size(task.part["image"], job)
        sizing = parse(task.part, "image").sizing
        if sizing.max_pixels and math.prod(size) > sizing.max_pixels:  # it shrinks them first
            ratio = size.width / size.height
            height = math.sqrt(sizing.max_pixels / ratio)
            size = Size(max(1, int(height)), max(1, int(height * ratio)))
        shape = Shape(image_target(sizing, size, job), source_size=stored)
        return measure._replace(shape=shape), repairs

    def text(self, chat: Chat, measures: list[Measure], model: Model) -> str:
        messages = [dict(message) for message in chat.messages]
        for kind, slot in (("image", IMAGE_SLOT), ("video", VIDEO_SLOT)):
            replace_in_order(messages, f"<{kind}>", [slot for m in measures if m.kind == kind])
        if chat.objects:
            names = [str(name) for name in chat.objects.get("ref") or []]
            images = [each for each in measures if each.kind == "image"]
            boxes = _scaled_boxes(chat.objects, images, model.family)
            written = [str(box) for box in boxes]
            if not self.plain_boxes:
                names = [model.family.markup.object_name.format(name) for name in names]
                written = [model.family.markup.box.format(corners_in_text(box)) for box in boxes]
            replace_in_order(messages, "<ref-object>", names)
            replace_in_order(messages, "<bbox>", written)
        return render_text(model, messages, chat.keywords, messages[-1]["role"] != "assistant")


def _variable(name: str) -> Any:
    text = os.environ[name.upper()]
    try:
        value = float(text) if name == "fps" else int(text)
    except ValueError as error:
        raise RequestError(f"{name.upper()} must be a number, not {text!r}") from error
    if not 0 < value < math.inf and "min" not in name:
        raise RequestError(f"{name.upper()} must be above 0, not {text!r}")
    return value


def _turns(record: Mapping[str, Any]) -> list[Turn]:
    key = next((key for key in _TURN_KEYS if key in record), None)
    turns = list(_listed_turns(record[key], key) if key else _query_turns(record))
    system = next(filter(None, map(record.get, ("system", "system_prompt"))), None)
    if system is not None and turns[0][0] != "system":
        turns.insert(0, ("system", system, ("system",)))
    return turns


def _listed_turns(turns: Any, key: str) -> Iterator[Turn]:
    if isinstance(turns, str):
        try:
            turns = json.loads(turns)
        except json.JSONDecodeError:
            turns = _literal_in(turns, key)
    if not turns or not isinstance(turns, list):
        raise RejectedError("it has no messages")
    for address, turn in entries(turns, (key,)):
        keys = set(object_in(turn, "a turn"))
        if not {"role", "from", "content", "value"} & keys:  # a question and its answer
            for role in ("user", "assistant"):
                name = next((name for name in turn if _ROLES.get(name) == role), role)
                yield role, field_of(turn, name), (*address, name)
            continue
        given = text_in(turn.get("from", turn.get("role")), "a turn's role")
        if (role := _ROLES.get(given.replace("function-", "function_"), "")) == "":
            raise RejectedError(f"it does not know the role {given!r:.60}")
        name, calls = "value" if "value" in turn else "content", turn.get("tool_calls") or []
        if turn.get(name) or not calls:
            yield role, turn.get(name), (*address, name)
        for call in list_in(calls, "tool_calls"):
            yield "tool_call", object_in(call, "a tool call").get("function", call), address


def _literal_in(text: str, what: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError) as error:
        raise RejectedError(f"{what} is text that holds no list") from error


def _query_turns(record: Mapping[str, Any]) -> Iterator[Turn]:
    queries = [key for key in _QUERY_KEYS if record.get(key)]
    response = next((record[key] for key in _RESPONSE_KEYS if record.get(key) is not None), None)
    if not queries and response is None:
        raise RejectedError(f"it has none of {', '.join(_TURN_KEYS)}, query and response")
    history = record.get("history") or []
    if isinstance(history, str):
        history = _literal_in(history, "history")
    for question, answer in rounds_in(history):
        yield from (("user", question, ()), ("assistant", answer, ()))
    if {"instruction", "input"} <= set(queries):
        yield "user", f"{record['instruction']}\n{record['input']}", ("input",)
    elif queries:
        yield "user", text_in(record[queries[0]], "the query"), (queries[0],)
    if response == []:
        raise RejectedError("its list of responses is empty")
    if response is not None:
        yield "assistant", response[0] if isinstance(response, list) else response, ()


def _pieces(content: Any, at: Address) -> Iterator[tuple[str, tuple[Kind, Any, Address] | None]]:
    """A message's text, with a tag for each part; and the part's media, if it has any."""
    if not isinstance(content, list):
        yield text_in(content), None
        return
    for address, part in entries(content, at):
        key = text_in(field_of(part, "type", "a part"), "a part's type")
        name, source = key.removesuffix("_url"), part.get(key)
        if key == "text":
            yield text_in(source, "a text part's text"), None
        elif key in ("tool_use", "tool_result"):
            yield as_json(part, "a tool's part"), None
        elif key == "image" and "source" in part:
            medium = PartReader(Roots(Path.cwd())).medium(Cell(address, part), "image")
            yield "<image>", ("image", medium.source, medium.address)
        elif source and name in _KINDS:
            source = field_of(source, "url", key) if isinstance(source, Mapping) else source
            yield f"<{name}>", (name, source, (*address, key))
        elif source and name != "audio":
            raise RejectedError(f"it does not know parts of the type {key!r:.60}")
        else:
            yield f"<{name}>", None


def _check_preference(record: Mapping[str, Any], messages: list[dict[str, Any]]) -> None:
    if record.get("rejected_response", False) in (None, messages[-1]["content"]):
        raise RejectedError("rejected_response is null, or the same as the response")


def _add_missing_tags(messages: list[dict[str, Any]], found: Interpretation) -> None:
    first = next((message for message in messages if message["role"] != "system"), None)
    if first is None:
        raise RejectedError("it has only a system message")
    for kind in _KINDS:
        tags = sum(message["content"].count(f"<{kind}>") for message in messages)
        first["content"] = f"<{kind}>" * (found.count(kind) - tags) + first["content"]
        if tags > found.count(kind):
            found.remarks.append(f"records with an <{kind}> tag that ms-swift leaves as text")


def _in_rounds(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Users and the assistant take turns, with tool calls and their results written out."""
    rounds: list[dict[str, Any]] = []
    for position, message in enumerate(messages):
        role, text = message["role"], message["content"]
        before = rounds[-1]["role"] if rounds else "system"
        if role == "system" and position:
            raise RejectedError("a system message is not the first")
        if role == "tool" and before == "system":
            raise RejectedError("a tool's message is the first")
        if role in ("tool", "tool_call"):
            role, tag = ("user", "tool_response") if role == "tool" else ("assistant", role)
            text = "\n" * (role == before) + f"<{tag}>\n{text}\n</{tag}>"
        if role == "assistant" and before == "system":
            rounds.append({"role": "user", "content": ""})
        if rounds and role == before:
            rounds[-1]["content"] += text
        else:
            rounds.append({"role": role, "content": text})
    return rounds


def _objects(record: Mapping[str, Any], found: Interpretation) -> Mapping[str, Any] | None:
    objects: Mapping[str, Any] | None = record.get("objects")
    if objects is None:
        return None
    for box in list_in(field_of(objects, "bbox", "objects"), "bbox"):
        if len(list_in(box, "a box")) not in (2, 4) or not all(map(_is_finite, box)):
            raise RejectedError("a box must have 2 or 4 numbers")
    list_in(objects.get("ref") or [], "ref")
    images = found.count("image")
    owners = list_in(objects.get("image_id") or [], "image_id") if images else []
    if not all(isinstance(index, int) and -images <= index < images for index in owners):
        raise RejectedError(f"a box's image_id names none of its {images} images")
    return objects


def _is_finite(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) <= sys.float_info.max


def _scaled_boxes(objects: Mapping[str, Any], images: list[Measure], family: Family) -> list[Any]:
    """The boxes in thousandths of the image's sides, or for Qwen2.5-VL in its resized pixels."""
    if not images:
        return list(objects["bbox"])
    owners, boxes = iter(objects.get("image_id") or []), []
    for box in objects["bbox"]:
        image = images[next(owners, 0)]
        stored = image.shape.source_size or (1, 1)
        given = (1, 1) if objects.get("bbox_type") == "norm1" else stored
        wanted = family.box_units(image.shape.size)
        axes = (1, 0, 1, 0)  # a box has x first, and a size has the height first
        boxes.append([round(v / given[a] * wanted[a]) for v, a in zip(box, axes, strict=False)])
    return boxes
