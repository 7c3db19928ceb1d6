"""Pure arithmetic: sizes, frame counts and frame ranges.

The order of float operations decides what the model sees, so it matches qwen_vl_utils 0.0.14.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from qwen_vl_safe.errors import EmptyVideoError, InvalidElementError, LimitError, RequestError

Element = Mapping[str, Any]


class Size(NamedTuple):
    height: int
    width: int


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


def round_by_factor(number: float, factor: int) -> int:
    """The multiple of ``factor`` nearest to ``number``; a tie goes to the even multiple."""
    return factor * round(number / factor)


def ceil_by_factor(number: float, factor: int) -> int:
    """The least multiple of ``factor`` that is not below ``number``."""
    return factor * math.ceil(number / factor)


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
    """Fill in the image defaults, each of which gives way to a bound that was asked for."""
    if most is None:
        most = max(rules.image_max_token_num * factor**2, least or 0)
    if least is None:
        least = min(rules.image_min_token_num * factor**2, most)
    return least, most


def _target(
    rules: Rules, element: Element, source: Size, factor: int, least: float, most: float
) -> Size:
    def fit(height: float, width: float, **budget: float) -> Size:
        if rules.smart_resize is None:
            return fit_to_grid(rules, height, width, factor, **budget)
        return Size(*map(int, rules.smart_resize(height, width, factor=factor, **budget)))

    if _names_size(element):
        return fit(element["resized_height"], element["resized_width"])
    most = max(most, 1)  # any budget yields at least one patch
    if least <= most:
        return fit(*source, min_pixels=least, max_pixels=most)
    if "min_pixels" in element:
        raise InvalidElementError(f"min_pixels ({least:g}) is above max_pixels ({most:g})")
    # The default minimum gives way, and growing a small source must not pass the maximum.
    size = fit(*source, min_pixels=most, max_pixels=most)
    if math.prod(size) > most:
        size = fit(
            source.height * factor**2, source.width * factor**2, min_pixels=0, max_pixels=most
        )
    return size


def _names_size(element: Element) -> bool:
    return "resized_height" in element and "resized_width" in element


def image_size(rules: Rules, element: Element, source: Size, factor: int) -> Size:
    least = element.get("min_pixels", rules.image_min_token_num * factor**2)
    _, most = _pixel_budget(rules, factor, least, element.get("max_pixels"))
    return _target(rules, element, source, factor, least, most)


def video_size(rules: Rules, element: Element, source: Size, factor: int, frames: int) -> Size:
    least = element.get("min_pixels", rules.video_min_token_num * factor * factor)
    share = _frame_share(rules, element, factor, frames)
    most = max(min(rules.video_max_token_num * factor * factor, share), int(least * 1.05))
    return _target(
        rules, element, source, factor, least, min(element.get("max_pixels", most), most)
    )


def overruns_total(rules: Rules, element: Element, size: Size, factor: int, frames: int) -> bool:
    """Whether the minimum for each frame has pushed the video past its total of pixels."""
    return not _names_size(element) and math.prod(size) > _frame_share(
        rules, element, factor, frames
    )


def _frame_share(rules: Rules, element: Element, factor: int, frames: int) -> float:
    total: float = element.get("total_pixels", rules.model_seq_len * factor * factor * 0.9)
    return total / frames * rules.frame_factor


def frame_count(rules: Rules, element: Element, total: int, fps: float) -> int:
    """How many frames to sample from ``total``. It may be more than there are."""
    step = rules.frame_factor
    if "nframes" in element:
        if "fps" in element:
            raise InvalidElementError("give either fps or nframes, not both")
        count = round_by_factor(element["nframes"], step)
    else:
        available = max(total, step)
        least = ceil_by_factor(element.get("min_frames", rules.fps_min_frames), step)
        most = floor_by_factor(
            element.get("max_frames", min(rules.fps_max_frames, available)), step
        )
        by_rate = total / fps * element.get("fps", rules.fps)
        count = floor_by_factor(min(max(by_rate, least), most, available), step)
    if count < step:
        raise InvalidElementError(f"this asks for {count} frames, and a video needs {step} or more")
    return count


def frame_range(element: Element, total: int, fps: float) -> tuple[int, int]:
    """The first and last frame of the element's time range, at a constant rate."""
    duration = total / fps
    start, end = element.get("video_start"), element.get("video_end")
    first, last = 0, total - 1
    if start is not None:
        first = math.ceil(max(0.0, min(start, duration)) * fps)
    if end is not None:
        last = min(last, math.floor(max(0.0, min(end, duration)) * fps))
    if first > last or (end is not None and end < 0):
        raise empty_range(element, duration)
    return first, last


def empty_range(element: Element, duration: float) -> EmptyVideoError:
    start, end = element.get("video_start", 0), element.get("video_end", duration)
    return EmptyVideoError(
        f"the time range {start:g} to {end:g} s holds no frame; the video lasts {duration:.2f} s"
    )


def token_count(rules: Rules, size: Size, factor: int, frames: int | None = None) -> int:
    """Vision tokens for an image, or for a video of ``frames`` frames."""
    steps = 1 if frames is None else math.ceil(frames / rules.frame_factor)
    return steps * (size.height // factor) * (size.width // factor)
