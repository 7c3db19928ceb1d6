"""Reads a file the plain way, as trainers do, to learn whether they would get through it."""

from __future__ import annotations

import io
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video.backends.pyav.versions import LENIENT_TAGS
from qwen_vl_safe.errors import DecodeError, is_machine_fault, summary_of


class VideoHeader(NamedTuple):
    """What the container claims, which need not be so."""

    size: Size
    frames: int  # 0 if it does not say
    packets: int  # counted only then
    fps: float
    duration_s: float
    start_s: float


def video_header(source: Any, job: Job) -> VideoHeader:
    with open_source(source, job.options, job.deadline) as blob:
        try:
            with av.open(blob.cursor(), "r", **LENIENT_TAGS) as container:
                stream = container.streams.video[0]
                base = stream.time_base or 0
                packets = 0 if stream.frames else sum(p.size > 0 for p in container.demux(stream))
                fps = float(stream.average_rate or stream.guessed_rate or 1)
                return VideoHeader(
                    Size(stream.codec_context.height, stream.codec_context.width),
                    stream.frames,
                    packets,
                    fps,
                    float((stream.duration or 0) * base) or packets / fps,
                    float((stream.start_time or 0) * base),
                )
        except (av.FFmpegError, IndexError) as error:
            if is_machine_fault(error):
                raise
            raise DecodeError(f"PyAV cannot read it ({summary_of(error)})") from error


def with_pillow(data: bytes) -> None:
    Image.open(io.BytesIO(data)).convert("RGB")


def with_pyav(data: bytes | str) -> None:
    with av.open(io.BytesIO(data) if isinstance(data, bytes) else data, "r") as container:
        promised = container.streams.video[0].frames
        if sum(1 for _ in container.decode(video=0)) < promised:
            raise EOFError("it gives fewer frames than its header counts")


def with_torchcodec(data: bytes | str, frames: int) -> None:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(data, num_ffmpeg_threads=1)
    for index in np.linspace(0, len(decoder) - 1, frames).round().astype(int).tolist():
        decoder.get_frame_at(index)
