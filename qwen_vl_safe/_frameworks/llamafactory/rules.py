"""LLaMA-Factory 0.9.5, with its Qwen-VL plugins."""

from __future__ import annotations

import json
import math
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qwen_vl_safe._datasets import layouts
from qwen_vl_safe._datasets.layouts import Layout, Reading, Roots, entries
from qwen_vl_safe._datasets.records import Chat, Measure, MediaTask
from qwen_vl_safe._frameworks.rules import (
    ANY_SIZE,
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
    VideoHeader,
    replace_in_order,
    text_in,
    video_header,
    with_pyav,
)
from qwen_vl_safe._image.decode import image_header_size
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import image_target, video_target
from qwen_vl_safe._request.requests import Sizing
from qwen_vl_safe.errors import InvalidElementError, MediaError, RequestError, summary_of

if TYPE_CHECKING:
    from qwen_vl_safe._inputs.lengths import Model

_INFO = "dataset_info.json"
_PIXELS = {"image": (32 * 32, 768 * 768), "video": (16 * 16, 256 * 256)}
_FPS, _MOST_FRAMES = 2.0, 128
_SHORTEST_SIDE, _WIDEST, _NARROWED_TO = 28, 200, 180
_COLUMNS = {
    "messages": "conversations",
    "prompt": "instruction",
    "query": "input",
    "response": "output",
}
_TAGS = {"role_tag": "from", "content_tag": "value", "user_tag": "human", "assistant_tag": "gpt"}
_OPENAI_TAGS = dict(zip(_TAGS, ("role", "content", "user", "assistant"), strict=True))
_OTHER_TAGS = {
    "observation_tag": "observation",
    "function_tag": "function_call",
    "system_tag": "system",
}


class LlamaFactory(Trainer):
    name, title, sizing = "llamafactory", "LLaMA-Factory", "processor"
    takes = ("fps", "max_frames", "min_pixels", "max_pixels")
    samples_like_upstream = run_repairs_lists = False
    forms = Forms(
        image=(PATH, STORED),
        video=(PATH, HTTP, FILE_URL, FRAMES),
        frame=(PATH, STORED),
    )

    def __init__(self) -> None:
        self.tags = {
            kind: os.environ.get(f"{kind.upper()}_PLACEHOLDER", f"<{kind}>")
            for kind in ("image", "video", "audio")
        }

    def layout(self, path: Path, root: Path | None) -> Layout:
        roots = Roots(root or path.parent, Path.cwd())
        return self.guarded(partial(self._read, roots=roots, entry=_registered(path)))

    def _read(self, record: Mapping[str, Any], roots: Roots, entry: Any) -> Reading:
        if entry is None and _is_version_1(record):
            return layouts.interpret(record, roots)
        entry = entry or _likely_entry(record)
        columns = defaultdict(str, entry.get("columns", _COLUMNS))  # no default fills a gap in it
        is_alpaca = entry.get("formatting", "alpaca") == "alpaca"
        messages = _alpaca(record, columns) if is_alpaca else _sharegpt(record, columns, entry)
        reading = Reading()
        for kind in ("image", "video"):
            key = columns[f"{kind}s"]
            for address, source in entries(record.get(key), (key,)):
                reading.tasks.append(self.task(kind, {kind: source}, address, roots))
        reading.tasks += layouts.audios(record, columns["audios"], roots)
        turns = [message for message in messages if message["role"] != "system"]
        for name, tag in self.tags.items():
            given = len(entries(record.get(columns[f"{name}s"]), ()))
            reading.require_tags(name, sum(turn["content"].count(tag) for turn in turns), given)
        tools = layouts.template_keywords({"tools": record.get(columns["tools"])})
        reading.chat = lambda: Chat(messages, tools)
        return reading

    def measure(self, task: MediaTask, job: Job, load: Measurer) -> Measured:
        source, settings = task.part[task.kind], task.part
        _, repairs = load({task.kind: source, **ANY_SIZE})
        repairs = [repair for repair in repairs if repair.kind != "frames_repeated"]
        least, most = _PIXELS[task.kind]
        least, most = settings.get("min_pixels", least), settings.get("max_pixels", most)
        if task.kind == "image":
            size = _regularized(_stored_size([source], job), least, most)
            return Measure("image", Shape(image_target(Sizing(), size, job))), repairs
        fps = settings.get("fps", _FPS)
        if isinstance(source, list):
            size, duration_s = _stored_size(source, job), len(source) / fps
            times = [position / fps for position in range(len(source))]
        else:
            header = video_header(source, job)
            size, duration_s = header.size, header.duration_s
            times = _sample_times(header, fps, settings.get("max_frames", _MOST_FRAMES))
        times += times[-1:] * (len(times) % 2)
        size = _regularized(size, least, most)
        if job.rules.processor is None:
            size = image_target(Sizing(), size, job)
        else:
            size = video_target(Sizing(), size, len(times), job)
        return Measure("video", Shape(size, len(times), duration_s), times), repairs

    def text(self, chat: Chat, measures: list[Measure], model: Model) -> str:
        if not all(isinstance(message["content"], str) for message in chat.messages):
            return model.render_parts(chat)
        messages = [dict(message) for message in chat.messages]
        turns = [message for message in messages if message["role"] != "system"]
        if model.writes_times:
            _check_timed_videos(
                turns, [m for m in measures if m.kind == "video"], self.tags["video"]
            )
        video_slot = "<|video_pad|>" if model.writes_times else VIDEO_SLOT
        for kind, slot in (("image", IMAGE_SLOT), ("video", video_slot)):
            replace_in_order(turns, self.tags[kind], [slot for m in measures if m.kind == kind])
        return model.render_text(messages, chat.keywords)

    def open_video(self, data: bytes | str, frames: int) -> None:
        with_pyav(data)


def _registered(path: Path) -> Any:
    """The file's entry in the ``dataset_info.json`` beside it, or None."""
    if not (info := path.with_name(_INFO)).is_file():
        return None
    try:
        listed = json.loads(info.read_bytes()).values()
        return next(
            (each for each in listed if path.parent / each.get("file_name", "") == path), None
        )
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise RequestError(f"cannot read {info} ({summary_of(error)})") from error


def _is_version_1(record: Mapping[str, Any]) -> bool:
    contents = [turn.get("content") for turn in record.get("messages") or []]
    return bool(contents) and all(
        isinstance(content, list) and all("value" in part for part in content)
        for content in contents
    )


def _likely_entry(record: Mapping[str, Any]) -> dict[str, Any]:
    """The entry that its author would write for a record like this."""
    columns = {name: name for name in ("system", "tools", "history", "chosen", "rejected")}
    for kind in ("image", "video", "audio"):
        columns[f"{kind}s"] = kind if record.get(f"{kind}s") is None else f"{kind}s"
    columns |= _COLUMNS
    entry = {"columns": columns, "ranking": record.get("chosen") is not None}
    key = next((key for key in ("messages", "conversations") if record.get(key) is not None), None)
    if key is None:
        return entry
    columns["messages"] = key
    tags = _OPENAI_TAGS if record[key] and "role" in record[key][0] else _TAGS
    return {**entry, "formatting": "sharegpt", "tags": tags | _OTHER_TAGS}


def _alpaca(record: Mapping[str, Any], columns: Mapping[str, str]) -> list[dict[str, Any]]:
    if columns["prompt"] not in record:
        raise RejectedError(f"it has no messages, conversations or {columns['prompt']}")
    query = "\n".join(filter(None, (record.get(columns[name]) for name in ("prompt", "query"))))
    response = record.get(columns["chosen"]) or record.get(columns["response"])
    rounds = [*(record.get(columns["history"]) or []), (query, response)]
    return _system(record.get(columns["system"])) + [
        {"role": role, "content": text_in(text)}
        for pair in rounds
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _sharegpt(
    record: Mapping[str, Any], columns: Mapping[str, str], entry: Any
) -> list[dict[str, Any]]:
    tags = defaultdict(str, entry.get("tags", _TAGS | _OTHER_TAGS))
    listed = [*record[columns["messages"]]]
    listed += [record[columns["chosen"]]] if entry.get("ranking") else []
    turns, system = list[tuple[str, str]](), record.get(columns["system"])
    for position, turn in enumerate(listed):
        role, content = turn[tags["role_tag"]], turn[tags["content_tag"]]
        if entry["formatting"] == "openai" and turn.get("tool_calls"):
            calls = [call["function"] for call in turn["tool_calls"]]
            role, content = tags["function_tag"], json.dumps(calls, ensure_ascii=False)
        if role == tags["observation_tag"]:
            content = f"<tool_response>\n{text_in(content)}\n</tool_response>"
            if entry["formatting"] == "openai" and turns and turns[-1][0] == role:
                content = f"{turns.pop()[1]}\n{content}"
        elif role == tags["function_tag"]:
            content = f"<tool_call>\n{text_in(content)}\n</tool_call>"
        if role == tags["system_tag"] and not position:
            system = content
        else:
            turns.append((role, text_in(content)))
    sides = (("user", "observation"), ("assistant", "function"))
    for position, (role, _) in enumerate(turns):
        if role not in (allowed := [tags[f"{name}_tag"] for name in sides[position % 2]]):
            raise RejectedError(
                f"the turns must alternate: expected {allowed[0]!r}, not {role!r:.60}"
            )
    if not turns or len(turns) % 2:
        raise RejectedError("it does not end with an answer")
    return _system(system) + [
        {"role": sides[position % 2][0], "content": text}
        for position, (_, text) in enumerate(turns)
    ]


def _system(text: Any) -> list[dict[str, Any]]:
    return [{"role": "system", "content": text_in(text)}] if text else []


def _stored_size(frames: list[Any], job: Job) -> Size:
    """Of the first that opens. Loading has shown that one does."""
    job = replace(job, options=replace(job.options, exif_orientation=False))
    for frame in frames[:-1]:
        try:
            return image_header_size(frame, job)
        except MediaError:  # it is reported as a repair already
            continue
    return image_header_size(frames[-1], job)


def _regularized(size: Size, least: float, most: float) -> Size:
    height, width = size
    if height * width > most:
        scale = math.sqrt(most / (height * width))
        height, width = int(height * scale), int(width * scale)
    if not height * width:
        raise InvalidElementError("LLaMA-Factory shrinks its short side to nothing")
    if height * width < least:
        scale = math.sqrt(least / (height * width))
        height, width = int(height * scale), int(width * scale)
    height, width = max(height, _SHORTEST_SIDE), max(width, _SHORTEST_SIDE)
    if width / height > _WIDEST:
        width = height * _NARROWED_TO
    if height / width > _WIDEST:
        height = width * _NARROWED_TO
    return Size(height, width)


def _sample_times(header: VideoHeader, fps: float, most: int) -> list[float]:
    if not header.frames:  # the container does not say, and it takes the first ones
        return [index / header.fps for index in range(min(most, header.packets))]
    count = min(header.frames, most, max(1, math.floor(header.duration_s * fps)))
    indices = np.linspace(0, header.frames - 1, count).astype(np.int32).tolist()
    return [index / header.fps for index in indices]


def _check_timed_videos(turns: list[dict[str, Any]], videos: list[Measure], tag: str) -> None:
    """For Qwen3-VL it takes video N's times for turn N, and the first one's length for all."""
    if any(tag in turn["content"] for turn in turns[len(videos) :]):
        raise InvalidElementError("LLaMA-Factory fails on a video in a later turn, for this model")
    if len({video.shape.frames for video in videos}) > 1:
        raise InvalidElementError(
            "LLaMA-Factory miscounts the tokens of videos that differ in length, for this model"
        )
