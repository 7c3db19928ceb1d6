"""Frames that a source knows to be missing, though its bytes have something in their place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qwen_vl_safe._video.protocol import GuardedReader, Reader
from qwen_vl_safe._video.timeline import Timeline


class ReaderWithGaps(GuardedReader):
    """Marks them as lost, so that they are replaced, reported or refused as any damage is."""

    def __init__(self, reader: Reader, missing: Sequence[int]) -> None:
        super().__init__(lambda: reader)
        self._missing = missing
        self._mark()

    def _mark(self) -> None:
        self._unmarked = timeline = self._reader.timeline
        is_missing = np.isin(np.arange(len(timeline)), self._missing)
        self._marked = replace(timeline, lost=timeline.lost | is_missing)

    @property
    def timeline(self) -> Timeline:
        """The same object until the reader learns more, since callers tell that by identity."""
        if self._reader.timeline is not self._unmarked:
            self._mark()
        return self._marked
