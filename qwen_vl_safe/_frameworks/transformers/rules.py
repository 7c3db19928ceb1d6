"""A processor's ``apply_chat_template``, as TRL and qwen-vl-finetune call it."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from PIL import Image

from qwen_vl_safe._datasets.tasks import Chat, MediaTask
from qwen_vl_safe._frameworks.interpretation import (
    Interpretation,
    Interpreter,
    template_keywords,
)
from qwen_vl_safe._frameworks.rules import (
    BASE64,
    FRAMES,
    HTTP,
    PATH,
    STORED,
    FileReader,
    Forms,
    Measured,
    Measurer,
    RejectedError,
    Trainer,
    entries,
    field_of,
    list_in,
    text_in,
    with_pillow,
)
from qwen_vl_safe._frameworks.training_config import budgets_in
from qwen_vl_safe._models.known import likely_family
from qwen_vl_safe._records.record import Address
from qwen_vl_safe._records.roots import Roots
from qwen_vl_safe._request.defaults import with_defaults
from qwen_vl_safe._request.geometry import PixelRange, Rules
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe.errors import InvalidElementError

if TYPE_CHECKING:
    from qwen_vl_safe._models.model import Model

_ROLES = ("system", "user", "assistant", "tool")
# transformers 5 decodes an image file with torchcodec or torchvision. The values say whether it
# then gets every frame of an animation, on which the processor fails.
_DECODED_FORMATS = {
    **dict.fromkeys(("JPEG", "MPO", "PNG", "HEIF"), False),
    **dict.fromkeys(("GIF", "WEBP", "AVIF"), True),
}
_ANIMATED = "it is an animation, and the processor takes one picture"
_TAG = re.compile("(<image>|<video>)")
_FINETUNE_BUDGETS = {
    "min_pixels": 16 * 28 * 28,
    "max_pixels": 576 * 28 * 28,
    "video_min_pixels": 256 * 28 * 28,
    "video_max_pixels": 1024 * 28 * 28,
    "video_min_frames": 4,
    "video_max_frames": 8,
    "video_fps": 2.0,
}


class Transformers(Trainer):
    name, title, sizing = "transformers", "transformers", "processor"
    follows = MappingProxyType({"transformers": "5", "trl": "1.20"})
    takes: Collection[str] = (
        "fps",
        "nframes",
        "min_pixels",
        "max_pixels",
        "min_frames",
        "max_frames",
    )
    samples_like_upstream = False
    turns_images = True
    file_reader: FileReader = "datasets"
    forms = Forms(
        image=(PATH, HTTP, BASE64, STORED),
        video=(PATH, HTTP, FRAMES),
        frame=(PATH, HTTP, BASE64),
    )

    def interpreter(self, path: Path, root: Path | None) -> Interpreter:
        return self.guarded(partial(self._read, roots=Roots(root or Path.cwd())))

    def _read(self, record: Mapping[str, Any], roots: Roots) -> Interpretation:
        keys = (
            ["messages"]
            if record.get("messages") is not None
            else ["prompt", "completion", "chosen"]
        )
        turns = [each for key in keys for each in entries(record.get(key), (key,))]
        if not turns and record.get("conversations"):
            return QwenVlFinetune().read_conversations(record, roots)
        if not turns or not all(isinstance(turn, Mapping) for _, turn in turns):
            raise RejectedError("it needs a list of messages under messages or prompt")
        column = "images" if record.get("image") is None else "image"
        images = entries(record.get(column), (column,))
        found = Interpretation()
        found.tasks += (self.task("image", {"image": s}, at, roots) for at, s in images)
        messages, slots, placed = [], 0, False
        for address, turn in turns:
            if field_of(turn, "role") not in _ROLES:
                raise RejectedError(f"it does not know the role {turn['role']!r:.60}")
            content = turn.get("content")
            if isinstance(content, str):  # the first such question gets all the images
                count = len(images) if turn["role"] == "user" and not placed else 0
                placed |= turn["role"] == "user"
                content = [{"type": "image"}] * count + [{"type": "text", "text": content}]
            parts = []
            for at, part in entries(content, (*address, "content")):
                declared = field_of(part, "type", "a part")
                slots += declared == "image" and part.get("image") is None
                parts.append(self._part(part, at, roots, found, bool(images)))
            messages.append({**{k: v for k, v in turn.items() if v is not None}, "content": parts})
        if images and slots != len(images):
            raise RejectedError(f"it has {slots} places for {len(images)} images")
        if record.get("videos") or record.get("video"):
            found.remarks.append("records with a column of videos, which TRL does not read")
        found.chat = Chat(messages, template_keywords(record))
        return found

    def _part(
        self,
        part: Mapping[str, Any],
        at: Address,
        roots: Roots,
        found: Interpretation,
        has_column: bool,
    ) -> dict[str, Any]:
        """Adds the part's media to the found. Its other keys, such as ``fps``, have no effect."""
        declared = part["type"]
        if declared not in ("image", "image_url", "video"):
            return {key: value for key, value in part.items() if value is not None}
        kind: Kind = "video" if declared == "video" else "image"
        key = next(
            (k for k in (declared, "url", "path", "base64") if part.get(k) is not None), None
        )
        if key is not None:
            if declared == "image" != key:
                found.remarks.append(f"image parts with {key}, which TRL's collator refuses")
            source = part[key]
            if key == "image_url" and isinstance(source, Mapping):
                source = field_of(source, "url", key)
            found.tasks.append(self.task(kind, {kind: source}, (*at, key), roots))
        elif not (declared == "image" and has_column):
            raise RejectedError(f"a part of the type {declared!r} names no file")
        return {"type": kind, kind: ""}

    def measure(self, task: MediaTask, job: Job, load: Measurer) -> Measured:
        rules = job.rules.processor
        samples = rules is not None and (rules.fps or rules.num_frames)
        if samples and isinstance(task.part[task.kind], list):
            raise InvalidElementError("this processor samples frames, and refuses a list of them")
        measure, repairs = load(task.part)
        damage = [repair for repair in repairs if repair.kind != "frames_repeated"]
        if rules and rules.per_clip and (measure.shape.frames == 1 or damage != repairs):
            raise InvalidElementError("this processor refuses a video of so few frames")
        return measure, damage

    def open_image(self, data: bytes, model: Model | None) -> None:
        fetch = model and getattr(model.processor.image_processor, "fetch_images", None)
        if fetch:  # the installed release knows best
            if getattr(fetch(base64.b64encode(data).decode()), "ndim", 3) > 3:
                raise RejectedError(_ANIMATED)
            return
        with_pillow(data)
        image = Image.open(io.BytesIO(data))
        if image.format not in _DECODED_FORMATS:
            raise RejectedError(f"transformers 5 cannot decode {image.format}")
        if _DECODED_FORMATS[image.format] and getattr(image, "is_animated", False):
            raise RejectedError(_ANIMATED)


class QwenVlFinetune(Transformers):
    """The ``LazySupervisedDataset`` of QwenLM/Qwen3-VL, on transformers 4.57."""

    name = title = "qwen-vl-finetune"
    follows = MappingProxyType({"QwenLM/Qwen3-VL": "at 9658872", "transformers": "4.57"})
    takes = ("fps", "min_pixels", "max_pixels", "min_frames", "max_frames")
    file_reader, reads_packs = "json", True
    budgets: Mapping[str, float] = _FINETUNE_BUDGETS
    forms = Forms(image=(PATH,), video=(PATH,))

    def configure(self, config: Mapping[str, Any]) -> None:
        self.budgets = budgets_in(config, _FINETUNE_BUDGETS)

    def reads_by_line(self, file_name: str) -> bool:
        return file_name.endswith(".jsonl")

    def interpreter(self, path: Path, root: Path | None) -> Interpreter:
        return self.guarded(partial(self.read_conversations, roots=Roots(root or Path.cwd())))

    def read_conversations(self, record: Mapping[str, Any], roots: Roots) -> Interpretation:
        if not record.get("conversations"):
            raise RejectedError("it needs a list of turns under conversations")
        found, messages = Interpretation(), list[dict[str, Any]]()
        for turn in list_in(record["conversations"], "conversations"):
            value = field_of(turn, "value")
            if field_of(turn, "from") == "human":
                text = text_in(value, "a question")
                messages.append({"role": "user", "content": _question_parts(text)})
            else:
                text = str(value)  # as the template writes a number, or null
                messages.append({"role": "assistant", "content": [{"type": "text", "text": text}]})
        if any(turn["from"] in ("user", "system") for turn in record["conversations"]):
            found.remarks.append('records with a "user" or "system" turn, learned as an answer')
        if any(turn["value"] is None for turn in record["conversations"]):
            found.remarks.append('records with a null answer, learned as the word "None"')
        for kind in ("image", "video"):
            for address, source in entries(record.get(kind) or None, (kind,)):
                found.tasks.append(self.task(kind, {kind: source}, address, roots))
            tags = sum(part["type"] == kind for each in messages for part in each["content"])
            if tags != (given := found.count(kind)):
                detail = f'{tags} <{kind}> tags in turns from "human", for {given} under "{kind}"'
                found.faults.append(("tag_mismatch", detail))
        for key in filter(record.get, ("images", "videos", "video_frames")):
            found.remarks.append(f"records with {key}, which qwen-vl-finetune does not read")
        found.chat = Chat(messages, {})
        return found

    def rules(self, rules: Rules, factor: int) -> Rules:
        if rules.processor is None:
            return rules
        budgets = self.budgets
        processor = replace(
            rules.processor,
            video_pixels=PixelRange(budgets["video_min_pixels"], budgets["video_max_pixels"]),
            min_frames=int(budgets["video_min_frames"]),
            max_frames=int(budgets["video_max_frames"]),
            fps=rules.processor.fps and budgets["video_fps"],
        )
        return replace(rules, processor=processor)

    def measure(self, task: MediaTask, job: Job, load: Measurer) -> Measured:
        bounds, processor = ("min_pixels", "max_pixels"), job.rules.processor
        if task.kind == "image":
            part = with_defaults(task.part, {bound: self.budgets[bound] for bound in bounds})
        elif processor is not None and not processor.fps:  # it takes every frame, whatever is asked
            part = {"video": task.part["video"]}
        else:  # its min_pixels and max_pixels are for images alone
            part = {key: value for key, value in task.part.items() if key not in bounds}
            if processor is None:
                part = with_defaults(part, self._video_budget_as_part(job))
        return super().measure(task._replace(part=part), job, load)

    def _video_budget_as_part(self, job: Job) -> dict[str, float]:
        """The trainer's video budgets as a part's keys, for a rough count without a processor.

        Qwen3-VL's pixel budgets cover all the frames together.
        """
        family = likely_family(job.factor, job.rules.spatial_merge_size)
        frames = self.budgets["video_max_frames"] if family.budget_is_per_clip else 1
        return {
            **{key: self.budgets[f"video_{key}"] for key in ("fps", "min_frames", "max_frames")},
            **{key: self.budgets[f"video_{key}"] // frames for key in ("min_pixels", "max_pixels")},
        }

    def open_image(self, data: bytes, model: Model | None) -> None:
        with_pillow(data)


def _question_parts(text: str) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for piece in _TAG.split(text):
        if _TAG.fullmatch(piece):
            parts.append({"type": piece[1:-1], piece[1:-1]: ""})
        elif piece.strip():
            parts.append({"type": "text", "text": piece.strip()})
    return parts
