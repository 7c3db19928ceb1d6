"""A transformers processor's limits as a plain value, and its own choice of sizes and frames.

That arithmetic differs between families and releases, so transformers is asked, not imitated.
"""

from __future__ import annotations

import functools
import math
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from qwen_vl_safe._request.requests import Sampling, Sizing
from qwen_vl_safe.errors import InvalidElementError, summary_of


@dataclass(frozen=True)
class PixelRange:
    least: float = 0
    most: float = math.inf

    def overridden(self, least: float | None, most: float | None) -> PixelRange:
        """With the bounds that were asked for. A bound of our own gives way to them."""
        if least is not None and most is not None and least > most:
            raise InvalidElementError(f"min_pixels ({least:g}) is above max_pixels ({most:g})")
        if most is None:
            most = max(self.most, least or 0)
        return PixelRange(min(self.least, most) if least is None else least, most)


@dataclass(frozen=True)
class ProcessorRules:
    """With ``decides``, the processor sets all sizes and frames. Without, it only caps images.

    Functions and classes are held by name, as "module:name", so that this can be stored.
    """

    decides: bool
    image_pixels: PixelRange
    video_pixels: PixelRange
    per_clip: bool  # video_pixels counts all frames together, as in Qwen3-VL, not each frame
    temporal_patch_size: int
    version: str = ""  # of transformers
    resize_image: str = ""
    resize_video: str = ""
    max_video_tokens: int | None = None  # if ``cap_pixels_per_frame`` is on
    sampler: str = ""
    fps: float | None = None  # if this and num_frames are None, every frame is taken
    num_frames: int | None = None
    min_frames: int = 4
    max_frames: int = 768

    def image_size(self, sizing: Sizing, source: tuple[int, int], factor: int) -> tuple[int, int]:
        pixels = self.image_pixels.overridden(sizing.min_pixels, sizing.max_pixels)
        return _resized(self.resize_image, source, factor, pixels)

    def video_size(
        self, sizing: Sizing, source: tuple[int, int], factor: int, frames: int
    ) -> tuple[int, int]:
        step = self.temporal_patch_size
        padded = math.ceil(frames / step) * step
        counted = padded if self.per_clip else 1  # a part's bounds are always for one frame
        bounds = [] if sizing.max_pixels is None else [sizing.max_pixels]
        if sizing.total_pixels is not None:
            share = max(sizing.total_pixels * step / padded, sizing.min_pixels or 1)
            bounds += (
                [share] if self.per_clip else [share, sizing.max_pixels or self.video_pixels.most]
            )
        pixels = self._capped(frames, factor).overridden(
            None if sizing.min_pixels is None else sizing.min_pixels * counted,
            min(bounds) * counted if bounds else None,
        )
        if not self.per_clip:
            return _resized(self.resize_video, source, factor, pixels)
        if bounds or sizing.min_pixels is not None:
            frames = padded
        return _resized(
            self.resize_video, source, factor, pixels, num_frames=frames, temporal_factor=step
        )

    def _capped(self, frames: int, factor: int) -> PixelRange:
        """The processor's optional cap, which it works out before it calls ``smart_resize``."""
        least, most = self.video_pixels.least, self.video_pixels.most
        if self.max_video_tokens is None:
            return self.video_pixels
        cap, floor = self.max_video_tokens * factor**2, int(least * 1.05)
        if self.per_clip:
            return PixelRange(least, max(min(cap, most // frames), floor) * frames)
        share = int(cap * 0.9) * self.temporal_patch_size // frames
        return PixelRange(least, max(min(most, share), floor))

    def frame_indices(self, sampling: Sampling, total: int, source_fps: float) -> list[int]:
        """Which of ``total`` frames to take."""
        fps, count = self.fps, self.num_frames
        if sampling.fps is not None and sampling.nframes is not None:
            raise InvalidElementError("give either fps or nframes, not both")
        if sampling.fps is not None or sampling.nframes is not None:
            fps, count = sampling.fps, None if sampling.nframes is None else round(sampling.nframes)
        elif count is not None:
            count = int(min(max(count, sampling.min_frames or 0), sampling.max_frames or count))
        elif fps is None and sampling.max_frames is not None and sampling.max_frames < total:
            fps = source_fps
        if fps is None and count is None:
            return list(range(total))
        least = self.min_frames if sampling.min_frames is None else int(sampling.min_frames)
        most = max(self.max_frames, least)
        most = most if sampling.max_frames is None else int(sampling.max_frames)
        sampler = _sampler(self.sampler, least, most, self.temporal_patch_size)
        metadata = pkgutil.resolve_name("transformers.video_utils:VideoMetadata")(total, source_fps)
        rate = {"fps": fps} if count is None else {"num_frames": count}
        with _refusals():
            indices: list[int] = sampler.sample_frames(metadata, **rate).tolist()
        if not indices:
            raise InvalidElementError("this asks for 0 frames")
        return indices


@functools.lru_cache(maxsize=64)
def _sampler(name: str, min_frames: int, max_frames: int, temporal_patch_size: int) -> Any:
    return pkgutil.resolve_name(name)(
        min_frames=min_frames, max_frames=max_frames, temporal_patch_size=temporal_patch_size
    )


def _resized(
    smart_resize: str, source: tuple[int, int], factor: int, pixels: PixelRange, **clip: int
) -> tuple[int, int]:
    with _refusals():
        height, width = pkgutil.resolve_name(smart_resize)(
            height=source[0],
            width=source[1],
            factor=factor,
            min_pixels=max(pixels.least, 1),  # at 0, a thin picture would lose its short side
            max_pixels=pixels.most,
            **clip,
        )
    return int(height), int(width)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (ValueError, ZeroDivisionError) as error:
        raise InvalidElementError(f"the processor refuses it ({summary_of(error)})") from error
