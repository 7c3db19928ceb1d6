"""What is measured, and what measuring gives."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Any

from qwen_vl_safe._request.parts import Kind


@dataclass(frozen=True)
class Workload:
    name: str
    part: dict[str, Any]
    patch_size: int = 16

    @property
    def kind(self) -> Kind:
        return "video" if "video" in self.part else "image"

    @property
    def is_file(self) -> bool:
        return isinstance(self.part.get("video"), str)


@dataclass
class Entry:
    """One contender on one workload. With a ``problem`` it has no times."""

    contender: str
    problem: str | None = None
    variant: str = ""
    cpu_s: list[float] = field(default_factory=list)
    wall_s: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    output_bytes: int = 0
    mean_error: float | None = None  # from the reference, in levels of 255
    max_error: float | None = None

    @property
    def cpu(self) -> float:
        return statistics.median(self.cpu_s)

    @property
    def wall(self) -> float:
        return statistics.median(self.wall_s)


@dataclass
class Result:
    workload: str
    threads: int
    shape: list[int]
    entries: list[Entry]
    stages_s: dict[str, dict[str, float]]  # for our exact and fast modes

    def timed(self, prefix: str = "") -> list[Entry]:
        return [each for each in self.entries if each.cpu_s and each.contender.startswith(prefix)]

    def entry(self, contender: str) -> Entry | None:
        return next((each for each in self.timed() if each.contender == contender), None)

    def fastest(self, prefix: str) -> Entry | None:
        return min(self.timed(prefix), key=lambda each: each.cpu, default=None)

    def speed_up(self, contender: str, over: str = "upstream") -> float | None:
        """In CPU time, over the fastest contender whose name starts with ``over``."""
        entry, baseline = self.entry(contender), self.fastest(over)
        return baseline.cpu / max(entry.cpu, 1e-9) if entry and baseline else None
