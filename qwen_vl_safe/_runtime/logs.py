"""Warnings that every record of a dataset may give cause for, and that one reading makes clear."""

from __future__ import annotations

import logging
from collections.abc import Hashable

_logger = logging.getLogger("qwen_vl_safe")
_given: set[Hashable] = set()
_said: set[int] = set()  # hashes, since there may be one for each record
_MOST_SAID = 200_000


def warn_once(message: str, topic: Hashable = None) -> None:
    """Warns once in this process for each topic. Without a topic, once for each message."""
    if (topic := topic or message) not in _given:
        _given.add(topic)
        _logger.warning("%s (This is shown once.)", message)


def is_news(*what: Hashable) -> bool:
    """Whether this process has yet to say it. From now on it counts as said."""
    key = hash(what)
    if key in _said:
        return False
    if len(_said) >= _MOST_SAID:
        _said.clear()
    _said.add(key)
    return True


def forget_warnings() -> None:
    _given.clear()
    _said.clear()
