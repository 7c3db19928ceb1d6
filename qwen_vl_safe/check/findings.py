"""What goes to a checking worker, and what comes back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from qwen_vl_safe._request.parts import Kind

Depth = Literal["quick", "load", "full"]
# Kinds of finding that are about a whole file, and cost no record that was read.
MALFORMED_FILE, UNREAD_REST = "malformed_file", "unread_rest"


@dataclass(frozen=True)
class Finding:
    """One problem. An "error" makes its record unusable; a "repaired" record still loads."""

    record: int  # its position in the dataset, from 0
    severity: Literal["error", "repaired"]
    kind: str  # an error's class, a repair's kind, or a fault of the record's own
    source: str | None
    detail: str
    line: int | None = None  # in a text file, from 1
    episodes: tuple[int, ...] = ()  # in a LeRobot dataset, those affected


class MediaTask(NamedTuple):
    kind: Kind
    part: dict[str, Any]


class Episode(NamedTuple):
    number: int
    start_s: float
    end_s: float  # exclusive


class EpisodesTask(NamedTuple):
    path: str
    episodes: list[Episode]


Task = MediaTask | EpisodesTask


class Problem(NamedTuple):
    severity: Literal["error", "repaired"]
    kind: str
    detail: str
    episodes: tuple[int, ...] = ()  # empty: all that the task holds


class Verdict(NamedTuple):
    problems: list[Problem]
    seconds: Sequence[float] = ()
    tokens: int = 0
    missing: bool = False


@dataclass(frozen=True)
class Record:
    number: int
    line: int | None = None
    tasks: tuple[Task, ...] = ()
    faults: tuple[tuple[str, str], ...] = ()  # kind and detail of those found without loading


@dataclass
class Totals:
    """Counts that stay small however large the dataset: measures are kept as histograms."""

    records: int = 0
    unusable: int = 0
    items: int = 0
    missing: int = 0
    seconds: Counter[float] = field(default_factory=Counter)
    tokens: Counter[float] = field(default_factory=Counter)

    def add(self, other: Totals) -> None:
        self.records += other.records
        self.unusable += other.unusable
        self.items += other.items
        self.missing += other.missing
        self.seconds.update(other.seconds)
        self.tokens.update(other.tokens)


def bucket(value: float) -> float:
    return float(f"{value:.3g}")
