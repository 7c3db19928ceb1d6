"""Ovis 2.5's ``ConversationDataset``. It reads media itself, and ``run`` has no adapter for it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from qwen_vl_safe._datasets.tasks import MediaTask
from qwen_vl_safe._frameworks.interpretation import (
    Interpretation,
    Interpreter,
)
from qwen_vl_safe._frameworks.rules import (
    ANY_SIZE,
    FRAMES,
    PATH,
    Forms,
    Measured,
    Measurer,
    RejectedError,
    Trainer,
    entries,
    field_of,
    list_in,
    text_in,
)
from qwen_vl_safe._records.roots import Roots
from qwen_vl_safe._request.job import Job

_ROLES = ("system", "human", "gpt", "ignored_gpt")


class Ovis(Trainer):
    name, title = "ovis", "Ovis"
    follows = MappingProxyType({"Ovis": "2.5"})
    counts_tokens, takes = False, ()
    samples_like_upstream = has_adapter = turns_images = False
    file_reader = "json"
    forms = Forms(image=(PATH,), video=(PATH, FRAMES), frame=(PATH,))

    def reads_by_line(self, file_name: str) -> bool:
        return False

    def interpreter(self, path: Path, root: Path | None) -> Interpreter:
        return self.guarded(partial(self._read, roots=Roots(root or path.parent)))

    def _read(self, record: Mapping[str, Any], roots: Roots) -> Interpretation:
        turns = list_in(record.get("conversations"), "conversations")
        if not turns or any(field_of(turn, "from") not in _ROLES for turn in turns):
            raise RejectedError(f"it needs turns, each from one of {', '.join(_ROLES)}")
        found = Interpretation()
        # It asks which key is there, so an empty one hides those after it.
        key = next((key for key in ("image", "video_frames", "video") if key in record), None)
        if key is not None and not record[key]:
            raise RejectedError(f"{key} is empty or null; leave the key out")
        if key == "image":
            for address, source in entries(record[key], (key,)):
                found.tasks.append(self.task("image", {"image": source}, address, roots))
        elif key is not None:
            if isinstance(record[key], list) != (key == "video_frames"):
                raise RejectedError("video must be one path, and video_frames a list of them")
            found.tasks.append(self.task("video", {"video": record[key]}, (key,), roots))
        for kind in ("image", "video"):
            tags = sum(text_in(turn.get("value")).count(f"<{kind}>") for turn in turns)
            found.require_tags(kind, tags, found.count(kind))
        return found

    def measure(self, task: MediaTask, job: Job, load: Measurer) -> Measured:
        measure, repairs = load({**task.part, **ANY_SIZE})
        return measure, [repair for repair in repairs if repair.kind != "frames_repeated"]

    def open_video(self, data: bytes | str, frames: int) -> None:
        raise RejectedError("its reader raises on damage, or repeats a frame in silence")
