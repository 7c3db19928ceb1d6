"""Writes bar-coded clips with PyAV."""

import io
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from tests.support.barcode import draw

FPS, N, GOP = 25, 150, 25
X264 = f"keyint={GOP}:min-keyint={GOP}:scenecut=0:b-adapt=0:threads=1"


def to_yuv420(rgb, matrix, full):
    """Textbook RGB -> planar YUV, so the truth does not depend on swscale."""
    kr, kb = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}[matrix]
    r, g, b = np.moveaxis(rgb.astype(np.float32) / 255, 2, 0)
    y = kr * r + (1 - kr - kb) * g + kb * b
    h, w = y.shape
    chroma = [(c - y) / (2 - 2 * k) for c, k in ((b, kb), (r, kr))]
    chroma = [
        128 + (255 if full else 224) * c.reshape(h // 2, 2, w // 2, 2).mean((1, 3)) for c in chroma
    ]
    planes = [255 * y if full else 16 + 219 * y, *chroma]
    return (
        np.concatenate([p.ravel() for p in planes])
        .round()
        .clip(0, 255)
        .astype(np.uint8)
        .reshape(-1, w)
    )


class Pipe(io.RawIOBase):
    """An output the muxer cannot seek back in, like a browser's MediaRecorder."""

    def __init__(self, f):
        self.f = f

    def writable(self):
        return True

    def write(self, b):
        return self.f.write(b)


def add_audio(out, stream, seconds):
    for at in range(0, int(seconds * 16000), 1024):
        wave = np.sin(np.arange(at, at + 1024, dtype=np.float32) / 8)[None] / 8
        frame = av.AudioFrame.from_ndarray(wave, format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 16000, at
        out.mux(stream.encode(frame))
    out.mux(stream.encode())


def encode(
    path,
    codes=range(N),
    *,
    ms=None,
    codec="libx264",
    params="bframes=2:b-pyramid=none",
    options=None,
    fmt=None,
    mux=None,
    size=(160, 120),
    rotate=0,
    matrix="bt601",
    full=False,
    tag=False,
    pipe=False,
    audio=0,
    title=None,
):
    options = options or {
        "libx264": {"preset": "veryfast", "crf": "20", "x264-params": f"{X264}:{params}"},
        "libx265": {
            "preset": "ultrafast",
            "x265-params": f"keyint={GOP}:min-keyint={GOP}:scenecut=0:open-gop=1"
            ":log-level=none:pools=none",
        },
        "libvpx": {"deadline": "realtime", "g": str(GOP), "b": "300k"},
        "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "g": str(GOP), "b": "300k"},
    }.get(codec, {"g": str(GOP), "bf": "2", "b": "400k"})
    with (
        open(path, "wb") as f,
        av.open(
            Pipe(f) if pipe else str(path), "w", format=fmt, container_options=mux or {}
        ) as out,
    ):
        if title:
            out.metadata["title"] = title
        s = out.add_stream(codec, rate=FPS, options=options)
        s.width, s.height = size[::-1] if rotate % 180 else size
        s.pix_fmt = "yuv420p"
        base = s.codec_context.time_base = Fraction(1, 1000 if ms else FPS)
        if tag:
            s.codec_context.colorspace = {"bt709": 1, "bt601": 6}[matrix]
            s.codec_context.color_range = 2 if full else 1
        sound = out.add_stream("aac", rate=16000, layout="mono") if audio else None
        for i, code in enumerate(codes):
            rgb = np.rot90(draw(code, *size), -rotate // 90)
            frame = av.VideoFrame.from_ndarray(to_yuv420(rgb, matrix, full), format="yuv420p")
            frame.pts, frame.time_base = ms[i] if ms else i, base
            out.mux(s.encode(frame))
        out.mux(s.encode())
        if audio:
            add_audio(out, sound, audio)
    if rotate:
        set_display_matrix(path, rotate)


def set_display_matrix(path, degrees, mirror=False):
    """Turn counter-clockwise, then mirror. Not every PyAV can write this, so it is patched in."""
    path = Path(path)
    if path.suffix != ".mp4":  # Matroska takes the matrix over from an MP4
        remux(path, turned := path.with_name("_turned.mp4"))
        set_display_matrix(turned, degrees, mirror)
        remux(turned, path)
        turned.unlink()
        return
    cosine, sine = (round(f(np.radians(degrees))) << 16 for f in (np.cos, np.sin))
    flip = -1 if mirror else 1
    data = bytearray(path.read_bytes())
    matrix = (flip * cosine, -sine, 0, flip * sine, cosine)
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, *matrix)
    path.write_bytes(data)


def remux(src, dst, *, shift=0.0, first_packet=0, fmt=None, mux=None, cover=False):
    """Stream copy. A negative shift into MP4 writes an edit list, as `ffmpeg -ss -c copy` does."""
    with (
        av.open(str(src)) as inp,
        av.open(str(dst), "w", format=fmt, container_options=mux or {}) as out,
    ):
        v = inp.streams.video[0]
        art = add_cover(out) if cover else None
        s = out.add_stream_from_template(v)
        if cover:
            out.mux(
                art.encode(av.VideoFrame.from_ndarray(draw(999), format="rgb24")) + art.encode()
            )
        for p in [p for p in inp.demux(v) if p.size][first_packet:]:
            delta = round(shift / v.time_base)
            p.pts, p.stream = p.pts + delta, s
            p.dts = None if p.dts is None else p.dts + delta
            out.mux(p)


def add_cover(out):
    art = out.add_stream("mjpeg", rate=FPS)
    art.width, art.height, art.pix_fmt = 160, 120, "yuvj420p"
    art.disposition = av.stream.Disposition.attached_pic.value
    return art


def boxes(data):
    """MP4 boxes laid end to end -> [(type, bytes)]."""
    found = []
    while data:
        size, kind = struct.unpack(">I4s", data[:8])
        found.append((kind, data[:size]))
        data = data[size:]
    return found
