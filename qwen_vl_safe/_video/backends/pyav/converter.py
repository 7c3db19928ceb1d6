"""Turns decoded frames into upright RGB, with the same bits on every PyAV from 15 on."""

from __future__ import annotations

import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

import av
import av.filter
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from qwen_vl_safe._request import orientation
from qwen_vl_safe._request.orientation import Orientation, Pixels
from qwen_vl_safe._video.backends.pyav.versions import MAJOR, ONE_THREAD
from qwen_vl_safe._video.backends.pyav.yuv_kernel import Kind, YuvKernel, kind_of, matching_kernel

_DISPLAY_MATRIX = "DISPLAYMATRIX"
# FFmpeg's numbers for colour matrices.
_BT709, _UNSPECIFIED, _BT601, _BT2020, _BT2020_CONSTANT_LUMINANCE = 1, 2, 5, 9, 10
_KNOWN_TO_SWSCALE = (0, _BT709, _UNSPECIFIED, 4, _BT601, 6, 7, _BT2020)
# At an even height, swscale repeats their chroma samples, so it does not matter where those lie.
_CHROMA_IS_REPEATED = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")


class Converter:
    """Serves one video, from any number of threads.

    ``chroma_location`` is asked only on PyAV before 17, and only for formats that need it.
    """

    def __init__(
        self,
        chroma_location: Callable[[], str] = lambda: "left",
        pyavs_own_colours: bool = False,
        kernels: bool = False,
    ) -> None:
        self.orientation: Orientation | None = None
        self._chroma_location, self._pyavs_own_colours = chroma_location, pyavs_own_colours
        self._kernels = kernels
        # PyAV's shared reformatter keeps threads alive, which hang a forked child.
        self._local = threading.local()

    def observe(self, frame: av.VideoFrame) -> Orientation:
        if self.orientation is None:
            self.orientation = _orientation_of(frame)
        return self.orientation

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        kernel = _kernel_for(kind_of(frame), self._pyavs_own_colours) if self._kernels else None
        rgb: Any = kernel and kernel.pixels(frame)
        if rgb is None:
            rgb = self._to_rgb(frame).to_ndarray()
        return self.observe(frame).apply(rgb)

    def _to_rgb(self, frame: av.VideoFrame) -> av.VideoFrame:
        if not hasattr(self._local, "reformatter"):
            self._local.reformatter = VideoReformatter()
        reformatter: VideoReformatter = self._local.reformatter
        if self._pyavs_own_colours:
            return reformatter.reformat(frame, format="rgb24", **ONE_THREAD)
        _use_a_known_matrix(frame)
        if MAJOR >= 17:
            if frame.interlaced_frame:  # PyAV would convert each field apart, unlike upstream
                return through_filter(frame, "unknown")
            return reformatter.reformat(frame, format="rgb24", interpolation="BICUBIC", threads=1)
        if frame.format.name not in _CHROMA_IS_REPEATED or frame.height % 2:
            location = "unknown" if frame.interlaced_frame else self._chroma_location()
            return through_filter(frame, location)
        return reformatter.reformat(
            frame,
            format="rgb24",
            interpolation="BICUBIC",
            src_color_range=frame.color_range,
            # It heeds the frame's matrix only if the output's differs, though RGB has none.
            dst_colorspace=_BT709 if frame.colorspace == _BT601 else _BT601,
        )


@functools.lru_cache(maxsize=256)
def _kernel_for(kind: Kind, pyavs_own_colours: bool) -> YuvKernel | None:
    return matching_kernel(kind, Converter(pyavs_own_colours=pyavs_own_colours).pixels)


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
        side_data = SideDataContainer(frame)  # type: ignore[call-arg]
        matrix = side_data.get(_DISPLAY_MATRIX) if len(side_data) else None
    except ValueError:  # side data of a kind that this PyAV has no name for
        turns = round(frame.rotation / 90) % 4
        cosine, sine = ((1, 0), (0, 1), (-1, 0), (0, -1))[turns]
        return orientation.from_display_matrix(cosine, -sine, sine, cosine)
    if matrix is None:
        return orientation.UPRIGHT
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    return orientation.from_display_matrix(a, b, c, d)
