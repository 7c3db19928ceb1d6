"""A trainer's own settings, from the YAML file that it is run with."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from qwen_vl_safe.errors import RequestError


def budgets_in(config: Mapping[str, Any], defaults: Mapping[str, float]) -> dict[str, float]:
    """The config's value for each of these names, or else the default."""
    budgets = {name: _number(name, config.get(name, usual)) for name, usual in defaults.items()}
    for least in (name for name in budgets if "min_" in name):
        if budgets[least] > budgets[most := least.replace("min_", "max_")]:
            raise RequestError(f"{least} ({budgets[least]}) is above {most} ({budgets[most]})")
    return budgets


def _number(name: str, value: Any) -> float:
    try:
        number = float(value)  # PyYAML takes 1e6 for text, and the trainers for a number
    except (TypeError, ValueError):
        number = math.nan
    if not (0 < number < math.inf or (number == 0 and "min_" in name)):
        raise RequestError(f"{name} must be a number above 0, not {value!r:.80}")
    return int(number) if number.is_integer() else number
