"""As much of a PyAV container as LLaMA-Factory uses, with our own reader behind it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from functools import partial
from itertools import islice
from typing import NamedTuple

import av
from PIL import Image

from qwen_vl_safe._frameworks.llamafactory.images import finished
from qwen_vl_safe._frameworks.media import AnyVideo, GreyVideo, Header, header_of, load_item
from qwen_vl_safe._frameworks.sources import local_path
from qwen_vl_safe._loader.open_video import Frames, Video, open_for_sampling, read_resized
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Rendering
from qwen_vl_safe._runtime.signals import keeping_interrupts
from qwen_vl_safe._video.pyav.versions import open_container
from qwen_vl_safe.errors import DecodeError, InvalidElementError, is_machine_fault, summary_of

_RENDERING = Rendering(pyavs_own_colours=True)  # the trainer's bits, but upright
_NTSC = Fraction(1000, 1001)  # 29.97 frames a second, for 30
_ROUNDING_S, _HARMLESS_S = 0.002, 0.1


class Frame(NamedTuple):
    to_image: Callable[[], Image.Image]


class Stream:
    type = "video"

    def __init__(self, video: AnyVideo, source: str | bytes) -> None:
        self.video = video
        path = local_path(source)
        claimed = None if path is None else header_of(video, path)
        header = _true_header(video, claimed)
        self.frames, self.duration, self.time_base, self.average_rate = header[:4]
        self.is_left_to_trainer = False
        if path is not None and claimed is not None and claimed.is_one_of_several:
            self.is_left_to_trainer = _trainer_takes_another_stream(path)
        self.height, self.width = self.size = Size(video.height, video.width)
        self.selected: Sequence[int] = range(video.num_frames)
        self.resizes: Sequence[Size] | None = None  # None if the trainer is to resize the frames

    def select(self, indices: Sequence[int], resizes: Sequence[Size] | None) -> Sequence[int]:
        """Notes what to decode, and returns the indices for the trainer to go on with."""
        self.selected, self.resizes = indices, resizes
        return indices


def _true_header(video: AnyVideo, claimed: Header | None) -> Header:
    """The header that the same frames would have in an MP4.

    Without a count of frames, as in Matroska, the trainer would take only the first ones.
    """
    if claimed is not None and claimed.frames == video.num_frames and claimed.duration:
        drift_s = _error_s(video, claimed.average_rate)  # of index / rate, which the model is told
        if drift_s <= max(_HARMLESS_S, 2 / video.fps):
            return claimed
    rate = _exact_rate(video, None if claimed is None else claimed.average_rate)
    return Header(video.num_frames, video.num_frames, 1 / rate, rate)


def _exact_rate(video: AnyVideo, claimed: Fraction | None) -> Fraction:
    """Matroska rounds times to milliseconds, and 9.999 s would be sampled a frame short of 10."""
    error_s = partial(_error_s, video)
    whole = Fraction(max(1, round(video.fps)))
    rates = sorted((whole, whole * _NTSC), key=lambda rate: (rate != claimed, error_s(rate)))
    if claimed is not None:
        rates.append(claimed)
    return next((rate for rate in rates if error_s(rate) <= _ROUNDING_S), Fraction(video.fps))


def _error_s(video: AnyVideo, rate: Fraction) -> float:
    return abs(float(video.num_frames / rate) - video.duration_s)


def _trainer_takes_another_stream(path: str) -> bool:
    """It takes a file's first video stream, and our reader the one that a player shows."""
    try:
        with keeping_interrupts(), open(path, "rb") as file, open_container(file) as container:
            first = container.streams.video[0]
            if first is container.streams.best("video"):
                return False
            is_upright = all(frame.rotation == 0 for frame in islice(container.decode(first), 1))
            is_counted = first.frames > 0
    except av.FFmpegError as error:
        if is_machine_fault(error):
            raise
        raise DecodeError(f"its first video stream is unreadable ({summary_of(error)})") from error
    if not (is_upright and is_counted):
        raise InvalidElementError(
            "it has several video streams, and LLaMA-Factory would misread the first; "
            "copy the one that you want to a file of its own"
        )
    return True


class Container:
    def __init__(self, source: str | bytes) -> None:
        def open_stream(*_: object) -> Stream:
            with ExitStack() as on_failure:
                stream = Stream(on_failure.enter_context(open_for_sampling(source)), source)
                on_failure.pop_all()
                return stream

        def grey_stream() -> Stream:
            return Stream(GreyVideo(), source)

        self._source = source
        self.streams = [load_item("video", source, open_stream, grey_stream, _RENDERING)]

    def seek(self, offset: int) -> None:
        if offset:
            raise NotImplementedError("the adapter decodes only from a video's start")

    def decode(self, stream: Stream) -> Iterator[Frame]:
        """Every frame up to the last one selected. Only those selected have pixels."""
        indices = [int(index) for index in stream.selected]
        video, resizes = stream.video, stream.resizes or ()

        def grey() -> Frames:
            return GreyVideo(*(stream.size, *resizes)[-1]).read(indices)

        def read(*_: object) -> Frames:
            return read_resized(video, indices, resizes) if isinstance(video, Video) else grey()

        with closing(self):  # the trainer leaves that to the garbage collector
            frames = load_item("video", self._source, read, grey, counted=False)
        pixels = dict(zip(indices, frames.data, strict=True))

        def to_image(index: int) -> Image.Image:
            image = Image.merge("RGB", [Image.fromarray(plane) for plane in pixels[index].numpy()])
            return image if stream.resizes is None else finished(image)

        for index in range(max(indices) + 1):
            yield Frame(partial(to_image, index))

    def close(self) -> None:
        self.streams[0].video.close()
