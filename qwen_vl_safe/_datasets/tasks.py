"""What checking a row takes, and what it gives back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qwen_vl_safe._datasets.findings import Copy, Severity
from qwen_vl_safe._records.boxes import BoxSpace
from qwen_vl_safe._records.record import Address, Box, Record
from qwen_vl_safe._request.geometry import Shape
from qwen_vl_safe._request.kinds import Kind

Fault = tuple[str, str]  # the kind and detail of a problem that is found without loading


class MediaTask(NamedTuple):
    kind: Kind
    part: dict[str, Any]
    address: Address = ()  # of its source
    counts: bool = True  # False for media of a rejected answer, which adds no tokens
    boxes: Sequence[Box] = ()
    promised_s: float | None = None  # as ``Medium`` has it


class AudioTask(NamedTuple):
    part: dict[str, Any]
    counts: bool = True
    promised_s: float | None = None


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
    frame: BoxSpace | None = None  # of an image that has boxes
    indices: Sequence[int] = ()  # of the frames, if the trainer picks them in a way of its own


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    keywords: Mapping[str, Any]  # for the template
    objects: Mapping[str, Any] | None = None  # ms-swift's boxes and their names
    packed_with: Sequence[Chat] = ()  # the other conversations of its pack


class LengthTask(NamedTuple):
    chat: Chat
    measures: list[Measure]
    records: Sequence[Record] = ()  # if it is our own plan for them that counts


Task = MediaTask | AudioTask | EpisodesTask | DataFileTask | LengthTask


@dataclass(frozen=True)
class Workload:
    """All that checking one row takes."""

    number: int
    line: int | None = None
    tasks: tuple[Task, ...] = ()
    faults: tuple[Fault, ...] = ()
    remarks: tuple[str, ...] = ()
    chat: Chat | None = None
    records: Sequence[Record] = ()
    unread: Sequence[str] = ()  # columns
    dataset: str | None = None


class Problem(NamedTuple):
    severity: Severity
    kind: str
    detail: str
    episodes: tuple[int, ...] = ()  # empty: all that the task holds


class Verdict(NamedTuple):
    problems: list[Problem]
    seconds: Sequence[float] = ()
    tokens: int = 0
    missing: bool = False
    measure: Measure | None = None
    copies: Sequence[Copy] = ()
    remarks: Sequence[str] = ()
    learned: int | None = None  # how many of the tokens have a label, if that is known
