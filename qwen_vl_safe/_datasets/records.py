"""A dataset's rows and records, the media that they name, and what checking those gives back."""

from __future__ import annotations

import ast
import base64
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.kinds import Kind

UNDECODABLE = "\udcff"  # stands for bytes that are not valid in the file's encoding
_HAS_UNDECODABLE = re.compile("[\udc80-\udcff]")

Severity = Literal["error", "repaired", "unchecked"]
Address = tuple[str | int, ...]  # the keys and indices that lead to a value in a record
Fault = tuple[str, str]  # the kind and detail of a problem that is found without loading

_MEDIA_TYPES = {".png": "image/png", ".mp4": "video/mp4"}
_SOURCE_KEYS = ("url", "path", "base64", "video", "image")


class Row(NamedTuple):
    value: Any = None
    line: int | None = None
    text: str = ""
    error: str | None = None

    def checked(self) -> Row:
        if not self.text.isascii() and _HAS_UNDECODABLE.search(self.text):
            return self._replace(error="the text is not valid UTF-8; save the file as UTF-8")
        return self


class Flaw(NamedTuple):
    """A fault for which other programs refuse a file, though we can read its records."""

    line: int | None
    detail: str
    rest_unread: bool = False
    record: int | None = None  # if it is not the one that was read last


class Box(NamedTuple):
    """A box or a point that a record marks on one of its images."""

    corners: list[float]  # x and y of one point, or of two opposite corners
    label: str
    # "model" is thousandths at patch size 16, and the resized image's pixels at 14.
    units: Literal["thousandths", "shares", "stored pixels", "model"]


class MediaTask(NamedTuple):
    kind: Kind
    part: dict[str, Any]
    address: Address = ()  # of its source
    counts: bool = True  # False for media of a rejected answer, which adds no tokens
    boxes: Sequence[Box] = ()


class AudioTask(NamedTuple):
    part: dict[str, Any]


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
    indices: Sequence[int] = ()  # of the frames, if the trainer picks them in a way of its own


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    keywords: Mapping[str, Any]  # for the template
    objects: Mapping[str, Any] | None = None  # ms-swift's boxes and their names
    packed_with: Sequence[Chat] = ()  # the other conversations of its pack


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
    severity: Severity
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


def is_pack(value: object) -> bool:
    """Whether a row is a list of records that qwen-vl-finetune joins into one sample."""
    if not isinstance(value, list):
        return False
    return any(isinstance(each, Mapping) and "conversations" in each for each in value)


def with_copies(record: Any, copies: Iterable[Copy]) -> Any:
    """Changes the record in place, and returns it."""
    for address, path in copies:
        record = _put(record, address, path)
    return record


def _put(value: Any, address: Address, path: str) -> Any:
    if not address:
        return _in_place_of(value, path)
    step, rest = address[0], address[1:]
    if isinstance(value, str) and isinstance(step, str):  # ms-swift's <img>path</img>
        return value.replace(step, f"<img>{path}</img>")
    if isinstance(value, str):  # a conversation that is stored as text
        try:
            turns = json.loads(value)
        except json.JSONDecodeError:
            turns = ast.literal_eval(value)
        return json.dumps(_put(turns, address, path), ensure_ascii=False)
    value[step] = _put(value[step], rest, path)
    return value


def _in_place_of(source: Any, path: str) -> Any:
    """The value that replaces a damaged source.

    Media that the record held as bytes stays bytes, since a table's column must keep its type.
    """
    if isinstance(source, bytes):
        return Path(path).read_bytes()
    if not isinstance(source, dict):
        return path
    if source.get("bytes") is not None:
        named = {"path": path} if "path" in source else {}
        return {**source, "bytes": Path(path).read_bytes(), **named}
    if source.get("data") is not None:
        data = base64.b64encode(Path(path).read_bytes()).decode()
        return {**source, "data": data, "media_type": _MEDIA_TYPES[Path(path).suffix]}
    key = next((key for key in _SOURCE_KEYS if source.get(key) is not None), "path")
    return {**source, key: _in_place_of(source.get(key), path)}
