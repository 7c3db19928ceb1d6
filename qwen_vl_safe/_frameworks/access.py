"""Holds a framework's own loaders to ``allowed_hosts`` and ``allowed_folders``."""

from __future__ import annotations

from qwen_vl_safe._loader import nesting
from qwen_vl_safe.options import Options


def has_allow_list() -> bool:
    item = nesting.open_item()
    options = Options() if item is None else item.job.options
    return options.allowed_hosts is not None or options.allowed_folders is not None
