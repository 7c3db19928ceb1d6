"""Clips and photographs with natural texture, and the ways in which files get damaged.

Bar codes compress to almost nothing, so damage in them seldom decodes. Here it often does.
"""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from qwen_vl_safe._cli.bench.synthetic import keeping_scheduler
from tests.support.encoding import FPS

ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "x264-params": "scenecut=0:threads=1"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"}),
    "vp9": ("libvpx-vp9", {"cpu-used": "5", "b": "0"}),
    "av1": ("libsvtav1", {"preset": "10", "svtav1-params": "lp=1"}),
}
QUALITY = {"h264": "23", "hevc": "26", "vp9": "36", "av1": "36"}
CONTAINERS = {
    "mp4": ("mp4", {"movflags": "faststart"}),
    "mp4, index last": ("mp4", {}),
    "fragmented mp4": ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
    "mkv": ("matroska", {"cluster_time_limit": "500", "fflags": "bitexact"}),
    "ts": ("mpegts", {}),
}


def landscape(width, height, seed=0):
    """Noise whose amplitude falls with its frequency, as that of photographs does."""
    noise = np.random.default_rng(seed).normal(size=(3, height, width))
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    fields = np.fft.irfft2(np.fft.rfft2(noise) / (frequency + 0.01) ** 1.2, (height, width))
    fields /= fields.std()
    return (128 + 42 * fields[0] + 16 * fields).clip(0, 255).astype(np.uint8).transpose(1, 2, 0)


def photograph(size=(336, 252), seed=0, **save):
    Image.fromarray(landscape(*size, seed)).save(buffer := io.BytesIO(), "JPEG", **save)
    return buffer.getvalue()


def scene(count, size, seed=0):
    """A pan over a landscape, with another that drifts across it. No two frames are alike."""
    width, height = size
    back, front = landscape(width + 2 * count, height + count, seed), landscape(*size, seed + 1)
    for index in range(count):
        frame = back[index // 2 :, 2 * index :][:height, :width].copy()
        left = index * (width // 2) // count
        patch = front[index % (height // 2) :][: height // 2, : width // 2]
        frame[height // 4 :, left:][: len(patch), : width // 2] = patch
        yield frame


@keeping_scheduler()
def film(path, codec, count=72, size=(84, 56), gop=12, seed=0, ms=None):
    """Writes an MP4, from which ``wrap`` makes the other containers."""
    encoder, options = ENCODERS[codec]
    options = {**options, "crf": QUALITY[codec], "g": str(gop)}
    with av.open(str(path), "w", format="mp4") as out:
        stream = out.add_stream(encoder, rate=FPS, options=options)
        (stream.width, stream.height), stream.pix_fmt = size, "yuv420p"
        base = stream.codec_context.time_base = Fraction(1, 1000 if ms else FPS)
        for index, pixels in enumerate(scene(count, size, seed)):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = ms[index] if ms else index, base
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return path


def wrap(source, container, sound=False, **mux):
    """The bytes of the same packets in another container, between packets of sound if asked."""
    format, options = CONTAINERS[container]
    path = source.with_suffix(".wrapped")
    with (
        av.open(str(source)) as original,
        av.open(str(path), "w", format=format, container_options=options | mux) as out,
    ):
        video = original.streams.video[0]
        stream = out.add_stream_from_template(video, opaque=True)
        audio = out.add_stream("aac", rate=8000, layout="mono") if sound else None
        samples = 0
        for packet in [each for each in original.demux(video) if each.size]:
            while audio and samples < packet.pts * video.time_base * 8000:
                wave = np.sin(np.arange(samples, samples + 1024, dtype=np.float32) ** 1.1 / 8)
                frame = av.AudioFrame.from_ndarray(wave[None] / 8, format="fltp", layout="mono")
                frame.sample_rate, frame.pts = 8000, samples
                out.mux(audio.encode(frame))
                samples += 1024
            packet.stream = stream
            out.mux(packet)
    return path.read_bytes()


def cut(data, start, end):
    return data[:start]


def zeroed(data, start, end):
    return data[:start] + bytes(end - start) + data[end:]


def dropped(data, start, end):
    return data[:start] + data[end:]


def repeated(data, start, end):
    return data[:end] + data[start:]


def restarted(data, start, end):
    return data[:start] + data


DAMAGE = (cut, zeroed, dropped, repeated, restarted)
