"""Generated footage, for proving that a backend works and for benchmarks without real footage."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._video.pyav.versions import ONE_THREAD


def texture(size: Size, seed: int = 0) -> Image.Image:
    """Detail at every scale, fading as it gets finer, as in photographs."""
    generator = np.random.default_rng(seed)
    total = np.full((*size, 3), 128.0, np.float32)
    for cell in (256, 64, 16, 4, 2):
        channels = 3 if cell > 16 else 1  # fine detail has little colour
        coarse = generator.integers(
            0, 256, (size.height // cell + 2, size.width // cell + 2, channels)
        )
        layer = Image.fromarray(np.broadcast_to(coarse, (*coarse.shape[:2], 3)).astype(np.uint8))
        smooth = np.asarray(layer.resize(size[::-1], Image.Resampling.BICUBIC), np.float32)
        total += (smooth - 128) * 0.055 * cell**0.4
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))


def footage(size: Size, frames: int) -> Iterator[Pixels]:
    """A camera that pans over a scene, and an object that moves against it."""
    height, width = size
    scene = np.asarray(texture(Size(height * 3 // 2, width * 3 // 2)))
    thing = np.asarray(texture(Size(height // 3, height // 3), seed=1))
    for number in range(frames):
        across, down = (1 + np.sin(number / 40)) / 2, (1 + np.cos(number / 55)) / 2
        left, top = int(across * width // 2), int(down * height // 2)
        frame = scene[top : top + height, left : left + width].copy()
        x, y = int(down * (width - len(thing))), int(across * (height - len(thing)))
        frame[y : y + len(thing), x : x + len(thing)] = thing
        yield frame


@contextmanager
def keeping_scheduler() -> Iterator[None]:
    """Run as root, SVT-AV1 leaves the calling thread and its children at real-time priority."""
    if not hasattr(os, "sched_getscheduler"):
        yield
        return
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            os.sched_setscheduler(0, policy, parameters)


def encode(
    path: str | os.PathLike[str],
    frames: Iterable[Pixels],
    fps: int = 25,
    codec: str = "libx264",
    settings: Mapping[str, str] | None = None,
) -> None:
    remaining, converter = iter(frames), VideoReformatter()
    first = next(remaining)
    with keeping_scheduler(), av.open(os.fspath(path), "w") as container:
        stream = container.add_stream(codec, rate=fps, options=dict(settings or {}))
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = first.shape[0], first.shape[1], "yuv420p"
        for pixels in chain([first], remaining):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            container.mux(stream.encode(converter.reformat(frame, format="yuv420p", **ONE_THREAD)))
        container.mux(stream.encode(None))
