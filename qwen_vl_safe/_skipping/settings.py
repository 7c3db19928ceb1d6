"""What the user has said about stand-ins, as the environment carries it to every process."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Literal

from qwen_vl_safe._loader.nesting import SKIP_VARIABLE
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import _FLAG_WORDS

SkipMode = bool | Literal["always"]

RATE_VARIABLE = "QWEN_VL_SAFE_MAX_FAILURE_RATE"
_DEFAULT_RATE = 0.05  # as SafeDataset's


def skip_mode(environment: Mapping[str, str] = os.environ) -> SkipMode:
    """True gives stand-ins where a model trains, and "always" in every loop."""
    text = environment.get(SKIP_VARIABLE, "").strip().lower() or "0"
    if text == "always":
        return "always"
    if text not in _FLAG_WORDS:
        raise RequestError(f'{SKIP_VARIABLE} must be true, false or "always", not {text!r}')
    return _FLAG_WORDS[text]


def failure_rate(environment: Mapping[str, str] = os.environ) -> float:
    text = environment.get(RATE_VARIABLE, "").strip()
    try:
        if 0 <= (rate := float(text or _DEFAULT_RATE)) <= 1:
            return rate
    except ValueError:
        pass
    raise RequestError(f"--max-failure-rate ({RATE_VARIABLE}) must be from 0 to 1, not {text!r}")
