"""Warnings that every record of a dataset may give cause for, and that one reading makes clear."""

from __future__ import annotations

import logging
from collections.abc import Hashable

_logger = logging.getLogger("qwen_vl_safe")
_given: set[Hashable] = set()


def warn_once(message: str, topic: Hashable = None) -> None:
    """Warns once in this process for each topic. Without a topic, once for each message."""
    if (topic := topic or message) not in _given:
        _given.add(topic)
        _logger.warning("%s (This is shown once.)", message)


def forget_warnings() -> None:
    _given.clear()
