"""LLaMA-Factory 0.9.5, with its Qwen-VL plugins."""

from __future__ import annotations

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from qwen_vl_safe._datasets.rows import Flaw
from qwen_vl_safe._datasets.tables import TableFile
from qwen_vl_safe._datasets.tasks import Chat, Measure, MediaTask
from qwen_vl_safe._frameworks.interpretation import (
    Interpretation,
    Interpreter,
    as_we_read,
    sounds_under,
    template_keywords,
)
from qwen_vl_safe._frameworks.llamafactory import templates
from qwen_vl_safe._frameworks.rules import (
    ANY_SIZE,
    DOCUMENT,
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
    as_json,
    entries,
    field_of,
    list_in,
    render_parts,
    replace_in_order,
    rounds_in,
    text_in,
    video_header,
    with_pyav,
)
from qwen_vl_safe._frameworks.training_config import budgets_in
from qwen_vl_safe._image.decode import image_header_size
from qwen_vl_safe._records.reader import RowReader
from qwen_vl_safe._records.roots import Roots
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job, Rendering
from qwen_vl_safe._request.limits import image_target, video_target
from qwen_vl_safe._request.requests import Sizing
from qwen_vl_safe.errors import InvalidElementError, MediaError, RequestError, summary_of

if TYPE_CHECKING:
    from qwen_vl_safe._models.model import Model

_INFO = "dataset_info.json"
_BUDGETS = {
    "image_min_pixels": 32 * 32,
    "image_max_pixels": 768 * 768,
    "video_min_pixels": 16 * 16,
    "video_max_pixels": 256 * 256,
    "video_fps": 2.0,
    "video_maxlen": 128,
}
_CUTOFF_LEN = 2048
_ROWS_THAT_SET_TYPES = 1000  # the first batch that ``Dataset.map`` writes
_DATASET_DIR = "data"
_TEXT_SETTINGS = ("stage", "dataset", "eval_dataset", "dataset_dir", "media_dir")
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
    follows = MappingProxyType({"llamafactory": "0.9.5"})
    takes = ("fps", "max_frames", "min_pixels", "max_pixels")
    samples_like_upstream = False
    turns_images, rendering = False, Rendering(upright=False, pyavs_own_colours=True)
    file_reader = "datasets 4.0"
    budgets: Mapping[str, float] = _BUDGETS
    config: Mapping[str, str] = MappingProxyType({})
    wording = templates.Wording()
    preprocessing_workers = 1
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

    def configure(self, config: Mapping[str, Any]) -> None:
        self.budgets = budgets_in(config, _BUDGETS)
        counts = budgets_in(config, {"cutoff_len": _CUTOFF_LEN, "preprocessing_num_workers": 1})
        self.cutoff_len, self.preprocessing_workers = map(math.ceil, counts.values())
        self.config = {
            name: ",".join(map(str, value)) if isinstance(value, list) else str(value)
            for name, value in config.items()
            if name in _TEXT_SETTINGS
        }
        self.wording = templates.wording_in(config)
        if not self.wording.is_known:
            self.counts_tokens = False
            self.why_not_counted = (
                f"is given the template {self.wording.template!r:.60}, and this package can count "
                f"only {', '.join(templates.TEMPLATES)}"
            )

    def _configured_names(self) -> list[str]:
        names = ",".join(self.config.get(key, "") for key in ("dataset", "eval_dataset"))
        return [name.strip() for name in names.split(",") if name.strip()]

    def configured_datasets(self) -> list[Path]:
        folder, files = Path(self.config.get("dataset_dir", _DATASET_DIR)), []
        registry = _registry(folder)
        for name in self._configured_names():
            if name not in registry:
                raise RequestError(f"{folder / _INFO} names no local file for the dataset {name!r}")
            path = folder / registry[name]["file_name"]
            files += sorted(path.iterdir()) if path.is_dir() else [path]
        return list(dict.fromkeys(files))

    def _registration(self, path: Path) -> tuple[Path, Any]:
        """The folder that its paths start from, and its entry in ``dataset_info.json`` or None."""
        folders = [Path(self.config.get("dataset_dir", _DATASET_DIR))] if self.config else []
        names, resolved = self._configured_names(), path.resolve()
        for folder in (*folders, path.parent):
            registry = _registry(folder)
            for name in sorted(registry, key=lambda name: name not in names):
                if (folder / registry[name]["file_name"]).resolve() in (resolved, resolved.parent):
                    return folder, _checked(registry[name], name, folder)
        return Path(self.config.get("dataset_dir", path.parent)), None

    def objections_to_order(self, path: Path, table: TableFile) -> Iterator[Flaw]:
        """Finds the media columns that are empty where one of the trainer's workers starts to read.

        Each worker converts one stretch of the file, and takes the columns' types from its start.

        A column of media that is empty there gets Arrow's null type, which no later record fits.
        """
        size, longer = divmod(table.count(), self.preprocessing_workers)
        if size + bool(longer) <= _ROWS_THAT_SET_TYPES:
            return
        entry = self._registration(path)[1]
        keys = {
            name: [name, name[:-1]] if entry is None else [entry.get("columns", {}).get(name)]
            for name in ("images", "videos", "audios")
        }
        starts = {n * size + min(n, longer) for n in range(self.preprocessing_workers)}
        start, seen = 0, set[str]()
        for number, row in enumerate(table.rows()):
            if number in starts:
                start, seen = number, set()
            for name in keys if isinstance(row.value, dict) else ():
                if name not in seen and any(map(row.value.get, keys[name])):
                    seen.add(name)
                    if number - start >= _ROWS_THAT_SET_TYPES:
                        detail = (
                            f"the column {name!r} is empty from record {start} until record "
                            f"{number}, so LLaMA-Factory's `datasets` refuses the file with "
                            f"preprocessing_num_workers {self.preprocessing_workers}; put a record "
                            f"with {name} among the first {_ROWS_THAT_SET_TYPES:,} of those"
                        )
                        yield Flaw(row.line, detail, record=number)

    def interpreter(self, path: Path, root: Path | None) -> Interpreter:
        folder, entry = self._registration(path)
        roots = Roots(root or self.config.get("media_dir", folder), Path.cwd())
        return self.guarded(partial(self._read, roots=roots, entry=entry))

    def _read(self, record: Mapping[str, Any], roots: Roots, entry: Any) -> Interpretation:
        if entry is None and _is_version_1(record):
            return as_we_read(record, RowReader(roots))
        entry = entry or _likely_entry(record)
        columns = defaultdict(str, entry.get("columns", _COLUMNS))  # no default fills a gap in it
        is_alpaca = entry.get("formatting", "alpaca") == "alpaca"
        has_answers = not is_alpaca or columns["response"] or columns["chosen"]
        if self.config.get("stage", "sft" if has_answers else "pt") == "pt":
            text = _query(record, columns) if is_alpaca else _first_question(record, columns, entry)
            return Interpretation(chat=Chat([{"role": DOCUMENT, "content": text}], {}))
        messages = _alpaca(record, columns) if is_alpaca else _sharegpt(record, columns, entry)
        found = Interpretation()
        for kind in ("image", "video"):
            key = columns[f"{kind}s"]
            for address, source in entries(record.get(key), (key,)):
                found.tasks.append(self.task(kind, {kind: source}, address, roots))
        found.tasks += sounds_under(columns["audios"], record, roots)
        turns = [message for message in messages if message["role"] != "system"]
        for name, tag in self.tags.items():
            given = len(entries(record.get(columns[f"{name}s"]), ()))
            found.require_tags(name, sum(turn["content"].count(tag) for turn in turns), given)
        tools = template_keywords({"tools": record.get(columns["tools"])})
        if tools["tools"]:
            found.remarks.append("records with tools, whose tokens are counted only roughly")
        found.chat = Chat(messages, tools)
        return found

    def measure(self, task: MediaTask, job: Job, load: Measurer) -> Measured:
        source, settings = task.part[task.kind], task.part
        _, repairs = load({task.kind: source, **ANY_SIZE})
        repairs = [repair for repair in repairs if repair.kind != "frames_repeated"]
        least, most = (
            settings.get(bound, self.budgets[f"{task.kind}_{bound}"])
            for bound in ("min_pixels", "max_pixels")
        )
        if task.kind == "image":
            size = _regularized(_stored_size([source], job), least, most)
            return Measure("image", Shape(image_target(Sizing(), size, job))), repairs
        fps = settings.get("fps", self.budgets["video_fps"])
        indices: list[int] = []
        if isinstance(source, list):
            size, duration_s = _stored_size(source, job), len(source) / fps
            times = [position / fps for position in range(len(source))]
        else:
            header = video_header(source, job)
            size, duration_s = header.size, header.duration_s
            most_frames = int(settings.get("max_frames", self.budgets["video_maxlen"]))
            indices = _sampled_frames(header, fps, most_frames)
            indices += indices[-1:] * (len(indices) % 2)
            times = [index / header.fps for index in indices]
        times += times[-1:] * (len(times) % 2)
        size = _regularized(size, least, most)
        if job.rules.processor is None:
            size = image_target(Sizing(), size, job)
        else:
            size = video_target(Sizing(), size, len(times), job)
        shape = Shape(size, len(times), duration_s, times=tuple(times))
        return Measure("video", shape, indices=indices), repairs

    def text(self, chat: Chat, measures: list[Measure], model: Model) -> str:
        if chat.messages[0]["role"] == DOCUMENT:
            return f"{chat.messages[0]['content']}{model.processor.tokenizer.eos_token}"
        if not all(isinstance(message["content"], str) for message in chat.messages):
            return render_parts(model, chat)
        messages = [dict(message) for message in chat.messages]
        turns = [message for message in messages if message["role"] != "system"]
        videos = [each for each in measures if each.kind == "video"]
        if videos:
            self.wording.require_video_like(model)
        if model.family.video_text:
            _check_timed_videos(turns, videos, self.tags["video"])
        video_slot = "<|video_pad|>" if model.family.video_text else VIDEO_SLOT
        for kind, slot in (("image", IMAGE_SLOT), ("video", video_slot)):
            replace_in_order(turns, self.tags[kind], [slot for m in measures if m.kind == kind])
        return self.wording.render(messages, chat.keywords, model)

    def open_video(self, data: bytes | str, frames: int) -> None:
        with_pyav(data)


def _registry(folder: Path) -> dict[str, Any]:
    """The entries for local files in the folder's ``dataset_info.json``, if it has one."""
    if not (info := folder / _INFO).is_file():
        return {}
    try:
        listed = json.loads(info.read_bytes()).items()
        return {name: each for name, each in listed if isinstance(each.get("file_name"), str)}
    except (OSError, ValueError, AttributeError) as error:
        raise RequestError(f"cannot read {info} ({summary_of(error)})") from error


def _checked(entry: dict[str, Any], name: str, folder: Path) -> dict[str, Any]:
    for key in ("columns", "tags"):
        names = entry.get(key, {})
        if not isinstance(names, dict) or any(isinstance(v, (list, dict)) for v in names.values()):
            raise RequestError(f"{folder / _INFO}: the {key} of {name!r} must be names, by key")
    return entry


def _is_version_1(record: Mapping[str, Any]) -> bool:
    def has_parts_with_values(turn: object) -> bool:
        if not isinstance(turn, Mapping) or not isinstance(turn.get("content"), list):
            return False
        return all(isinstance(part, Mapping) and "value" in part for part in turn["content"])

    turns = record.get("messages")
    return isinstance(turns, list) and bool(turns) and all(map(has_parts_with_values, turns))


def _likely_entry(record: Mapping[str, Any]) -> dict[str, Any]:
    """The entry that its author would write for a record like this."""
    columns = {name: name for name in ("system", "tools", "history", "chosen", "rejected")}
    for kind in ("image", "video", "audio"):
        columns[f"{kind}s"] = kind if record.get(f"{kind}s") is None else f"{kind}s"
    columns |= _COLUMNS
    entry = {"columns": columns, "ranking": record.get("chosen") is not None}
    key = next((key for key in ("messages", "conversations") if record.get(key) is not None), None)
    if key is None:
        is_plain_text = record.get("text") is not None and record.get("instruction") is None
        return {"columns": {"prompt": "text"}} if is_plain_text else entry
    columns["messages"] = key
    first = list_in(record[key], key)[:1]
    has_roles = any(isinstance(turn, Mapping) and "role" in turn for turn in first)
    tags = _OPENAI_TAGS if has_roles else _TAGS
    return {**entry, "formatting": "sharegpt", "tags": tags | _OTHER_TAGS}


def _query(record: Mapping[str, Any], columns: Mapping[str, str]) -> str:
    if columns["prompt"] not in record:
        raise RejectedError(f"it has no messages, conversations or {columns['prompt']}")
    keys = filter(record.get, (columns["prompt"], columns["query"]))
    return "\n".join(text_in(record[key], key) for key in keys)


def _first_question(record: Mapping[str, Any], columns: Mapping[str, str], entry: Any) -> str:
    messages = _sharegpt(record, columns, entry)
    return next(str(each["content"]) for each in messages if each["role"] == "user")


def _alpaca(record: Mapping[str, Any], columns: Mapping[str, str]) -> list[dict[str, Any]]:
    query = _query(record, columns)
    response = record.get(columns["chosen"]) or record.get(columns["response"])
    rounds = [*rounds_in(record.get(columns["history"]) or []), (query, response)]
    return _system(record.get(columns["system"])) + [
        {"role": role, "content": text_in(text)}
        for pair in rounds
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _sharegpt(
    record: Mapping[str, Any], columns: Mapping[str, str], entry: Any
) -> list[dict[str, Any]]:
    tags = defaultdict(str, entry.get("tags", _TAGS | _OTHER_TAGS))
    listed = [*list_in(field_of(record, columns["messages"], "it"), columns["messages"])]
    if entry.get("ranking"):
        listed.append(field_of(record, columns["chosen"], "it"))
    turns, system = list[tuple[str, str]](), record.get(columns["system"])
    for position, turn in enumerate(listed):
        role, content = field_of(turn, tags["role_tag"]), field_of(turn, tags["content_tag"])
        if entry["formatting"] == "openai" and turn.get("tool_calls"):
            calls = list_in(turn["tool_calls"], "tool_calls")
            functions = [field_of(call, "function", "a tool call") for call in calls]
            role, content = tags["function_tag"], as_json(functions, "a tool call")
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
    """The size of the first frame that opens. Loading has shown that one does."""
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


def _sampled_frames(header: VideoHeader, fps: float, most: int) -> list[int]:
    if not header.frames:  # the container does not say, and it takes the first ones
        return list(range(min(most, header.packets)))
    count = min(header.frames, most, max(1, math.floor(header.duration_s * fps)))
    return [int(index) for index in np.linspace(0, header.frames - 1, count)]


def _check_timed_videos(turns: list[dict[str, Any]], videos: list[Measure], tag: str) -> None:
    """Refuses the videos that LLaMA-Factory gets wrong for Qwen3-VL.

    It takes video N's times for turn N, and the first video's length for all of them.
    """
    if any(tag in turn["content"] for turn in turns[len(videos) :]):
        raise InvalidElementError(
            "LLaMA-Factory fails on a video in a later turn, for this model; "
            "`qwen-vl-safe run` mends that"
        )
    if len({video.shape.frames for video in videos}) > 1:
        raise InvalidElementError(
            "LLaMA-Factory miscounts the tokens of videos that differ in length, for this model; "
            "`qwen-vl-safe run` mends that"
        )
