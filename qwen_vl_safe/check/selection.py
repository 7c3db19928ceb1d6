"""What goes into a clean copy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from qwen_vl_safe.check.findings import Finding
from qwen_vl_safe.check.tasks import Copy


@dataclass
class Selection:
    in_shard: Callable[[int], bool] = lambda number: True
    bad_records: set[int] = field(default_factory=set)
    bad_episodes: set[int] = field(default_factory=set)
    copies: dict[int, list[Copy]] = field(default_factory=dict)  # by record

    def note(self, finding: Finding) -> None:
        if finding.severity == "error":
            self.bad_records.add(finding.record)
            self.bad_episodes.update(finding.episodes)

    def keeps(self, number: int) -> bool:
        return self.in_shard(number) and number not in self.bad_records
