"""The torchcodec backend."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torchcodec import _core
from torchcodec.decoders import VideoDecoder

from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.signals import keeping_interrupts
from qwen_vl_safe._runtime.threads import serial_torch
from qwen_vl_safe._sources.blob import Blob, DeferringCursor
from qwen_vl_safe._video import backends
from qwen_vl_safe._video.backends.libraries import ForeignReader
from qwen_vl_safe._video.protocol import Reader, ReadSettings, Survey
from qwen_vl_safe.errors import is_machine_fault, summary_of

_SAME_TIME_S = 1e-5


def open_reader(blob: Blob, settings: ReadSettings) -> Reader:
    try:
        _core.get_ffmpeg_library_versions()  # it imports without FFmpeg, and fails only here
    except (RuntimeError, OSError, AttributeError) as error:
        raise backends.unavailable(
            "torchcodec", f"cannot load FFmpeg: {summary_of(error)}"
        ) from error
    library = partial(_TorchCodec, blob, settings.deadline, _threads(settings))
    return ForeignReader(blob, settings, library)


def _threads(settings: ReadSettings) -> int:
    asked = os.environ.get("TORCHCODEC_NUM_THREADS", "")
    if settings.options.threads is None and asked.isdecimal():
        return max(1, int(asked))
    return settings.threads


@contextmanager
def _decoding(cursor: DeferringCursor) -> Iterator[None]:
    try:
        with serial_torch(), torch.device("cpu"):
            yield
    finally:
        cursor.raise_failure()


class _TorchCodec:
    def __init__(self, blob: Blob, deadline: Deadline, threads: int, survey: Survey | None) -> None:
        blob.expect_full_read()  # it lists every packet on opening
        self._blob, self._deadline, self._threads, self._survey = blob, deadline, threads, survey
        self._decoder, self._cursor = self._open()
        self.rotates = hasattr(self._decoder.metadata, "rotation")

    def _open(self) -> tuple[Any, DeferringCursor]:
        cursor = DeferringCursor(self._blob, self._deadline, "reading the video")
        with keeping_interrupts(), _decoding(cursor):
            decoder = VideoDecoder(
                io.BufferedReader(cursor),
                stream_index=self._survey.stream_index if self._survey else None,
                dimension_order="NHWC",
                num_ffmpeg_threads=self._threads,
                device="cpu",  # it would follow torch's default device
            )
        return decoder, cursor

    def nominal_fps(self) -> float:
        return float(self._decoder.metadata.average_fps or 0)

    def frames(self) -> Iterator[Callable[[], Pixels]]:
        # The public calls all look frames up by timestamp, which is what goes wrong.
        decoder, cursor = self._open()
        while True:
            try:
                with keeping_interrupts(), _decoding(cursor):
                    pixels = _core.get_next_frame(decoder._decoder)[0]
            except IndexError:
                return
            yield pixels.numpy

    def seek(self, index: int, seconds: float) -> Pixels | None:
        try:
            with keeping_interrupts(), _decoding(self._cursor):
                frame = self._decoder.get_frame_at(index)
        except (IndexError, RuntimeError) as error:  # reading in order may still work
            if is_machine_fault(error):
                raise
            return None
        landed = frame.pts_seconds - self._decoder.metadata.begin_stream_seconds
        return frame.data.numpy() if abs(landed - seconds) < _SAME_TIME_S else None
