"""Takes clips apart into packets, so that a test can alter them and write them to any container."""

import io
import re
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import av
import numpy as np

from qwen_vl_safe._cli.bench.synthetic import keeping_scheduler
from qwen_vl_safe._video.pyav.convert import Converter
from tests.support.encoding import FPS
from tests.support.footage import scene

SIZE = (64, 48)
ENCODERS = {"h264": "libx264", "hevc": "libx265", "mpeg4": "mpeg4", "mpeg2video": "mpeg2video"}
RAW_FORMATS = {"h264": "h264", "hevc": "hevc", "mpeg4": "m4v", "mpeg2video": "mpegvideo"}
# The first byte after the start code, for each unit that holds a codec's parameters.
PARAMETER_UNITS = {
    "h264": b"\x67\x68",
    "hevc": b"\x40\x42\x44",
    "mpeg4": b"\xb0\xb5\x00\x20\xb2",
}


class Packet(NamedTuple):
    data: bytes  # with start codes
    pts: int  # in frames
    dts: int
    is_keyframe: bool


@cache
@keeping_scheduler()
def encoded(codec, count=12, gop=4, b_frames=0, settings="", seed=0):
    """Every keyframe has the parameters in front. ``settings`` are ``name=value:name=value``."""
    common = f"keyint={gop}:min-keyint={gop}:scenecut=0:b-adapt=0:bframes={b_frames}:{settings}"
    options = {
        "h264": {"preset": "superfast", "x264-params": f"threads=1:{common}"},
        "hevc": {"preset": "ultrafast", "x265-params": f"log-level=none:pools=none:{common}"},
    }.get(codec) or {"g": str(gop), "bf": str(b_frames), "sc_threshold": "1000000000"}
    if codec == "mpeg4" and settings:
        options |= dict([settings.split("=")])
    encoder = av.CodecContext.create(ENCODERS[codec], "w")
    (encoder.width, encoder.height), encoder.pix_fmt = SIZE, "yuv420p"
    encoder.time_base, encoder.framerate = Fraction(1, FPS), Fraction(FPS)
    encoder.options, encoder.thread_count, packets = options, 1, []
    for index, pixels in enumerate(scene(count, SIZE, seed)):
        frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
        frame.pts = index
        packets += encoder.encode(frame)
    packets += encoder.encode(None)
    return [Packet(bytes(p), p.pts, n - 2, p.is_keyframe) for n, p in enumerate(packets)]


def joined(parts):
    packets = []
    for part in parts:
        packets += [p._replace(pts=p.pts + len(packets), dts=p.dts + len(packets)) for p in part]
    return packets


def split_parameters(codec, data):
    """A packet's parameters, and the rest of it."""
    if codec == "mpeg2video":
        at = data.index(b"\0\0\1\xb8") if data.startswith(b"\0\0\1\xb3") else 0
        return data[:at], data[at:]
    units = [b"\0\0\1" + unit for unit in re.split(rb"\0\0\x01", data)[1:]]
    if codec != "mpeg4":
        units = [b"\0" + unit.rstrip(b"\0") for unit in units]
    is_parameter = [unit.lstrip(b"\0")[1] in PARAMETER_UNITS[codec] for unit in units]
    return tuple(
        b"".join(unit for unit, each in zip(units, is_parameter, strict=True) if each == wanted)
        for wanted in (True, False)
    )


def without_repeats(codec, packets, also_in_first=True):
    """The same packets, with parameters only where they change."""
    held, kept = None if also_in_first else split_parameters(codec, packets[0].data)[0], []
    for packet in packets:
        parameters, rest = split_parameters(codec, packet.data)
        kept.append(packet._replace(data=rest if parameters == held else parameters + rest))
        held = parameters or held
    return kept


def write(path, codec, packets, like=None, **mux):
    """The file's header takes its parameters from the start of ``like``, or of the packets."""
    raw = b"".join(packet.data for packet in (like or packets)[:4])
    with (
        av.open(io.BytesIO(raw), format=RAW_FORMATS[codec]) as source,
        av.open(str(path), "w", container_options=mux) as out,
    ):
        stream = out.add_stream_from_template(source.streams.video[0], opaque=True)
        stream.time_base = Fraction(1, FPS)
        for each in packets:
            packet = av.Packet(each.data)
            packet.pts, packet.dts, packet.duration = each.pts, each.dts, 1
            packet.stream, packet.time_base = stream, Fraction(1, FPS)
            # That muxer would put the header's parameters in front of every keyframe.
            packet.is_keyframe = each.is_keyframe and path.suffix != ".ts"
            out.mux(packet)
    return path


def front_to_back(source):
    """Every frame as TCHW, from a decoder that is given every packet."""
    converter = Converter()
    with av.open(io.BytesIO(source) if isinstance(source, bytes) else str(source)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = [converter.pixels(frame) for frame in container.decode(video=0)]
    return np.stack(frames).transpose(0, 3, 1, 2)
