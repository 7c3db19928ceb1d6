"""A progress bar on a terminal, and an occasional line in a log."""

from __future__ import annotations

import sys
import time

_WIDTH = 24


class Progress:
    def __init__(self, total: int, unit: str) -> None:
        self._total, self._unit = total, unit
        self._on_terminal = sys.stderr.isatty()
        self._shown_at = -float("inf")
        self._start: tuple[float, int] | None = None

    def show(self, done: int, note: str = "") -> None:
        now = time.monotonic()
        self._start = self._start or (now, done)
        if done < self._total and now - self._shown_at < (0.1 if self._on_terminal else 15.0):
            return
        self._shown_at = now
        filled = _WIDTH * done // max(1, self._total)
        line = f"[{'#' * filled:.<{_WIDTH}}] {done:,}/{self._total:,} {self._unit}"
        if self._start[1] < done < self._total:
            left = (now - self._start[0]) / (done - self._start[1]) * (self._total - done)
            line += f", {left // 60:.0f}:{int(left % 60):02d} left"
        line += f", {note}" if note else ""
        ending = "" if self._on_terminal and done < self._total else "\n"
        print(
            f"\r{line}\x1b[K" if self._on_terminal else line,
            end=ending,
            file=sys.stderr,
            flush=True,
        )
