"""What travels down with one item while it loads."""

from __future__ import annotations

from dataclasses import dataclass

from qwen_vl_safe.deadline import Deadline
from qwen_vl_safe.geometry import Rules
from qwen_vl_safe.options import Options


@dataclass(frozen=True)
class Job:
    options: Options
    rules: Rules
    factor: int  # output sides are multiples of it
    threads: int
    deadline: Deadline
    backends: tuple[str, ...]
