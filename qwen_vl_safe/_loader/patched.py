"""Handlers for what a program has replaced in ``vision_process``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from qwen_vl_safe._kernels.reference import interpolate
from qwen_vl_safe._loader.cache.lookup import CachedVideoFile, read_at_source_size
from qwen_vl_safe._loader.handlers import Handler, Item, Media, Scrutiny, VideoFileHandler
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe._request.limits import video_target, warn_of_overrun
from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._request.requests import FrameListRequest, Sizing, VideoFileRequest
from qwen_vl_safe._runtime.signals import uninterrupted
from qwen_vl_safe._runtime.threads import map_in_threads, serial_torch
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe._video.clip import Canvas, Clip, Timing
from qwen_vl_safe._video.frame_list import FrameFetcher
from qwen_vl_safe._video.metadata import VideoMetadata
from qwen_vl_safe.errors import (
    DecodeError,
    EmptyVideoError,
    MediaNotFoundError,
    RequestError,
    VisionError,
    is_machine_fault,
    summary_of,
)
from qwen_vl_safe.repairs import Repair

if TYPE_CHECKING:
    import torch

CustomReader = Callable[[dict[str, Any]], Any]
Fetcher = Callable[[Any], Any]  # from a part to whatever the replacement returns
ReaderResult = tuple["torch.Tensor", VideoMetadata, float]

# What the frames will be resized for, while a ``PassThroughReader`` runs.
_RESIZING_FOR: ContextVar[tuple[Sizing, Job] | None] = ContextVar("resizing_for", default=None)


@dataclass(frozen=True)
class PassThroughReader:
    """A framework's wrapper of our reader, which its adapter knows to return our result untouched.

    Each frame can then be resized as it is decoded, and they are never all held at source size.
    """

    wrapper: CustomReader

    def __call__(self, ele: dict[str, Any]) -> Any:
        return self.wrapper(ele)


@dataclass(frozen=True)
class Replacements:
    reader: CustomReader | None = None  # from ``VIDEO_READER_BACKENDS``
    fetch_image: Callable[..., Image.Image] | None = None  # for a list's frames
    fetchers: Mapping[Kind, Fetcher] = field(default_factory=dict)  # for whole items

    @property
    def allow_threads(self) -> bool:
        """Whether nothing is replaced. A framework's replacement may not be safe on threads."""
        return self.reader is None and not self.fetchers

    def frame_fetcher(self, request: FrameListRequest) -> FrameFetcher | None:
        if (fetch_image := self.fetch_image) is None:
            return None
        media_keys = ("type", "video", "image")
        settings = {key: value for key, value in request.element.items() if key not in media_keys}
        return lambda frame, patch_size: fetch_image({"image": frame, **settings}, patch_size)


@dataclass(frozen=True)
class ReplacedFetcher:
    """Loads through a framework's own function, which gets the part unparsed.

    It may know forms that we do not.
    """

    fetch: Fetcher
    item: Item
    blank: Handler  # ours, for the same kind

    def load(self, job: Job) -> tuple[Media, list[Repair]]:
        return self.fetch(self.item.part), []

    def measure(self, job: Job, scrutiny: Scrutiny) -> tuple[Shape, list[Repair]]:
        raise RequestError("what a replaced function returns cannot be measured")

    def placeholder(self, job: Job) -> Media:
        return self.blank.placeholder(job)


@dataclass(frozen=True)
class ReplacedReader(VideoFileHandler):
    reader: CustomReader

    def load(self, job: Job) -> tuple[Clip, list[Repair]]:
        result = _call(self.reader, self.request, job)
        if isinstance(result, Clip):
            return result, []
        return _resized(result, self.request, job), []


def read_for(request: VideoFileRequest, job: Job) -> tuple[ReaderResult | Clip, list[Repair]]:
    """What ``_read_video_*`` returns: upstream's three values, at source size.

    Only a ``PassThroughReader`` gets the finished clip instead.
    """
    if (resizing_for := _RESIZING_FOR.get()) is not None:
        sizing, outer = resizing_for
        return CachedVideoFile(replace(request, sizing=sizing)).load(outer)
    clip, repairs = read_at_source_size(request, job)
    return (clip.frames, clip.metadata, clip.sample_fps), repairs


def _resized(result: Any, request: VideoFileRequest, job: Job) -> Clip:
    import torch

    video, metadata, sample_fps = _unpack(result, request, job)
    size = video_target(request.sizing, Size(*video.shape[2:]), len(video), job)
    warn_of_overrun(request.sizing, size, len(video), describe(request.source), job)
    if video.dtype == torch.uint8:
        canvas, frames = Canvas(len(video), size, job.options.dtype, job), video.permute(0, 2, 3, 1)
        map_in_threads(
            lambda n: canvas.paint([n], frames[n].numpy()), range(len(video)), job.threads
        )
        resized = canvas.tensor()
    else:
        with serial_torch():
            resized = interpolate(video.float(), size)
        if job.options.dtype == "uint8":
            resized = resized.clamp(0, 255).round().byte()
    return Timing.from_metadata(metadata, sample_fps).clip(resized, Size(*video.shape[2:]))


@uninterrupted
def _call(reader: CustomReader, request: VideoFileRequest, job: Job) -> Any:
    passes_through = isinstance(reader, PassThroughReader)
    token = _RESIZING_FOR.set((request.sizing, job) if passes_through else None)
    try:
        return reader({**request.element, "video": unwrap(request.source)})
    except VisionError:
        raise
    except FileNotFoundError as error:
        raise MediaNotFoundError("no such file") from error
    except (OSError, RuntimeError, ValueError) as error:  # how decoders report a bad file
        if is_machine_fault(error):
            raise
        raise DecodeError(f"the replaced video reader failed ({summary_of(error)})") from error
    finally:
        _RESIZING_FOR.reset(token)


def _unpack(result: Any, request: VideoFileRequest, job: Job) -> ReaderResult:
    """Over upstream's releases a reader has returned frames, then a rate too, then metadata too."""
    import torch

    frames, *extras = result if isinstance(result, tuple) else (result,)
    if (
        not isinstance(frames, (torch.Tensor, np.ndarray))
        or frames.ndim != 4
        or frames.shape[1] != 3
    ):
        raise RequestError("a video reader must return RGB frames as a TCHW tensor")
    if not len(frames):
        raise EmptyVideoError("the replaced video reader returned no frames")
    rates = [extra for extra in extras if extra is not None and not isinstance(extra, Mapping)]
    sample_fps = float(rates[0] if rates else request.sampling.fps or job.rules.fps)
    metadata: Any = {
        "fps": sample_fps,
        "frames_indices": range(len(frames)),
        "total_num_frames": len(frames),
        **next((extra for extra in extras if isinstance(extra, Mapping)), {}),
    }
    metadata["frames_indices"] = np.asarray(metadata["frames_indices"]).tolist()
    metadata["fps"] = float(metadata["fps"] or sample_fps)
    return torch.as_tensor(frames).detach().cpu(), metadata, sample_fps
