"""Turns decoded frames into upright RGB."""

from __future__ import annotations

import struct
import threading

import av
from av.video.reformatter import VideoReformatter

from qwen_vl_safe._request import orientation
from qwen_vl_safe._request.orientation import Orientation, Pixels

_DISPLAY_MATRIX = "DISPLAYMATRIX"


class Converter:
    """Turns decoded frames into upright RGB."""

    def __init__(self) -> None:
        self.orientation: Orientation | None = None
        # PyAV's shared converter keeps threads alive, which hang a forked child.
        self._local = threading.local()

    def observe(self, frame: av.VideoFrame) -> Orientation:
        if self.orientation is None:  # looked up once: side data makes a reference cycle
            self.orientation = _orientation_of(frame)
        return self.orientation

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        if not hasattr(self._local, "reformatter"):
            self._local.reformatter = VideoReformatter()
        rgb = self._local.reformatter.reformat(
            frame, format="rgb24", interpolation="BICUBIC", threads=1
        )
        return self.observe(frame).apply(rgb.to_ndarray())


def _orientation_of(frame: av.VideoFrame) -> Orientation:
    try:
        matrix = frame.side_data.get(_DISPLAY_MATRIX)
    except ValueError:  # side data of a kind that this PyAV has no name for
        turns = round(frame.rotation / 90) % 4
        cosine, sine = ((1, 0), (0, 1), (-1, 0), (0, -1))[turns]
        return orientation.from_display_matrix(cosine, -sine, sine, cosine)
    if matrix is None:
        return orientation.UPRIGHT
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    return orientation.from_display_matrix(a, b, c, d)
