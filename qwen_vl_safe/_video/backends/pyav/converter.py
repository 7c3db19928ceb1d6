"""Turns decoded frames into upright RGB, with the same bits on every PyAV from 15 on."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import av
import av.filter
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from qwen_vl_safe._request import orientation
from qwen_vl_safe._request.orientation import Orientation, Pixels
from qwen_vl_safe._video.backends.pyav.versions import MAJOR, ONE_THREAD

_DISPLAY_MATRIX = "DISPLAYMATRIX"
# FFmpeg's numbers for colour matrices.
_BT709, _UNSPECIFIED, _BT601, _BT2020, _BT2020_CONSTANT_LUMINANCE = 1, 2, 5, 9, 10
_KNOWN_TO_SWSCALE = (0, _BT709, _UNSPECIFIED, 4, _BT601, 6, 7, _BT2020)
# At an even height, swscale repeats their chroma samples, so it does not matter where those lie.
_CHROMA_IS_REPEATED = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")
_TRIAL_ROWS = 16

_this_thread = threading.local()


class Converter:
    """Serves one video, from any number of threads.

    ``chroma_location`` is asked only on PyAV before 17, and only for formats that need it.
    """

    def __init__(
        self, chroma_location: Callable[[], str] = lambda: "left", pyavs_own_colours: bool = False
    ) -> None:
        self.orientation: Orientation | None = None
        self._chroma_location, self._pyavs_own_colours = chroma_location, pyavs_own_colours

    def observe(self, frame: av.VideoFrame) -> Orientation:
        if self.orientation is None:
            self.orientation = _orientation_of(frame)
        return self.orientation

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        """There may be a fourth channel, which means nothing."""
        kept = _kept_for(frame, self._pyavs_own_colours)
        if kept.output is None:
            kept.output = "rgba" if self._can_be_padded(frame) else "rgb24"
        rgb = self._convert(frame, kept.reformatter, kept.output)
        pixels: Any = _viewed(rgb) if kept.output == "rgba" else rgb.to_ndarray()
        return self.observe(frame).apply(pixels)

    def _can_be_padded(self, frame: av.VideoFrame) -> bool:
        """Four bytes a pixel are faster throughout, but not every swscale rounds them alike."""
        if (
            frame.format.name not in _CHROMA_IS_REPEATED
            or frame.height % 2
            or frame.interlaced_frame
        ):
            return False
        noise = av.VideoFrame(frame.width, _TRIAL_ROWS, frame.format.name)
        noise.colorspace, noise.color_range = frame.colorspace, frame.color_range
        chance = np.random.default_rng(0)
        for plane in noise.planes:
            plane.update(chance.bytes(plane.buffer_size))
        rgb, rgba = (
            self._convert(noise, VideoReformatter(), to).to_ndarray() for to in ("rgb24", "rgba")
        )
        return np.array_equal(rgb, rgba[..., :3])

    def _convert(
        self, frame: av.VideoFrame, reformatter: VideoReformatter, output: str
    ) -> av.VideoFrame:
        if self._pyavs_own_colours:
            return reformatter.reformat(frame, format=output, **ONE_THREAD)
        _use_a_known_matrix(frame)
        if MAJOR >= 17:
            if frame.interlaced_frame:  # PyAV would convert each field apart, unlike upstream
                return through_filter(frame, "unknown")
            return reformatter.reformat(frame, format=output, interpolation="BICUBIC", threads=1)
        if frame.format.name not in _CHROMA_IS_REPEATED or frame.height % 2:
            location = "unknown" if frame.interlaced_frame else self._chroma_location()
            return through_filter(frame, location)
        return reformatter.reformat(
            frame,
            format=output,
            interpolation="BICUBIC",
            src_color_range=frame.color_range,
            # It heeds the frame's matrix only if the output's differs, though RGB has none.
            dst_colorspace=_BT709 if frame.colorspace == _BT601 else _BT601,
        )


def _viewed(rgba: av.VideoFrame) -> Pixels:
    """As ``to_ndarray``, without its search through every format."""
    plane: Any = rgba.planes[0]
    return np.ndarray(
        (rgba.height, rgba.width, 4), np.uint8, plane, strides=(plane.line_size, 4, 1)
    )


@dataclass
class _Kept:
    """Setting a reformatter up costs as much as converting a small frame. Each thread keeps its
    own, since PyAV's shared one keeps threads alive, which hang a forked child."""

    kind: object
    reformatter: VideoReformatter
    output: str | None = None


def _kept_for(frame: av.VideoFrame, pyavs_own_colours: bool) -> _Kept:
    colours = (frame.colorspace, frame.color_range, pyavs_own_colours)
    kind = (frame.format.name, frame.width, frame.height, frame.interlaced_frame, colours)
    kept: _Kept | None = getattr(_this_thread, "kept", None)
    if kept is None or kept.kind != kind:
        kept = _this_thread.kept = _Kept(kind, VideoReformatter())
    return kept


def _use_a_known_matrix(frame: av.VideoFrame) -> None:
    if frame.colorspace not in _KNOWN_TO_SWSCALE:  # as FFmpeg 5, which upstream's readers use
        constant_luminance = frame.colorspace == _BT2020_CONSTANT_LUMINANCE
        frame.colorspace = _BT2020 if constant_luminance else _UNSPECIFIED


def through_filter(
    frame: av.VideoFrame, chroma_location: str, output: str = "rgb24"
) -> av.VideoFrame:
    """The graph ends with the call, since it has threads of its own."""
    _use_a_known_matrix(frame)
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base="1/1",
        colorspace=str(int(frame.colorspace)),
        range=str(int(frame.color_range)),
    )
    scale = graph.add("scale", flags="bicubic", threads="1", in_chroma_loc=chroma_location)
    graph.link_nodes(source, scale, graph.add("format", output), graph.add("buffersink"))
    graph.configure()
    graph.push(frame)
    rgb = graph.pull()
    assert isinstance(rgb, av.VideoFrame)
    return rgb


def _orientation_of(frame: av.VideoFrame) -> Orientation:
    try:
        # ``frame.side_data`` makes a cycle, which would keep the frame from the decoder's pool.
        side_data = SideDataContainer(frame)
        matrix = side_data.get(_DISPLAY_MATRIX) if len(side_data) else None
    except ValueError:  # side data of a kind that this PyAV has no name for
        turns = round(frame.rotation / 90) % 4
        cosine, sine = ((1, 0), (0, 1), (-1, 0), (0, -1))[turns]
        return orientation.from_display_matrix(cosine, -sine, sine, cosine)
    if matrix is None:
        return orientation.UPRIGHT
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    return orientation.from_display_matrix(a, b, c, d)
