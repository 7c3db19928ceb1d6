"""A progress bar on a terminal, and an occasional line in a log."""

from __future__ import annotations

import sys

from tqdm import tqdm


class Progress:
    def __init__(self, total: int, unit: str) -> None:
        self._total = total
        self._bar = tqdm(
            total=total,
            unit=unit,
            miniters=0,
            smoothing=0,  # the moving average leaves out every spell in which nothing finished
            mininterval=0.1 if sys.stderr.isatty() else 15.0,
            maxinterval=60.0,
            bar_format="|{bar:24}| {n:,}/{total:,} {unit}, {remaining} left{postfix}",
        )

    def show(self, done: int, note: str = "") -> None:
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)
        if done >= self._total:
            self._bar.close()
