"""An animated WebP as a video. FFmpeg cannot decode one, so Pillow does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from qwen_vl_safe._image import opening
from qwen_vl_safe._image.colour import to_rgb
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.limits import check_image_file, check_source_size
from qwen_vl_safe._request.orientation import UPRIGHT
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.protocol import Deliver, Reader, ReadSettings
from qwen_vl_safe._video.timeline import in_order_timeline
from qwen_vl_safe.errors import EmptyVideoError

_SHORTEST_DELAY_MS, _DEFAULT_DELAY_MS = 11, 100  # as browsers have it


def open_reader(blob: Blob, settings: ReadSettings) -> Reader:
    return _WebPReader(blob, settings)


class _WebPReader:
    """Each frame is drawn over the one before, so they are decoded in order."""

    orientation = UPRIGHT

    def __init__(self, blob: Blob, settings: ReadSettings) -> None:
        self._deadline = settings.deadline
        check_image_file(blob.size, settings.options)
        header = blob.read(24, 6)  # the canvas, which Pillow allocates on opening
        width, height = (1 + int.from_bytes(side, "little") for side in (header[:3], header[3:]))
        self.size = Size(height, width)
        check_source_size(self.size, settings.options)
        with opening.translating():
            self._image = opening.open_blob(blob, self._deadline)
        ends = np.cumsum([0, *_delays_ms(blob)]) / 1000
        if len(ends) < 2:
            raise EmptyVideoError("the animation holds no frames")
        self.timeline = in_order_timeline(ends[:-1], float(ends[-1]))

    def settle(self) -> None:
        """The count was final on opening."""

    def read(self, indices: Sequence[int], deliver: Deliver) -> None:
        for index in indices:
            with opening.translating():
                for step in range(min(self._image.tell() + 1, index), index + 1):
                    self._deadline.check("reading the video")
                    self._image.seek(step)
                    self._image.load()
                pixels = np.asarray(to_rgb(self._image))
            deliver(index, pixels)

    def close(self) -> None:
        self._image.close()


def _delays_ms(blob: Blob) -> Iterator[int]:
    """Each frame's delay, from its ANMF chunk. Pillow tells it only by decoding the frame."""
    position = 12
    while len(chunk := blob.read(position, 24)) >= 8:
        if chunk.startswith(b"ANMF"):
            delay = int.from_bytes(chunk[20:23], "little")
            yield delay if delay >= _SHORTEST_DELAY_MS else _DEFAULT_DELAY_MS
        size = int.from_bytes(chunk[4:8], "little")
        position += 8 + size + size % 2
