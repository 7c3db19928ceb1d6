"""verl 0.9's ``RLHFDataset``."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._datasets import layouts
from qwen_vl_safe._datasets.layouts import Layout, Reading, Roots, entries
from qwen_vl_safe._datasets.records import Chat, Measure
from qwen_vl_safe._frameworks.rules import (
    BASE64,
    FILE_URL,
    FRAMES,
    HTTP,
    PATH,
    STORED,
    Forms,
    RejectedError,
    Trainer,
)

if TYPE_CHECKING:
    from qwen_vl_safe._inputs.lengths import Model


class Verl(Trainer):
    name, title = "verl", "verl"
    follows = MappingProxyType({"verl": "0.9"})
    turns_images, file_reader = False, "datasets"
    forms = Forms(
        image=(PATH, HTTP, FILE_URL, BASE64, STORED),
        video=(PATH, HTTP, FILE_URL, FRAMES),
        frame=(PATH, HTTP, FILE_URL, BASE64),
    )

    def layout(self, path: Path, root: Path | None) -> Layout:
        return self.guarded(partial(self._read, roots=Roots(root or Path.cwd())))

    def _read(self, record: Mapping[str, Any], roots: Roots) -> Reading:
        if not (isinstance(record.get("prompt"), list) and record["prompt"]):
            raise RejectedError("it needs a list of messages under prompt")
        own = {key: record.get(key) for key in ("prompt", "images", "videos", "audios")}
        for kind in ("image", "video"):
            if not isinstance(own[f"{kind}s"] or [], list):
                raise RejectedError(f"{kind}s must be a list")
            for address, entry in entries(own[f"{kind}s"], ()):
                part = entry if isinstance(entry, Mapping) else {kind: entry}
                if kind == "image" and part.get("bytes", b"") is None:
                    raise RejectedError("an image's bytes are null, and it does not try the path")
                self.task(kind, part, address, roots)
        reading = layouts.interpret(own, roots)
        if not (own["images"] or own["videos"] or own["audios"]):  # then a tag is only text
            reading.faults = [fault for fault in reading.faults if fault[0] != "tag_mismatch"]
            if reading.chat and not reading.tasks:
                reading.chat = lambda: Chat(record["prompt"], {})
        return reading

    def text(self, chat: Chat, measures: list[Measure], model: Model) -> str:
        return model.render_parts(chat, add_generation_prompt=True)
