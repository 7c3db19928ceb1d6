"""The torchvision backend, for releases before 0.26. It holds every frame in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torchvision.io

from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video import backends
from qwen_vl_safe._video.backends.libraries import ForeignReader, descriptor_path
from qwen_vl_safe._video.protocol import CannotReadError, Reader, ReadSettings, Survey

# It keeps each frame decoded, converted and stacked, all at once.
_BYTES_PER_PIXEL = 1.5 + 3 + 3


def open_reader(blob: Blob, settings: ReadSettings) -> Reader:
    if not hasattr(torchvision.io, "read_video"):
        raise backends.unavailable("torchvision", "this release has no read_video")
    return ForeignReader(blob, settings, partial(_TorchVision, blob, settings))


class _TorchVision:
    rotates = False

    def __init__(self, blob: Blob, settings: ReadSettings, survey: Survey | None) -> None:
        if survey is None:
            raise CannotReadError("it decodes with PyAV, which cannot open this file")
        if not survey.ordered_by_timestamps:
            raise CannotReadError("it sorts frames by timestamp, and this file's are not reliable")
        if not survey.is_first_video_stream:
            raise CannotReadError("it reads the first video stream, which is not the main one")
        self._frames = len(survey.timeline)
        needed = (
            self._frames * survey.stored_size.height * survey.stored_size.width * _BYTES_PER_PIXEL
        )
        if needed > settings.options.max_output_bytes:
            raise CannotReadError(f"it would hold {needed:,.0f} bytes, above max_output_bytes")
        self._blob, self._survey = blob, survey

    def nominal_fps(self) -> float:
        return self._survey.timeline.fps

    def frames(self) -> Iterator[Callable[[], Pixels]]:
        with torch.device("cpu"):
            video = torchvision.io.read_video(descriptor_path(self._blob), pts_unit="sec")[0]
        if len(video) != self._frames:  # it hides decoding errors
            raise CannotReadError(f"it returns {len(video)} frames of {self._frames}")
        for frame in video:
            yield frame.numpy

    def seek(self, index: int, seconds: float) -> None:
        """Does not seek, since torchvision cannot seek by frame."""
