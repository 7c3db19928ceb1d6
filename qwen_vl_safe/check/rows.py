"""What reading a table gives: its rows, and the faults of the file that belong to no row."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

UNDECODABLE = "\udcff"  # stands for bytes that are not valid in the file's encoding
_HAS_UNDECODABLE = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    value: Any = None
    line: int | None = None
    text: str = ""
    error: str | None = None

    def checked(self) -> Row:
        if not self.text.isascii() and _HAS_UNDECODABLE.search(self.text):
            return self._replace(error="the text is not valid UTF-8; save the file as UTF-8")
        return self


class Flaw(NamedTuple):
    """Other programs refuse the file for it, though it costs no record that was read."""

    line: int | None
    detail: str
    rest_unread: bool = False
