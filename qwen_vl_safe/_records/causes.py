"""Groups failures whose messages differ only in their particulars."""

from __future__ import annotations

import re

from qwen_vl_safe.errors import safe_line, without_secrets

_PARTICULARS = (
    (re.compile(r" ?\([^()]*\)"), ""),
    (re.compile(r"'[^']*'|\S*[/\\]\S+"), "..."),
    (re.compile(r"(?<!HTTP )(?<![\w.])\d[\d,.x]*"), "N"),
)
_LONGEST, _LONGEST_READ = 100, 1000


def cause_group(kind: str, detail: str) -> str:
    text = without_secrets(detail).partition("\n")[0][:_LONGEST_READ]
    for pattern, replacement in _PARTICULARS:
        text = pattern.sub(replacement, text)
    text = text.partition("; ")[0].strip()[:_LONGEST]
    return safe_line(f"{kind}: {text}" if text else kind)
