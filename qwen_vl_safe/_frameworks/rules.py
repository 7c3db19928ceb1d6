"""The rules by which ``check`` judges a record. Each trainer's class says where it differs."""

from __future__ import annotations

import importlib.metadata
import io
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import av
import numpy as np
from PIL import Image

from qwen_vl_safe._datasets.rows import Flaw
from qwen_vl_safe._datasets.tables import TableFile
from qwen_vl_safe._datasets.tasks import Chat, Measure, MediaTask
from qwen_vl_safe._frameworks.interpretation import (
    Interpretation,
    Interpreter,
    rooted_task,
)
from qwen_vl_safe._inputs.chat import PLAIN_CONVERSATION, blaming_the_record, split_template
from qwen_vl_safe._records import cells
from qwen_vl_safe._records.cells import shape_of
from qwen_vl_safe._records.record import Address
from qwen_vl_safe._records.roots import Roots
from qwen_vl_safe._request.geometry import Rules, Size
from qwen_vl_safe._request.job import Job, Rendering
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe._request.parts import source_in
from qwen_vl_safe._runtime.signals import keeping_interrupts
from qwen_vl_safe._sources.names import is_inline, is_remote
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video.pyav.versions import open_container
from qwen_vl_safe.errors import DecodeError, RequestError, is_machine_fault, summary_of
from qwen_vl_safe.repairs import Repair

if TYPE_CHECKING:
    from qwen_vl_safe._inputs.sizing import SizingMode
    from qwen_vl_safe._models.model import Model


FileReader = Literal["ours", "json", "datasets", "datasets 4.0"]
Measured = tuple[Measure, list[Repair]]
Measurer = Callable[[Mapping[str, Any]], Measured]  # loads a part by this package's rules

REJECTED = "trainer_rejects"
DOCUMENT = "document"  # the role that plain text for pretraining has in a Chat
PATH, HTTP, FILE_URL, BASE64 = "a path", "an HTTP URL", "a file:// URL", "base64"
STORED, FRAMES = "{bytes, path}", "a list of frames"
IMAGE_SLOT = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO_SLOT = "<|vision_start|><|video_pad|><|vision_end|>"
# With this, loading shows the damage and applies none of upstream's limits.
ANY_SIZE = {"resized_height": 56, "resized_width": 56}


class VideoHeader(NamedTuple):
    """What the container claims, which need not be so."""

    size: Size
    frames: int  # 0 if it does not say
    packets: int  # counted only then
    fps: float
    duration_s: float
    start_s: float


def video_header(source: Any, job: Job) -> VideoHeader:
    with open_source(source, job.options, job.deadline) as blob:
        try:
            with keeping_interrupts(), open_container(blob.cursor()) as container:
                stream = container.streams.video[0]
                base = stream.time_base or 0
                packets = 0 if stream.frames else sum(p.size > 0 for p in container.demux(stream))
                fps = float(stream.average_rate or stream.guessed_rate or 1)
                return VideoHeader(
                    Size(stream.codec_context.height, stream.codec_context.width),
                    stream.frames,
                    packets,
                    fps,
                    float((stream.duration or 0) * base) or packets / fps,
                    float((stream.start_time or 0) * base),
                )
        except (av.FFmpegError, IndexError) as error:
            if is_machine_fault(error):
                raise
            raise DecodeError(f"PyAV cannot read it ({summary_of(error)})") from error


def with_pillow(data: bytes) -> None:
    Image.open(io.BytesIO(data)).convert("RGB")


def with_pyav(data: bytes | str) -> None:
    """Decodes a video as a trainer would.

    It avoids our ``open_container``, which accepts tags that a trainer's own call refuses.
    """
    with av.open(io.BytesIO(data) if isinstance(data, bytes) else data, "r") as container:
        promised = container.streams.video[0].frames
        if sum(1 for _ in container.decode(video=0)) < promised:
            raise EOFError("it gives fewer frames than its header counts")


def with_torchcodec(data: bytes | str, frames: int) -> None:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(data, num_ffmpeg_threads=1)
    for index in np.linspace(0, len(decoder) - 1, frames).round().astype(int).tolist():
        decoder.get_frame_at(index)


class Forms(NamedTuple):
    """The forms in which a record may name an image, a video and a frame."""

    image: Collection[str] = ()
    video: Collection[str] = ()
    frame: Collection[str] = ()


class RejectedError(Exception):
    """The trainer raises on this record, or drops it."""


class Trainer:
    """One trainer's rules. An instance is sent to workers, so it holds only plain settings."""

    name: str | None = None
    title = "qwen-vl-safe"
    follows: Mapping[str, str] = MappingProxyType({})  # the release of each distribution
    sizing: SizingMode | None = "upstream"  # None: the processor's limits play no part
    counts_tokens = True
    why_not_counted = "does not use a Qwen-VL processor"  # it follows the title
    takes: Collection[str] | None = None  # the part defaults that it has a setting for; None: all
    samples_like_upstream = True  # if not, damage in any frame may meet it
    has_adapter = True  # so ``run`` reaches it
    turns_images: bool | None = None  # by their EXIF tag; None: as the options say
    rendering = Rendering()  # of a video's frames
    cutoff_len: int | None = None  # it cuts a record that has more tokens
    forms = Forms()

    # How it reads its file. Up to 4.0, ``datasets`` refuses a column of several types.
    file_reader: FileReader = "ours"
    keeps_empty_cells = False  # in CSV, as text; if not, they are null
    reads_packs = False

    def basis(self) -> str:
        """Tells the user which releases these rules follow, and which others are installed."""
        followed = " and ".join(f"{name} {release}" for name, release in self.follows.items())
        sentences = [f"Judged by the rules of {followed}."]
        for name, release in self.follows.items():
            try:
                installed = importlib.metadata.version(name)
            except importlib.metadata.PackageNotFoundError:
                continue
            if not f"{installed}.".startswith(f"{release}."):
                sentences.append(f"The installed {name} is {installed}, which may differ.")
        if not self.counts_tokens:
            sentences.append(f"No tokens are counted, since {self.title} {self.why_not_counted}.")
        return " ".join(sentences)

    def configure(self, config: Mapping[str, Any]) -> None:
        """Takes the settings of its training YAML."""
        raise RequestError("a training YAML needs --for llamafactory or --for qwen-vl-finetune")

    def configured_datasets(self) -> list[Path]:
        """The files that its training YAML names."""
        return []

    def reads_by_line(self, file_name: str) -> bool | None:
        """Whether the trainer takes this file for JSON Lines. None if it goes by the content."""
        return None

    def objections_to_order(self, path: Path, table: TableFile) -> Iterator[Flaw]:
        """The faults that the trainer finds only because of the order of the records."""
        return iter(())

    def interpreter(self, path: Path, root: Path | None) -> Interpreter:
        """How it reads the rows of this file."""
        raise RequestError(f"{self.title} cannot read {path}: it is not a {self.title} dataset")

    def rules(self, rules: Rules, factor: int) -> Rules:
        return rules

    def measure(self, task: MediaTask, job: Job, load: Measurer) -> Measured:
        return load(task.part)

    def text(self, chat: Chat, measures: list[Measure], model: Model) -> str:
        """The prompt, with one pad token for each image and video."""
        return render_parts(model, chat)

    def open_image(self, data: bytes, model: Model | None) -> None:
        """Raises if the trainer's own decoder would, on an image that the record names."""
        with_pillow(data)

    def open_video(self, data: bytes | str, frames: int) -> None:
        """Raises if the trainer's own decoder would."""
        with_torchcodec(data, frames)

    def guarded(self, read: Callable[[Mapping[str, Any]], Interpretation]) -> Interpreter:
        """Only a ``RejectedError`` is the record's fault, so ``read`` checks each field it uses."""

        def interpret(record: object) -> Interpretation:
            if not isinstance(record, Mapping):
                detail = f"found {shape_of(record)}; expected an object"
                return Interpretation(faults=[("unknown_layout", detail)])
            try:
                return read(record)
            except RejectedError as error:
                return Interpretation(faults=[(REJECTED, f"{self.title} cannot use it: {error}")])

        return interpret

    def task(self, kind: Kind, part: Mapping[str, Any], at: Address, roots: Roots) -> MediaTask:
        """Makes the task as ``rooted_task`` does, but refuses a form that the trainer lacks."""
        source = source_in(part, kind)
        self._require_form(kind, source)
        for frame in source if isinstance(source, list) else ():
            self._require_form("frame", frame)
        return rooted_task(kind, part, at, roots)

    def _require_form(self, what: str, source: Any) -> None:
        if (form := _form_of(source)) not in (allowed := getattr(self.forms, what)):
            raise RejectedError(f"{what}s must be {' or '.join(allowed)}, not {form}")


class OwnLoader(Trainer):
    """This package's own rules, for a check without ``--for``."""


class LeRobot(Trainer):
    name, title = "lerobot", "LeRobot"
    follows = MappingProxyType({"lerobot": "0.7"})
    counts_tokens, takes = False, ()


def _form_of(source: Any) -> str:
    if isinstance(source, list):
        return FRAMES
    if isinstance(source, bytes) or (isinstance(source, Mapping) and "bytes" in source):
        return STORED
    if not isinstance(source, str):
        return _type_of(source)
    if source.startswith("file://"):
        return FILE_URL
    if is_remote(source):
        return HTTP if source.startswith(("http://", "https://")) else "another kind of URL"
    return BASE64 if is_inline(source) else PATH


def _type_of(value: object) -> str:
    return "null" if value is None else f"a {type(value).__name__}"


def text_in(value: object, what: str = "a message's content") -> str:
    if not isinstance(value, str):
        raise RejectedError(f"{what} must be text, not {_type_of(value)}")
    return value


def list_in(value: object, what: str) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        raise RejectedError(f"{what} must be a list, not {_type_of(value)}")
    return value


def object_in(value: object, what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise RejectedError(f"{what} must be an object, not {_type_of(value)}")
    return value


def field_of(value: object, key: str, what: str = "a turn") -> Any:
    fields = object_in(value, what)
    if key not in fields:
        raise RejectedError(f"{what} has no {key!r:.60}")
    return fields[key]


def rounds_in(history: object) -> list[Sequence[Any]]:
    """The earlier questions and answers of a record that has only one of its own."""
    rounds = [list_in(pair, "a round of history") for pair in list_in(history, "history")]
    if any(len(pair) != 2 for pair in rounds):
        raise RejectedError("a round of history must be a question and its answer")
    return rounds


def as_json(value: object, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:  # a Parquet file can hold bytes and dates
        raise RejectedError(f"{what} cannot be written as JSON ({error})") from error


def entries(value: object, at: Address) -> Sequence[tuple[Address, Any]]:
    """A column's entries, which each trainer goes on to use with as few checks as it really has."""
    return cells.entries(value, at)


def render_parts(model: Model, chat: Chat, add_generation_prompt: bool = False) -> str:
    template, _ = split_template(model.processor, chat.keywords, add_generation_prompt)
    return template.render_whole(chat.messages, 0)


def render_text(
    model: Model,
    messages: list[dict[str, Any]],
    keywords: Mapping[str, object],
    add_generation_prompt: bool = False,
) -> str:
    """Renders the template alone, for trainers that write the pad tokens into the text."""
    template, _ = split_template(model.processor, keywords, add_generation_prompt)
    return blaming_the_record(
        "the chat template rejects it",
        lambda: template.render(messages),
        lambda: split_template(model.processor, {}, False)[0].render(PLAIN_CONVERSATION),
    )


def replace_in_order(messages: list[dict[str, Any]], tag: str, texts: list[str]) -> None:
    """Puts the texts in place of the first tags. Further tags stay as they are."""
    left = iter(texts)
    for message in messages:
        first, *rest = message["content"].split(tag)
        message["content"] = first + "".join(next(left, tag) + piece for piece in rest)
