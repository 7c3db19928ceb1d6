"""The decord backend. It runs in a child process only."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import decord

from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.backends.libraries import ForeignReader, descriptor_path
from qwen_vl_safe._video.protocol import CannotReadError, Reader, ReadSettings, Survey


def open_reader(blob: Blob, settings: ReadSettings) -> Reader:
    return ForeignReader(blob, settings, partial(_Decord, blob))


class _Decord:
    def __init__(self, blob: Blob, survey: Survey | None) -> None:
        self._blob, self._surveyed = blob, survey is not None
        # It seeks even to reach the first frame, which lands late in a format without an index.
        if not sniffing.is_indexed_container(blob.read(0, 16)):
            raise CannotReadError("it misplaces frames in this container format")
        self.rotates = survey is None or survey.container == "mov"
        self._fps = 0.0

    def nominal_fps(self) -> float:
        return self._fps

    def frames(self) -> Iterator[Callable[[], Pixels]]:
        # One thread, because with several it fails on VP9.
        video: Any = decord.VideoReader(descriptor_path(self._blob), num_threads=1, fault_tol=0)
        self._fps = float(video.get_avg_fps())
        if not self._surveyed and video.get_frame_timestamp(range(len(video)))[:, 0].min() < 0:
            raise CannotReadError("it misplaces frames in a file with an edit list")
        for _ in range(len(video)):
            yield video.next().asnumpy

    def seek(self, index: int, seconds: float) -> None:
        """Does not seek, since nothing shows where decord's seeks land."""
