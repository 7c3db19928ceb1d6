"""One handler for each kind of request."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from PIL import Image

from qwen_vl_safe._engine import placeholders
from qwen_vl_safe._images.load import load_image, measure_image
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import check_list_length
from qwen_vl_safe._request.requests import FrameListRequest, ImageRequest, VideoFileRequest
from qwen_vl_safe._sources.resolve import downloading_ahead
from qwen_vl_safe._video import files, frame_list
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe.repairs import Repair

Media = Image.Image | Clip
# How far measuring looks: at the least that gives the shape, at every header, or at every frame.
Scrutiny = Literal["least", "headers", "frames"]


class Handler(Protocol):
    """Holds one request, and knows how its kind is read."""

    def load(self, job: Job) -> tuple[Media, list[Repair]]: ...

    def measure(self, job: Job, scrutiny: Scrutiny) -> tuple[Shape, list[Repair]]:
        """The shape that ``load`` would give, and the damage that this much scrutiny finds."""

    def placeholder(self, job: Job) -> Media:
        """A grey stand-in of this kind, which keeps a prompt's vision slot valid."""


@dataclass(frozen=True)
class ImageHandler:
    request: ImageRequest

    def load(self, job: Job) -> tuple[Media, list[Repair]]:
        return load_image(self.request, job)

    def measure(self, job: Job, scrutiny: Scrutiny) -> tuple[Shape, list[Repair]]:
        if scrutiny == "frames":
            return measure_by_loading(self, job)
        return Shape(measure_image(self.request, job)), []

    def placeholder(self, job: Job) -> Media:
        return placeholders.grey_image(self.request.sizing, job)


@dataclass(frozen=True)
class VideoFileHandler:
    request: VideoFileRequest

    def load(self, job: Job) -> tuple[Clip, list[Repair]]:
        return files.load_file(self.request, job)

    def measure(self, job: Job, scrutiny: Scrutiny) -> tuple[Shape, list[Repair]]:
        return files.measure_file(self.request, job, decode_all=scrutiny == "frames")

    def placeholder(self, job: Job) -> Media:
        return placeholders.grey_clip(self.request.sizing, job)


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
        return placeholders.grey_clip(self.request.sizing, job)


def downloading_frames(request: FrameListRequest, job: Job) -> AbstractContextManager[None]:
    check_list_length(len(request.frames), job.options)
    sources = ((frame, False) for frame in request.frames)
    return downloading_ahead(sources, job.options, job.rules.max_num_workers_fetch_video)


def measure_by_loading(handler: Handler, job: Job) -> tuple[Shape, list[Repair]]:
    media, repairs = handler.load(job)
    return shape_of(media), repairs


def shape_of(media: Media) -> Shape:
    if isinstance(media, Image.Image):
        return Shape(Size(media.height, media.width))
    frames = len(media.frames)
    return Shape(Size(*media.frames.shape[2:]), frames, frames / media.sample_fps)
