"""Pure arithmetic: sizes, frame counts and frame ranges, by upstream's rules or a processor's.

The order of float operations decides what the model sees, so it matches qwen_vl_utils 0.0.14. A
processor's arithmetic differs between families and releases, so transformers is asked for it.
"""

from __future__ import annotations

import functools
import math
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from qwen_vl_safe._pickling import public
from qwen_vl_safe._request.requests import Sampling, Sizing
from qwen_vl_safe.errors import (
    EmptyVideoError,
    InvalidElementError,
    LimitError,
    RequestError,
    summary_of,
)


@dataclass(frozen=True)
class PixelRange:
    least: float = 0
    most: float = math.inf

    def overridden(self, least: float | None, most: float | None) -> PixelRange:
        """The range with the caller's bounds. A default bound moves if it would contradict one."""
        if least is not None and most is not None and least > most:
            raise InvalidElementError(f"min_pixels ({least:g}) is above max_pixels ({most:g})")
        if most is None:
            most = max(self.most, least or 0)
        return PixelRange(min(self.least, most) if least is None else least, most)


@dataclass(frozen=True)
class ProcessorRules:
    """A transformers processor's limits as a plain value, and its choice of sizes and frames.

    With ``decides``, the processor sets all sizes and frames. Without, it only caps images.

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


class Size(NamedTuple):
    height: int
    width: int


class Shape(NamedTuple):
    """What loading an item gives. An image has no ``frames``."""

    size: Size
    frames: int | None = None
    duration_s: float = 0.0  # of the range that was asked for
    source_size: Size | None = None  # upright, before any resize; None if it is not known
    times: tuple[float, ...] = ()  # the second that a processor is told for each frame
    sample_fps: float | None = None


@dataclass(frozen=True)
class Rules:
    """One call's copy of the constants in ``vision_process``, and of any replaced arithmetic."""

    max_ratio: float
    spatial_merge_size: int
    image_min_token_num: int
    image_max_token_num: int
    video_min_token_num: int
    video_max_token_num: int
    fps: float
    frame_factor: int
    fps_min_frames: int
    fps_max_frames: int
    max_num_workers_fetch_video: int
    model_seq_len: int
    smart_resize: Callable[..., tuple[int, int]] | None = None
    smart_nframes: Callable[..., int] | None = None
    calculate_video_frame_range: Callable[..., tuple[int, int, int]] | None = None
    to_rgb: Callable[[Any], Any] | None = None
    processor: ProcessorRules | None = None
    # The limits of 0.0.11, where one has been set. Each is the default of a part's key.
    min_pixels: float | None = None
    max_pixels: float | None = None
    video_min_pixels: float | None = None
    video_max_pixels: float | None = None
    video_total_pixels: float | None = None

    @property
    def has_functions(self) -> bool:
        functions = (self.smart_resize, self.smart_nframes, self.calculate_video_frame_range)
        return any(function is not None for function in (*functions, self.to_rgb))

    def without_functions(self) -> Rules:
        """A copy with only the constants, which can be stored or sent to another process."""
        return replace(
            self,
            smart_resize=None,
            smart_nframes=None,
            calculate_video_frame_range=None,
            to_rgb=None,
        )

    @property
    def deciding_processor(self) -> ProcessorRules | None:
        """The processor, if its sizes and sampling replace upstream's."""
        return self.processor if self.processor and self.processor.decides else None


def _or(value: float | None, default: float) -> float:
    return default if value is None else value


@public
def round_by_factor(number: float, factor: int) -> int:
    """The multiple of ``factor`` nearest to ``number``; a tie goes to the even multiple."""
    return factor * round(number / factor)


@public
def ceil_by_factor(number: float, factor: int) -> int:
    """The least multiple of ``factor`` that is not below ``number``."""
    return factor * math.ceil(number / factor)


@public
def floor_by_factor(number: float, factor: int) -> int:
    """The greatest multiple of ``factor`` that is not above ``number``."""
    return factor * math.floor(number / factor)


def fit_to_grid(
    rules: Rules,
    height: float,
    width: float,
    factor: int,
    min_pixels: float | None = None,
    max_pixels: float | None = None,
) -> Size:
    """Multiples of ``factor`` whose area lies in the budget, close to the given aspect ratio."""
    if min(height, width, factor) <= 0:
        raise RequestError(f"sizes must be above 0, not {width}x{height} with factor {factor}")
    least, most = _pixel_budget(rules, factor, min_pixels, max_pixels)
    if least > most or most <= 0:
        raise RequestError(f"max_pixels ({most}) must be above 0 and min_pixels ({least})")
    sides, area = (height, width), height * width
    if max(sides) / min(sides) > rules.max_ratio:
        raise LimitError(f"the aspect ratio of {width}x{height} is above {rules.max_ratio}")
    nearest = Size(*(max(factor, round_by_factor(side, factor)) for side in sides))
    if math.prod(nearest) > most:
        shrink = math.sqrt(area / most)
        return Size(*(max(factor, floor_by_factor(side / shrink, factor)) for side in sides))
    if math.prod(nearest) < least:
        grow = math.sqrt(least / area)
        return Size(*(ceil_by_factor(side * grow, factor) for side in sides))
    return nearest


def _pixel_budget(
    rules: Rules, factor: int, least: float | None, most: float | None
) -> tuple[float, float]:
    """The least and most pixels for an image. A default moves if it contradicts a given bound."""
    if most is None:
        most = max(rules.image_max_token_num * factor**2, least or 0)
    if least is None:
        least = min(rules.image_min_token_num * factor**2, most)
    return least, most


def _target(
    rules: Rules, sizing: Sizing, source: Size, factor: int, least: float, most: float
) -> Size:
    def fit(height: float, width: float, **budget: float) -> Size:
        if rules.smart_resize is None:
            return fit_to_grid(rules, height, width, factor, **budget)
        return Size(*map(int, rules.smart_resize(height, width, factor=factor, **budget)))

    if sizing.named_size is not None:
        return fit(*sizing.named_size)
    most = max(most, 1)  # any budget yields at least one patch
    if least <= most:
        return fit(*source, min_pixels=least, max_pixels=most)
    if sizing.min_pixels is not None:
        raise InvalidElementError(f"min_pixels ({least:g}) is above max_pixels ({most:g})")
    # The default minimum gives way, and growing a small source must not pass the maximum.
    size = fit(*source, min_pixels=most, max_pixels=most)
    if math.prod(size) > most:
        size = fit(
            source.height * factor**2, source.width * factor**2, min_pixels=0, max_pixels=most
        )
    return size


def image_size(rules: Rules, sizing: Sizing, source: Size, factor: int) -> Size:
    least = _or(sizing.min_pixels, _or(rules.min_pixels, rules.image_min_token_num * factor**2))
    asked = rules.max_pixels if sizing.max_pixels is None else sizing.max_pixels
    if sizing.max_pixels is None and asked is not None:
        asked = max(asked, sizing.min_pixels or 0)  # a default gives way to the part's own bound
    _, most = _pixel_budget(rules, factor, least, asked)
    return _target(rules, sizing, source, factor, least, most)


def capped_image_size(rules: Rules, sizing: Sizing, source: Size, factor: int, cap: float) -> Size:
    """``image_size``, held to ``cap`` pixels unless the part asks for more."""
    size = image_size(rules, sizing, source, factor)
    if math.prod(size) <= cap or sizing.named_size or sizing.max_pixels is not None:
        return size
    least = sizing.min_pixels or 0
    size = image_size(rules, replace(sizing, max_pixels=max(cap, least)), source, factor)
    # Rounding up to whole patches can still pass the cap, so the longer side gives way.
    short = max(factor, min(*size, floor_by_factor(cap / factor, factor)))
    long = max(factor, min(max(size), floor_by_factor(cap / short, factor)))
    if short * long < least:
        return size
    return Size(short, long) if size.height <= size.width else Size(long, short)


def video_size(rules: Rules, sizing: Sizing, source: Size, factor: int, frames: int) -> Size:
    usual_least = _or(rules.video_min_pixels, rules.video_min_token_num * factor * factor)
    usual_most = _or(rules.video_max_pixels, rules.video_max_token_num * factor * factor)
    least = _or(sizing.min_pixels, usual_least)
    most = max(min(usual_most, _frame_share(rules, sizing, factor, frames)), int(least * 1.05))
    return _target(rules, sizing, source, factor, least, min(_or(sizing.max_pixels, most), most))


def overruns_total(rules: Rules, sizing: Sizing, size: Size, factor: int, frames: int) -> bool:
    """Whether the minimum for each frame has pushed the video past its total of pixels."""
    if rules.deciding_processor and sizing.total_pixels is None:
        return False
    return sizing.named_size is None and math.prod(size) > _frame_share(
        rules, sizing, factor, frames
    )


def _frame_share(rules: Rules, sizing: Sizing, factor: int, frames: int) -> float:
    usual = _or(rules.video_total_pixels, rules.model_seq_len * factor * factor * 0.9)
    return _or(sizing.total_pixels, usual) / frames * rules.frame_factor


def frame_count(rules: Rules, sampling: Sampling, total: int, fps: float) -> int:
    """How many frames to sample from ``total``. It may be more than there are."""
    step = rules.frame_factor
    if sampling.nframes is not None:
        if sampling.fps is not None:
            raise InvalidElementError("give either fps or nframes, not both")
        count = round_by_factor(sampling.nframes, step)
    else:
        available = max(total, step)
        least = ceil_by_factor(_or(sampling.min_frames, rules.fps_min_frames), step)
        most = floor_by_factor(_or(sampling.max_frames, min(rules.fps_max_frames, available)), step)
        by_rate = total / fps * _or(sampling.fps, rules.fps)
        count = floor_by_factor(min(max(by_rate, least), most, available), step)
    if count < step:
        raise InvalidElementError(f"this asks for {count} frames, and a video needs {step} or more")
    return count


def frame_range(sampling: Sampling, total: int, fps: float) -> tuple[int, int]:
    """The first and last frame of the time range, at a constant rate."""
    duration = total / fps
    start, end = sampling.video_start, sampling.video_end
    first, last = 0, total - 1
    if start is not None:
        first = math.ceil(max(0.0, min(start, duration)) * fps)
    if end is not None:
        last = min(last, math.floor(max(0.0, min(end, duration)) * fps))
    if first == last + 1 and 0 <= _or(start, 0) <= _or(end, duration) and _or(start, 0) < duration:
        first = last  # no frame starts in so short a range, but one is on screen
    if first > last or (end is not None and end < 0):
        raise empty_range(sampling, duration)
    return first, last


def empty_range(sampling: Sampling, duration: float) -> EmptyVideoError:
    start, end = _or(sampling.video_start, 0), _or(sampling.video_end, duration)
    return EmptyVideoError(
        f"the time range {start:g} to {end:g} s holds no frame; the video lasts {duration:.2f} s"
    )


def token_count(rules: Rules, shape: Shape, factor: int) -> int:
    """The vision tokens that an item of this shape takes."""
    per_step = rules.processor.temporal_patch_size if rules.processor else rules.frame_factor
    steps = 1 if shape.frames is None else math.ceil(shape.frames / per_step)
    return steps * (shape.size.height // factor) * (shape.size.width // factor)
