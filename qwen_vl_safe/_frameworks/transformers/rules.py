"""A processor's ``apply_chat_template``, as TRL calls it; and qwen-vl-finetune's LLaVA layout."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._datasets import layouts
from qwen_vl_safe._datasets.layouts import Layout, Reading, Roots, entries
from qwen_vl_safe._datasets.records import Address, Chat, MediaTask
from qwen_vl_safe._frameworks.rules import (
    BASE64,
    FRAMES,
    HTTP,
    PATH,
    STORED,
    Forms,
    Measured,
    Measurer,
    RejectedError,
    Trainer,
)
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe.errors import InvalidElementError

if TYPE_CHECKING:
    from qwen_vl_safe._inputs.lengths import Model

_ROLES = ("system", "user", "assistant", "tool")


class Transformers(Trainer):
    name, title, sizing = "transformers", "transformers", "processor"
    takes = ("fps", "nframes", "min_pixels", "max_pixels", "min_frames", "max_frames")
    samples_like_upstream = run_repairs_lists = False
    forms = Forms(
        image=(PATH, HTTP, BASE64, STORED),
        video=(PATH, HTTP, FRAMES),
        frame=(PATH, HTTP, BASE64),
    )

    def layout(self, path: Path, root: Path | None) -> Layout:
        return self.guarded(partial(self._read, roots=Roots(root or Path.cwd())))

    def _read(self, record: Mapping[str, Any], roots: Roots) -> Reading:
        keys = (
            ["messages"]
            if record.get("messages") is not None
            else ["prompt", "completion", "chosen"]
        )
        turns = [each for key in keys for each in entries(record.get(key), (key,))]
        if not turns and record.get("conversations"):
            return layouts.interpret(record, roots)
        if not turns or not all(isinstance(turn, Mapping) for _, turn in turns):
            raise RejectedError("it needs a list of messages under messages or prompt")
        column = "images" if record.get("image") is None else "image"
        images = entries(record.get(column), (column,))
        reading = Reading()
        reading.tasks += (self.task("image", {"image": s}, at, roots) for at, s in images)
        messages, slots, placed = [], 0, False
        for address, turn in turns:
            if turn["role"] not in _ROLES:
                raise RejectedError(f"it does not know the role {turn['role']!r:.60}")
            content = turn.get("content")
            if isinstance(content, str):  # the first such question gets all the images
                count = len(images) if turn["role"] == "user" and not placed else 0
                placed |= turn["role"] == "user"
                content = [{"type": "image"}] * count + [{"type": "text", "text": content}]
            parts = []
            for at, part in entries(content, (*address, "content")):
                slots += part["type"] == "image" and part.get("image") is None
                parts.append(self._part(part, at, roots, reading, bool(images)))
            messages.append({**{k: v for k, v in turn.items() if v is not None}, "content": parts})
        if images and slots != len(images):
            raise RejectedError(f"it has {slots} places for {len(images)} images")
        if record.get("videos") or record.get("video"):
            reading.remarks.append("records with a column of videos, which TRL does not read")
        reading.chat = lambda: Chat(messages, layouts.template_keywords(record))
        return reading

    def _part(
        self, part: Mapping[str, Any], at: Address, roots: Roots, reading: Reading, has_column: bool
    ) -> dict[str, Any]:
        """Adds the part's media to the reading. Its other keys, such as ``fps``, have no effect."""
        declared = part["type"]
        if declared not in ("image", "image_url", "video"):
            return {key: value for key, value in part.items() if value is not None}
        kind: Kind = "video" if declared == "video" else "image"
        key = next(
            (k for k in (declared, "url", "path", "base64") if part.get(k) is not None), None
        )
        if key is not None:
            if declared == "image" != key:
                reading.remarks.append(f"image parts with {key}, which TRL's collator refuses")
            source = part[key]
            source = source["url"] if key == "image_url" and isinstance(source, Mapping) else source
            reading.tasks.append(self.task(kind, {kind: source}, (*at, key), roots))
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
        if fetch:  # newer releases do not decode with Pillow
            fetch(base64.b64encode(data).decode())
        else:
            super().open_image(data, model)
