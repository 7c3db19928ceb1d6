"""verl 0.9's ``RLHFDataset``."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._datasets.tasks import Chat, Measure
from qwen_vl_safe._frameworks.interpretation import (
    Interpretation,
    Interpreter,
    as_we_read,
)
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
    entries,
    render_parts,
)
from qwen_vl_safe._records.reader import RowReader
from qwen_vl_safe._records.roots import Roots
from qwen_vl_safe._request.kinds import VISION_KINDS

if TYPE_CHECKING:
    from qwen_vl_safe._models.model import Model


class Verl(Trainer):
    name, title = "verl", "verl"
    follows = MappingProxyType({"verl": "0.9"})
    turns_images, file_reader = False, "datasets"
    forms = Forms(
        image=(PATH, HTTP, FILE_URL, BASE64, STORED),
        video=(PATH, HTTP, FILE_URL, FRAMES),
        frame=(PATH, HTTP, FILE_URL, BASE64),
    )

    def interpreter(self, path: Path, root: Path | None) -> Interpreter:
        return self.guarded(partial(self._read, roots=Roots(root or Path.cwd())))

    def _read(self, record: Mapping[str, Any], roots: Roots) -> Interpretation:
        if not (isinstance(record.get("prompt"), list) and record["prompt"]):
            raise RejectedError("it needs a list of messages under prompt")
        own = {key: record.get(key) for key in ("prompt", "images", "videos", "audios")}
        for kind in VISION_KINDS:
            if not isinstance(own[f"{kind}s"] or [], list):
                raise RejectedError(f"{kind}s must be a list")
            for address, entry in entries(own[f"{kind}s"], ()):
                part = entry if isinstance(entry, Mapping) else {kind: entry}
                if kind == "image" and part.get("bytes", b"") is None:
                    raise RejectedError("an image's bytes are null, and it does not try the path")
                self.task(kind, part, address, roots)
        found = as_we_read(own, RowReader(roots))
        if not (own["images"] or own["videos"] or own["audios"]):  # then a tag is only text
            is_stray = any(kind == "tag_mismatch" for kind, _ in found.faults)
            return Interpretation(chat=Chat(record["prompt"], {})) if is_stray else found
        contents = [turn.get("content") for turn in record["prompt"] if isinstance(turn, Mapping)]
        if not found.faults and all(isinstance(content, str) for content in contents):
            for kind in VISION_KINDS:  # it adds none that are missing
                tags = sum(str(content).count(f"<{kind}>") for content in contents)
                found.require_tags(kind, tags, found.count(kind))
        found.records = ()
        return found

    def text(self, chat: Chat, measures: list[Measure], model: Model) -> str:
        return render_parts(model, chat, add_generation_prompt=True)
