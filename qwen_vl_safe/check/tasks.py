"""What goes to a checking worker, and what comes back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.parts import Kind

Address = tuple[str | int, ...]  # the keys and indices that lead to a value in a record
Fault = tuple[str, str]  # the kind and detail of a problem that is found without loading


class MediaTask(NamedTuple):
    kind: Kind
    part: dict[str, Any]
    address: Address = ()  # of its source
    counts: bool = True  # False for media of a rejected answer, which adds no tokens


class AudioTask(NamedTuple):
    source: Any


class Episode(NamedTuple):
    number: int
    start_s: float
    length: int  # in frames


class EpisodesTask(NamedTuple):
    """A LeRobot video file."""

    path: str
    episodes: list[Episode]
    fps: float


class DataFileTask(NamedTuple):
    """A LeRobot Parquet file of states and actions."""

    path: str
    episodes: list[Episode]
    fps: float


class Measure(NamedTuple):
    """An image or video as the model gets it."""

    kind: Kind
    shape: Shape
    times: Sequence[float] = ()  # of the frames, as the processor will be told them
    stored_size: Size | None = None


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    keywords: Mapping[str, Any]  # for the template
    objects: Mapping[str, Any] | None = None  # ms-swift's boxes and their names


class LengthTask(NamedTuple):
    chat: Chat
    measures: list[Measure]


Task = MediaTask | AudioTask | EpisodesTask | DataFileTask | LengthTask


@dataclass(frozen=True)
class Record:
    number: int
    line: int | None = None
    tasks: tuple[Task, ...] = ()
    faults: tuple[Fault, ...] = ()
    remarks: tuple[str, ...] = ()
    chat: Chat | None = None
    dataset: str | None = None


class Problem(NamedTuple):
    severity: Literal["error", "repaired"]
    kind: str
    detail: str
    episodes: tuple[int, ...] = ()  # empty: all that the task holds


class Copy(NamedTuple):
    """An intact file that takes a damaged source's place."""

    address: Address
    path: str


class Verdict(NamedTuple):
    problems: list[Problem]
    seconds: Sequence[float] = ()
    tokens: int = 0
    missing: bool = False
    measure: Measure | None = None
    copies: Sequence[Copy] = ()
    remarks: Sequence[str] = ()
