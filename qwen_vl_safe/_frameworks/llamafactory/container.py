"""As much of a PyAV container as LLaMA-Factory uses, with our own reader behind it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

from PIL import Image

from qwen_vl_safe._frameworks.llamafactory.images import finished
from qwen_vl_safe._frameworks.media import BARE_PYAV, AnyVideo, GreyVideo, header_of, load_item
from qwen_vl_safe._loader.open_video import Frames, Video, open_video, read_resized
from qwen_vl_safe._request.geometry import Size


class Frame(NamedTuple):
    to_image: Callable[[], Image.Image]


class Stream:
    type = "video"

    def __init__(self, video: AnyVideo, path: str) -> None:
        self.video = video
        header = header_of(video, path)
        self.frames, self.duration, self.time_base, self.average_rate = header[:4]
        self.is_one_of_several = header.is_one_of_several
        self.height, self.width = self.size = Size(video.height, video.width)
        self.selected: Sequence[int] = range(video.num_frames)
        self.resizes: Sequence[Size] | None = None  # None if the host is to resize the frames

    def select(self, indices: Sequence[int], resizes: Sequence[Size] | None) -> Sequence[int]:
        """Note what to decode, and return the indices that the host should go on with.

        If the header has no count, the host asks for frames past the end. With no duration
        either, it finds that out by decoding. With one, it would count tokens for them.
        """
        self.resizes = resizes
        self.selected = indices[: sum(index < self.video.num_frames for index in indices)]
        return indices if self.duration is None else self.selected


class Container:
    def __init__(self, path: str) -> None:
        def open_stream(*_: object) -> Stream:
            with ExitStack() as on_failure:
                stream = Stream(on_failure.enter_context(open_video(path)), path)
                on_failure.pop_all()
                return stream

        self._path = path
        self.streams = [
            load_item("video", path, open_stream, lambda: Stream(GreyVideo(), path), BARE_PYAV)
        ]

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

        with closing(self):  # the host leaves that to the garbage collector
            frames = load_item("video", self._path, read, grey, counted=False)
        pixels = dict(zip(indices, frames.data, strict=True))

        def to_image(index: int) -> Image.Image:
            image = Image.merge("RGB", [Image.fromarray(plane) for plane in pixels[index].numpy()])
            return image if stream.resizes is None else finished(image)

        for index in range(max(indices) + 1):
            yield Frame(partial(to_image, index))

    def close(self) -> None:
        self.streams[0].video.close()
