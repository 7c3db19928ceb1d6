"""Turns decoded frames into upright RGB, with the same bits on every PyAV from 15 on.

``Converter`` gives the pixels as stored. ``DisplayedConverter`` gives them as a player shows them:
HDR in sRGB, and alpha on white.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, cast

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from qwen_vl_safe._image.colour import to_rgb
from qwen_vl_safe._request import orientation
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Orientation, Pixels
from qwen_vl_safe._video.hdr import Transfer, to_srgb
from qwen_vl_safe._video.pyav.filters import FilterChain
from qwen_vl_safe._video.pyav.versions import MAJOR, ONE_THREAD
from qwen_vl_safe.options import Options

_DISPLAY_MATRIX = "DISPLAYMATRIX"
# FFmpeg's numbers for colour matrices.
_BT709, _UNSPECIFIED, _BT601, _BT2020, _BT2020_CONSTANT_LUMINANCE = 1, 2, 5, 9, 10
_SMPTE170M = 6  # the same matrix as BT.601
_KNOWN_TO_SWSCALE = (0, _BT709, _UNSPECIFIED, 4, _BT601, _SMPTE170M, 7, _BT2020)
_FULL_RANGE = 2
# At an even height, swscale repeats their chroma samples, so it does not matter where those lie.
_CHROMA_IS_REPEATED = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")

# FFmpeg's numbers for transfer functions and primaries.
_HDR_TRANSFERS: dict[int, Transfer] = {16: "PQ", 18: "HLG"}
_BT709_PRIMARIES, _BT2020_PRIMARIES = 1, 9
# FFmpeg's own decoders for these pass over the alpha that Matroska keeps beside each packet.
_DECODERS_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_PACKED_WITH_ALPHA = ("rgba", "bgra", "argb", "abgr")
_WITHOUT_ALPHA = ("yuv4", "yuvj")  # how the names of the usual formats start
# In other codecs, 32-bit pixels often have a spare byte of 0, which is labelled alpha.
_ALPHA_IS_MEANT = ("vp8", "vp9", "hevc", "prores", "png", "apng", "webp")
_OPAQUE = 255
_MOST_STRETCH = 4  # a pixel shape beyond this is a broken header


class _Reformatters(threading.local):
    """Each thread keeps its last reformatter, which is slow to set up.

    PyAV's own, shared one keeps threads alive, which hang a forked child.
    """

    _colours: tuple[str, int, int, bool] | None = None
    _reformatter: VideoReformatter

    def suited_to(self, frame: av.VideoFrame, pyavs_own_colours: bool) -> VideoReformatter:
        """Before 17, a reformatter goes on using the matrix of an earlier frame for BT.601."""
        colours = (frame.format.name, frame.colorspace, frame.color_range, pyavs_own_colours)
        if colours != self._colours:
            self._reformatter, self._colours = VideoReformatter(), colours
        return self._reformatter


_REFORMATTERS = _Reformatters()


class Converter:
    """Serves one video, from any number of threads.

    ``chroma_location`` is asked only on PyAV before 17, and only for formats that need it.
    """

    def __init__(
        self,
        chroma_location: Callable[[], str] = lambda: "left",
        pyavs_own_colours: bool = False,
    ) -> None:
        self.orientation: Orientation | None = None
        self._chroma_location, self._pyavs_own_colours = chroma_location, pyavs_own_colours

    def observe(self, frame: av.VideoFrame) -> Orientation:
        if self.orientation is None:
            self.orientation = _orientation_of(frame)
        return self.orientation

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        return self.observe(frame).apply(self._unturned(frame))

    def _unturned(self, frame: av.VideoFrame) -> Pixels:
        rgb = self._to_rgb(frame)
        (plane,) = rgb.planes
        if plane.line_size != 3 * rgb.width:  # its rows are padded, or stored from the bottom up
            return cast(Pixels, rgb.to_ndarray())
        # ``to_ndarray`` gives the same, after it has built a table of all the formats.
        return np.ndarray((rgb.height, rgb.width, 3), np.uint8, memoryview(plane))

    def _to_rgb(self, frame: av.VideoFrame) -> av.VideoFrame:
        reformatter = _REFORMATTERS.suited_to(frame, self._pyavs_own_colours)
        if self._pyavs_own_colours and not _pyav_misreads(frame):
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


def _pyav_misreads(frame: av.VideoFrame) -> bool:
    """Before 17, PyAV takes all YUV for BT.601, and for limited range unless its format is yuvj."""
    layout = frame.format.name
    if MAJOR >= 17 or not layout.startswith("yuv"):
        return False
    is_bt601 = frame.colorspace in (_UNSPECIFIED, _BT601, _SMPTE170M)
    return not is_bt601 or (frame.color_range == _FULL_RANGE and not layout.startswith("yuvj"))


def _use_a_known_matrix(frame: av.VideoFrame) -> None:
    if frame.colorspace not in _KNOWN_TO_SWSCALE:  # as FFmpeg 5, which upstream's readers use
        constant_luminance = frame.colorspace == _BT2020_CONSTANT_LUMINANCE
        frame.colorspace = _BT2020 if constant_luminance else _UNSPECIFIED


def through_filter(
    frame: av.VideoFrame, chroma_location: str, output: str = "rgb24"
) -> av.VideoFrame:
    _use_a_known_matrix(frame)
    source = {
        "video_size": f"{frame.width}x{frame.height}",
        "pix_fmt": frame.format.name,
        "time_base": "1/1",
        "colorspace": str(int(frame.colorspace)),
        "range": str(int(frame.color_range)),
    }
    scale = {"flags": "bicubic", "threads": "1", "in_chroma_loc": chroma_location}
    chain = FilterChain(
        ("buffer", source), ("scale", scale), ("format", {"pix_fmts": output}), ("buffersink", {})
    )
    with closing(chain):
        (rgb,) = chain.filter(frame)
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


@dataclass(frozen=True)
class DisplayProperties:
    """What a stream's header says of how it is meant to be shown."""

    transfer: Transfer | None = None
    wide_gamut: bool = False
    pixel_aspect: Fraction = Fraction(1)
    has_alpha: bool = False
    alpha_decoder: str | None = None
    alpha_may_be_padding: bool = False

    def size(self, stored: Size) -> Size:
        if self.pixel_aspect == 1:
            return stored
        return Size(stored.height, max(1, round(stored.width * self.pixel_aspect)))

    def differences(self) -> list[str]:
        found = {
            "HDR": self.transfer,
            "non-square pixels": self.pixel_aspect != 1,
            "alpha": self.has_alpha,
        }
        return [name for name, applies in found.items() if applies]


def heeded_properties(video: av.VideoStream, options: Options) -> DisplayProperties:
    """Those that ``appearance`` asks to be applied."""
    if options.appearance == "stored":
        return DisplayProperties()
    display = display_properties(video)
    if options.appearance == "displayed":
        return display
    return replace(display, pixel_aspect=Fraction(1))


def display_properties(video: av.VideoStream) -> DisplayProperties:
    decoder, ratio = video.codec_context, video.sample_aspect_ratio
    aspect = Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)
    tags = {name.lower(): value for name, value in video.metadata.items()}
    alpha_decoder = _DECODERS_WITH_ALPHA.get(decoder.codec.canonical_name)
    if tags.get("alpha_mode") != "1" or alpha_decoder not in av.codecs_available:
        alpha_decoder = None
    is_white_already = decoder.codec.canonical_name == "gif"  # where it is transparent
    return DisplayProperties(
        transfer=_HDR_TRANSFERS.get(decoder.color_trc),
        wide_gamut=decoder.color_primaries != _BT709_PRIMARIES,
        pixel_aspect=aspect if 1 / _MOST_STRETCH <= aspect <= _MOST_STRETCH else Fraction(1),
        has_alpha=alpha_decoder is not None
        or (_has_alpha(decoder.format) and not is_white_already),
        alpha_decoder=alpha_decoder,
        alpha_may_be_padding=decoder.codec.canonical_name not in _ALPHA_IS_MEANT,
    )


def may_hide_its_transfer(decoder: av.VideoCodecContext) -> bool:
    """Broadcast HLG has an SDR transfer in its header, and the true one in its packets."""
    return (
        decoder.codec.canonical_name in ("h264", "hevc")
        and decoder.color_primaries == _BT2020_PRIMARIES
        and decoder.color_trc not in _HDR_TRANSFERS
    )


def _has_alpha(pixel_format: av.VideoFormat | None) -> bool:
    return pixel_format is not None and any(part.is_alpha for part in pixel_format.components)


class DisplayedConverter(Converter):
    """Pixels stay as wide as they are stored. The resize that follows makes them square."""

    def __init__(
        self,
        display: DisplayProperties,
        chroma_location: Callable[[], str],
        pyavs_own_colours: bool,
    ) -> None:
        super().__init__(chroma_location, pyavs_own_colours)
        self._display = display

    def _unturned(self, frame: av.VideoFrame) -> Pixels:
        if self._display.transfer is None:
            rgb = super()._unturned(frame)
        else:
            signal: Any = through_filter(frame, "left", "rgb48le").to_ndarray()
            rgb = to_srgb(signal, self._display.transfer, self._display.wide_gamut)
        alpha = _alpha_of(frame)
        if alpha is None or alpha.min() == _OPAQUE:
            return rgb
        if self._display.alpha_may_be_padding and not alpha.any():
            return rgb
        return np.asarray(to_rgb(Image.fromarray(np.dstack([rgb, alpha]))))


def _alpha_of(frame: av.VideoFrame) -> NDArray[np.uint8] | None:
    """None if the frame cannot have any. The usual formats need no conversion."""
    name = frame.format.name
    pixels: Any
    if name.startswith(_WITHOUT_ALPHA):
        return None
    if name in _PACKED_WITH_ALPHA:
        pixels = frame.to_ndarray()
    elif _has_alpha(frame.format) or (frame.format.has_palette and _has_clear_colours(frame)):
        name, pixels = "rgba", through_filter(frame, "left", "rgba").to_ndarray()
    else:
        return None
    alpha: NDArray[np.uint8] = pixels[..., name.index("a")]
    return alpha


def _has_clear_colours(frame: av.VideoFrame) -> bool:
    palette = np.frombuffer(bytes(frame.planes[1]), np.uint32)  # ARGB
    return bool((palette >> 24 != _OPAQUE).any())
