"""The items of a call, and one handler for each kind of request."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._image.decode import image_differences, image_header_size, load_image
from qwen_vl_safe._image.salvage import NEUTRAL_GREY
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe._request.limits import (
    check_image_file,
    check_list_length,
    check_sound,
    image_target,
    video_target,
)
from qwen_vl_safe._request.parts import (
    Place,
    is_audio_part,
    kind_of,
    placed_parts,
    source_in,
    vision_parts,
)
from qwen_vl_safe._request.requests import (
    AudioRequest,
    DecodedVideoRequest,
    FrameListRequest,
    ImageRequest,
    Sizing,
    VideoFileRequest,
    parse,
)
from qwen_vl_safe._sources.blob import MemoryBlob
from qwen_vl_safe._sources.frame_folders import frames_in_folder
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe._sources.resolve import Opened, downloading_ahead, is_downloaded, open_source
from qwen_vl_safe._video import decoded, files, frame_list
from qwen_vl_safe._video.clip import Canvas, Clip
from qwen_vl_safe._video.frame_list import list_timing
from qwen_vl_safe._video.protocol import CannotReadError, ReadSettings
from qwen_vl_safe.errors import MediaError
from qwen_vl_safe.repairs import Repair, refuse_past

_Value = TypeVar("_Value")


class Sound(NamedTuple):
    samples: NDArray[np.float32]
    rate: int


Media = Image.Image | Clip | Sound
# How far measuring looks: at the least that gives the shape, at every header, or at every frame.
Scrutiny = Literal["least", "headers", "frames"]

PLACEHOLDER_SOURCE = Size(224, 224)
_PLACEHOLDER_S = 1.0  # as long as the grey clip


class Item(NamedTuple):
    kind: Kind
    part: Any  # as the caller gave it
    place: Place | None = None

    @property
    def source(self) -> str:
        """A short name for messages, without secrets."""
        return describe(source_in(self.part, self.kind))


@dataclass(frozen=True)
class Loaded(Generic[_Value]):
    item: Item
    value: _Value | None  # None if the item was dropped
    repairs: list[Repair]


def items_in(conversations: Any) -> list[Item]:
    found = vision_parts(conversations)
    return [Item(kind_of(part) or "image", part, place) for place, part in found]


def sounds_in(conversations: Any, of_videos: bool) -> list[Item]:
    return [
        Item("audio", part, place)
        for place, part in placed_parts(conversations)
        if (of_videos and kind_of(part) == "video") or (not kind_of(part) and is_audio_part(part))
    ]


class Handler(Protocol):
    """Holds one request, and knows how its kind is read."""

    def load(self, job: Job) -> tuple[Media, list[Repair]]: ...

    def measure(self, job: Job, scrutiny: Scrutiny) -> tuple[Shape, list[Repair]]:
        """The shape that ``load`` would give, and the damage that this much scrutiny finds."""

    def placeholder(self, job: Job) -> Media:
        """Something grey or silent of this kind, which keeps its slot in the prompt valid."""


@dataclass(frozen=True)
class ImageHandler:
    request: ImageRequest

    def load(self, job: Job) -> tuple[Media, list[Repair]]:
        return load_image(self.request, job)

    def measure(self, job: Job, scrutiny: Scrutiny) -> tuple[Shape, list[Repair]]:
        if scrutiny != "frames":
            source_size = image_header_size(self.request.source, job)
            size = image_target(self.request.sizing, source_size, job)
            return Shape(size, source_size=source_size), []
        request = replace(self.request, source=_downloaded_once(self.request.source, job))
        shape, repairs = measure_by_loading(ImageHandler(request), job)
        return shape._replace(source_size=image_header_size(request.source, job)), repairs

    def placeholder(self, job: Job) -> Media:
        return grey_image(self.request.sizing, job)


@dataclass(frozen=True)
class VideoFileHandler:
    request: VideoFileRequest

    def load(self, job: Job) -> tuple[Clip, list[Repair]]:
        return files.load_file(self.request, job)

    def measure(self, job: Job, scrutiny: Scrutiny) -> tuple[Shape, list[Repair]]:
        return files.measure_file(self.request, job, decode_all=scrutiny == "frames")

    def placeholder(self, job: Job) -> Media:
        return grey_clip(self.request.sizing, job)


@dataclass(frozen=True)
class FrameListHandler:
    request: FrameListRequest
    fetch_frame: frame_list.FrameFetcher | None = None

    def load(self, job: Job) -> tuple[Clip, list[Repair]]:
        if self.fetch_frame is not None:
            return frame_list.load_frame_list(self.request, job, self.fetch_frame)
        with downloading_frames(self.request, job):
            return frame_list.load_frame_list(self.request, job)

    def measure(self, job: Job, scrutiny: Scrutiny) -> tuple[Shape, list[Repair]]:
        if scrutiny == "frames":
            return measure_by_loading(self, job)
        return frame_list.measure_frame_list(self.request, job, every_header=scrutiny == "headers")

    def placeholder(self, job: Job) -> Media:
        return grey_clip(self.request.sizing, job)


@dataclass(frozen=True)
class DecodedVideoHandler:
    request: DecodedVideoRequest

    def load(self, job: Job) -> tuple[Clip, list[Repair]]:
        return decoded.load_decoded(self.request, job), []

    def measure(self, job: Job, scrutiny: Scrutiny) -> tuple[Shape, list[Repair]]:
        return decoded.measure_decoded(self.request, job), []

    def placeholder(self, job: Job) -> Media:
        return grey_clip(self.request.sizing, job)


@dataclass(frozen=True)
class AudioHandler:
    request: AudioRequest
    rate: int
    picture: Handler | None = None  # if it is the sound of a video
    most_samples: int | None = None

    def load(self, job: Job) -> tuple[Media, list[Repair]]:
        samples, repairs = self.samples(job)
        if (most := self.most_samples) is not None and len(samples) > most:
            lost = 1 - most / len(samples)
            detail = (
                f"it lasts {len(samples) / self.rate:.1f} s, "
                f"and the processor keeps only the first {most / self.rate:.1f} s"
            )
            refuse_past(job.options.max_damage, lost, detail)
            repairs.append(Repair("truncated", describe(self.request.source), detail, lost))
            samples = samples[:most]
        return Sound(samples, self.rate), repairs

    def samples(self, job: Job) -> tuple[NDArray[np.float32], list[Repair]]:
        from qwen_vl_safe._audio.sound import load_sound  # PyAV is slow to import

        return load_sound(self.request, self.rate, job)

    def measure(self, job: Job, scrutiny: Scrutiny) -> tuple[Shape, list[Repair]]:
        return measure_by_loading(self, job)  # no header tells the length to the sample

    def placeholder(self, job: Job) -> Media:
        """Silence, for as long as the range and the picture last."""
        end_s = math.inf if self.request.end_s is None else self.request.end_s
        seconds = min(end_s - self.request.start_s, self._seconds_of_picture(job))
        length = math.ceil(
            round(self.rate * (seconds if seconds < math.inf else _PLACEHOLDER_S), 3)
        )
        length = min(length, self.most_samples or length)
        check_sound(length, job.options)
        return Sound(np.zeros(length, np.float32), self.rate)

    def _seconds_of_picture(self, job: Job) -> float:
        try:
            return self.picture.measure(job, "least")[0].duration_s if self.picture else math.inf
        except MediaError:  # the picture gets a placeholder too, and a report of its own
            return math.inf


def downloading_frames(request: FrameListRequest, job: Job) -> AbstractContextManager[None]:
    check_list_length(len(request.frames), job.options)
    sources = ((frame, False, 0) for frame in request.frames)
    return downloading_ahead(sources, job.options, job.rules.max_num_workers_fetch_video)


def _downloaded_once(image: Any, job: Job) -> Any:
    """The source, in a form that costs no second download if it is read again."""
    if not is_downloaded(image):
        return image
    with open_source(image, job.options, job.deadline) as blob:
        check_image_file(blob.size, job.options)
        return Opened(describe(image), MemoryBlob(blob.read()))


def measure_by_loading(handler: Handler, job: Job) -> tuple[Shape, list[Repair]]:
    media, repairs = handler.load(job)
    return shape_of(media), repairs


def shape_of(media: Media) -> Shape:
    """A loaded image no longer knows the size of its source."""
    if isinstance(media, Image.Image):
        return Shape(Size(media.height, media.width))
    if isinstance(media, Sound):
        return Shape(Size(0, 0), duration_s=len(media.samples) / media.rate)
    return media.shape(media.size, media.source_size)._replace(frames=len(media.frames))


def grey_image(sizing: Sizing, job: Job) -> Image.Image:
    size = image_target(sizing, PLACEHOLDER_SOURCE, job)
    return Image.new("RGB", (size.width, size.height), (NEUTRAL_GREY,) * 3)


def grey_clip(sizing: Sizing, job: Job) -> Clip:
    frames = job.rules.frame_factor
    size = video_target(sizing, PLACEHOLDER_SOURCE, frames, job)
    canvas = Canvas(frames, size, job.options.dtype, job)
    canvas.array.fill(NEUTRAL_GREY)
    return list_timing(FrameListRequest(()), frames).clip(canvas.tensor(), None)


def differences(item: Item, job: Job) -> list[str]:
    """How the item would look different in a viewer, less what ``appearance`` has applied.

    The reasons are "turned by EXIF", "ICC profile", "HDR", "non-square pixels" and "alpha".

    A frame list is judged by its first frame. An unreadable item raises its ``MediaError``.
    """
    request = parse(item.part, item.kind)
    if isinstance(request, ImageRequest):
        return _image_differences(request.source, job)
    if isinstance(request, FrameListRequest):
        return _image_differences(request.frames[0], job) if len(request.frames) else []
    if (frames := frames_in_folder(request.source, job.options)) is not None:
        return _image_differences(frames[0], job)
    from qwen_vl_safe._video.pyav import stream
    from qwen_vl_safe._video.pyav.convert import display_properties

    with open_source(request.source, job.options, job.deadline, is_video=True) as blob:
        sniffing.refuse_non_media(blob)
        try:
            with stream.translating():
                opened = stream.OpenStream(blob, ReadSettings(job.options, 1, job.deadline))
        except CannotReadError:  # another backend may read it, and shows it as stored
            return []
        with closing(opened), stream.translating():
            opened.settle_display()
            applied = opened.display.differences()
            found = display_properties(opened.video).differences()
            return [reason for reason in found if reason not in applied]


def _image_differences(source: Any, job: Job) -> list[str]:
    applied = "ICC profile" if job.options.appearance == "displayed" else None
    return [reason for reason in image_differences(source, job) if reason != applied]
