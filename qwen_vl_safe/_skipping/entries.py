"""A record on its way through a guard."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

from qwen_vl_safe._skipping.claims import Need
from qwen_vl_safe._skipping.origins import Origin

_Record = TypeVar("_Record")
Outcome = Literal["loaded", "failed"]


class Records(NamedTuple):
    """A dataset or a stream, as a guard needs to know it."""

    size: int  # 0 for a stream
    need: Need
    origin: Callable[[int], Origin]

    # Whether a bad record is raised to the DataLoader, which then finds the stand-in.
    hands_up: Callable[[], bool] = lambda: False
    no_stand_in: str | None = None  # why a bad record must raise its error
    # A record's id by its position and the name of its file, where ``origin`` has none.
    id_by_source: Callable[[int, str], object] | None = None


@dataclass
class Entry(Generic[_Record]):
    """One record of those."""

    record: _Record
    position: int
    among: Records
    record_id: object = None
    is_bad: bool = False  # it has failed, and has been counted and noted
    # In a stream, a record counts once as loaded and once as failed. Its copies share this set.
    counted_as: set[Outcome] = field(default_factory=set)

    def take_count(self, outcome: Outcome) -> bool:
        """Whether this outcome is to be counted. A budget knows other records by position."""
        if self.among.size:
            return True
        is_news = outcome not in self.counted_as
        self.counted_as.add(outcome)
        return is_news

    def origin(self) -> Origin:
        return self.among.origin(self.position).with_id(self.record_id)
