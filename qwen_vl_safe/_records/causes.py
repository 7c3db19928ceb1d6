"""Groups failures whose messages differ only in their particulars."""

from __future__ import annotations

import re

_PARTICULARS = (
    (re.compile(r" ?\([^()]*\)"), ""),
    (re.compile(r"'[^']*'|\S*[/\\]\S+"), "..."),
    (re.compile(r"(?<!HTTP )(?<![\w.])\d[\d,.x]*"), "N"),
)
_LONGEST = 100


def cause_group(kind: str, detail: str) -> str:
    text = detail.partition("\n")[0]
    for pattern, replacement in _PARTICULARS:
        text = pattern.sub(replacement, text)
    text = text.partition("; ")[0].strip()[:_LONGEST]
    return f"{kind}: {text}" if text else kind
