"""Where our time goes, and the floor: decoding the needed packets and doing nothing else."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import av

from qwen_vl_safe._cli.bench.workload import Workload, options_for
from qwen_vl_safe._image.decode import decode_image
from qwen_vl_safe._loader.handlers import Item
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._request import parts
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._runtime import process_cache
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video.clip import Canvas
from qwen_vl_safe._video.protocol import ReadSettings
from qwen_vl_safe._video.pyav.reader import PyAVReader


@contextmanager
def _reader(path: str, threads: int) -> Iterator[PyAVReader]:
    settings = ReadSettings(options_for(threads), threads, Deadline(float("inf")))
    with ExitStack() as stack:
        blob = stack.enter_context(open_source(path, settings.options, settings.deadline))
        yield stack.enter_context(closing(PyAVReader(blob, settings)))


def frame_size(path: str) -> Size:
    with _reader(path, 1) as reader:
        return reader.size


def floor(path: str, indices: list[int], threads: int) -> Callable[[Deadline], tuple[None, None]]:
    def decode(_: Deadline) -> tuple[None, None]:
        with _reader(path, threads) as reader:
            reader.decode(sorted(set(indices)), lambda *_: None)
        return None, None

    return decode


def stage_seconds(
    workload: Workload, indices: list[int], size: Size, resize: Any
) -> dict[str, float]:
    """CPU seconds on one thread."""
    process_cache.clear()
    spent: dict[str, float] = defaultdict(float)
    loader = make_loader(workload.patch_size, options_for(1, resize=resize))

    def timed(stage: str, work: Callable[[], Any]) -> Any:
        start = time.process_time()
        result = work()
        spent[stage] += time.process_time() - start
        return result

    if not workload.is_file:
        source = workload.part[workload.kind]
        for each in parts.frames_in(source) or [source]:
            timed("decode", partial(decode_image, each, loader.job(1), lambda stored: stored, True))
        timed(
            "resize",
            lambda: loader.handler_for(Item(workload.kind, workload.part)).load(loader.job(1)),
        )
        spent["resize"] = max(0.0, spent["resize"] - spent["decode"])
        return dict(spent)

    distinct = sorted(set(indices))
    canvas = Canvas(len(distinct), size, "float32", loader.job(1))

    def on_frame(index: int, frame: av.VideoFrame) -> None:
        pixels = timed("convert", lambda: reader.converter.pixels(frame))
        timed("resize", lambda: canvas.paint([distinct.index(index)], pixels))

    with ExitStack() as stack:
        reader = timed("index", lambda: stack.enter_context(_reader(workload.part["video"], 1)))
        spent["decode"] = 0.0
        timed("decode", lambda: reader.decode(distinct, on_frame))
    spent["decode"] -= spent["convert"] + spent["resize"]
    return dict(spent)
