"""A row, read into typed turns and parts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from qwen_vl_safe._request.kinds import Kind

Address = tuple[str | int, ...]  # the keys and indices that lead to a value in a row
Json = Mapping[str, object]
RefusalKind = Literal["malformed_record", "unknown_layout", "tag_mismatch"]


class RefusedError(Exception):
    """The row is not understood. The message has the word in question, and what to do."""

    def __init__(self, detail: str, kind: RefusalKind = "malformed_record") -> None:
        super().__init__(detail)
        self.kind = kind


class Purpose(Enum):
    """What kind of data a record is. Only the first has something to learn by imitation."""

    SUPERVISED = "supervised"
    PREFERENCE = "preference data"
    UNDESIRABLE = "examples that a weight or a false 'label' marks as not to be learned"
    PROMPT = "prompts without an answer to learn, as for RL or evaluation"
    MEDIA = "media without a conversation"


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Medium:
    """An image, a video or a sound."""

    kind: Kind
    source: object  # with its root applied; None for a slot that a column has yet to fill
    settings: Json = field(default_factory=dict)  # such as ``fps`` and ``max_pixels``
    address: Address = ()  # of its source
    promised_s: float | None = None  # the length of a range that ``start`` and ``end`` gave
    sound_of: Address | None = None  # the video whose sound track this is

    @property
    def part(self) -> dict[str, object]:
        """The content part that loads it."""
        return {**self.settings, "type": self.kind, self.kind: self.source}


Part = Text | Medium


class Named(NamedTuple):
    """A source that a layout has found in some place of its own, and puts among the parts."""

    kind: Kind
    source: object


class ToolCall(NamedTuple):
    name: str
    arguments: Json
    id: object = None
    is_own_turn: bool = False  # as ms-swift and LLaMA-Factory write calls


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[Part, ...]
    calls: tuple[ToolCall, ...] = ()
    reasoning: str | None = None
    weight: float = 1.0  # an answer is learned unless this is 0
    is_plain_text: bool = False  # its content was a text, and not a list of parts
    extras: Json = field(default_factory=dict)  # such as ``name``, which a template may show

    @property
    def is_learned(self) -> bool:
        return self.role == "assistant" and self.weight != 0

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def media(self) -> list[Medium]:
        return [part for part in self.parts if isinstance(part, Medium)]


class Box(NamedTuple):
    """A box or a point that a record marks on one of its images."""

    corners: list[float]  # x and y of one point, or of two opposite corners
    label: str
    # The last two are those of the image before EXIF turns it. "model" is the family's unit.
    units: Literal["thousandths", "model", "shares", "stored pixels"]
    image: int = 0  # which of the record's images, from 0


class Objects(NamedTuple):
    """What takes the place of a record's ``<ref-object>`` and ``<bbox>`` tags, in order."""

    names: list[str]
    boxes: list[Box]


@dataclass(frozen=True)
class Record:
    turns: tuple[Turn, ...]
    layout: str
    purpose: Purpose
    tools: tuple[Json, ...] = ()
    switches: Json = field(default_factory=dict)  # for the template, such as ``enable_thinking``
    objects: Objects | None = None
    hears_videos: bool = False  # it says that the model needs the sound of its videos
    reference: object = None  # what a prompt's result is compared with, from a column of its own
    unseen: tuple[Medium, ...] = ()  # in no turn, such as those of a rejected answer
    unread: tuple[str, ...] = ()  # see Note [A closed reader]
    # A call's own list of messages, which goes to the template as transformers would pass it.
    is_verbatim: bool = False

    @property
    def media(self) -> Iterator[Medium]:
        """Those that the model sees, in order."""
        for turn in self.turns:
            yield from turn.media
