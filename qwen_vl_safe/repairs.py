"""The record of a repair, and the rule for how much may be repaired."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from qwen_vl_safe._pickling import public
from qwen_vl_safe.errors import DecodeError

RepairKind = Literal[
    "truncated", "frames_replaced", "frames_repeated", "backend_fallback", "placeholder", "dropped"
]


@public
@dataclass(frozen=True)
class Repair:
    """Something done to an item so that it could be used.

    Attributes:
        kind: What was done.
        source: The item, or its frame, by a short name without secrets.
        detail: What was found, in words.
        lost: The share that is missing or was replaced, from 0 to 1.
    """

    kind: RepairKind
    source: str
    detail: str
    lost: float = 0.0


OnRepair = Callable[[Repair], object]


def refuse_past(max_damage: float, lost: float, what: str) -> None:
    """Raises if too much is lost. With ``max_damage=0``, even damage that loses nothing raises."""
    if lost > max_damage or lost >= 1 or max_damage == 0:
        raise DecodeError(f"{what}; {lost:.0%} is lost and max_damage is {max_damage:g}")
