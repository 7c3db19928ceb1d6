"""Settles whose limits hold in a call: the part's, the call's, the processor's or upstream's."""

from __future__ import annotations

import functools
import inspect
import math
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

from qwen_vl_safe._loader.handlers import Item, Loaded, Media, items_in, shape_of
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._request.geometry import PixelRange, ProcessorRules
from qwen_vl_safe._request.kinds import VISION_KINDS, Kind
from qwen_vl_safe._request.requests import Sampling, Sizing, parse
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe.errors import InvalidElementError, RequestError
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import OnRepair

Defaults = dict[Kind, dict[str, Any]]
SizingMode = Literal["upstream", "processor"]

GROUPS = {kind: facts.processor_keywords for kind, facts in VISION_KINDS.items()}
CAP_KEYS = ("cap_pixels_per_frame", "max_video_tokens")  # for a processor that decides sizes

_NAMED_SIZE = ("resized_height", "resized_width")
_IMAGE_KEYS = ("min_pixels", "max_pixels", *_NAMED_SIZE, "size")
_VIDEO_KEYS = (
    *(each.name for each in (*fields(Sizing), *fields(Sampling))),
    *("sample_fps", "raw_fps", "size", "num_frames", *CAP_KEYS),
)
_KEYS: dict[Kind, tuple[str, ...]] = {"image": _IMAGE_KEYS, "video": _VIDEO_KEYS}
_BOUNDS = (("min_pixels", "max_pixels"), ("min_frames", "max_frames"))
# A default is left out if the part has one of the keys that it would clash with or outrank.
_YIELDS_TO = {
    "fps": ("nframes",),
    "nframes": ("fps",),
    **dict.fromkeys(_NAMED_SIZE, ("min_pixels", "max_pixels", "total_pixels", *_NAMED_SIZE)),
}
_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


def split_defaults(keywords: Mapping[str, Any]) -> tuple[Defaults, dict[str, Any]]:
    """Splits the keywords into each kind's defaults and the rest.

    A keyword in a group, such as ``videos_kwargs``, applies to that kind alone.
    """
    defaults: Defaults = {}
    rest = _without(keywords, _VIDEO_KEYS)
    for kind, group in GROUPS.items():
        grouped = keywords.get(group) or {}
        given = {
            "nframes" if key == "num_frames" else key: value  # transformers' name for it
            for key, value in (*keywords.items(), *grouped.items())
            if key in _KEYS[kind] and value is not None and (value is not False or key in CAP_KEYS)
        }
        defaults[kind], rest[group] = given, _without(grouped, _KEYS[kind])
    return defaults, rest


def checked(given: Mapping[str, Any], kind: Kind) -> dict[str, Any]:
    """Validates defaults up front. A wrong one would otherwise get every record skipped."""
    if not given:
        return {}
    try:
        parse({**given, kind: "any"}, kind)
    except InvalidElementError as error:
        raise RequestError(str(error)) from error
    if "fps" in given and "nframes" in given:
        raise RequestError("give either fps or nframes, not both")
    for low, high in _BOUNDS:
        if low in given and high in given and float(given[low]) > float(given[high]):
            raise RequestError(f"{low} ({given[low]}) is above {high} ({given[high]})")
    return dict(given)


def with_defaults(part: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The part's own keys win, also over a default that would contradict them."""
    own = {key: value for key, value in part.items() if value is not None}
    kept = {
        key: value
        for key, value in defaults.items()
        if not any(rival in own for rival in _YIELDS_TO.get(key, ()))
    }
    for low, high in _BOUNDS:
        for key in kept.keys() & {low, high, *(["nframes"] if low == "min_frames" else [])}:
            if _is_above(own.get(low), kept[key]):
                kept[key] = own[low]
            if _is_above(kept[key], own.get(high)):
                kept[key] = own[high]
    return kept | own


def _is_above(first: Any, second: Any) -> bool:
    try:
        return float(first) > float(second)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False  # unset, or so wrong that parsing the part will say so


def _without(keywords: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in names}


def patch_geometry(processor: Any) -> tuple[int, int]:
    """The patch size and the merge size."""
    image_processor = getattr(processor, "image_processor", None)
    patch_size = getattr(image_processor, "patch_size", None)
    merge_size = getattr(image_processor, "merge_size", None)
    if not (isinstance(patch_size, int) and isinstance(merge_size, int)):
        raise RequestError(
            "this needs a Qwen-VL processor, as AutoProcessor.from_pretrained gives "
            f"(pip install transformers torchvision), not {type(processor).__name__}"
        )
    return patch_size, merge_size


def rules_of(
    processor: Any, sizing: SizingMode, asked: Mapping[str, Any] | None = None
) -> ProcessorRules:
    """``asked`` holds a call's keywords for videos, which may switch the cap on each frame."""
    images, videos = processor.image_processor, getattr(processor, "video_processor", None)
    resize_video = _smart_resize_of(videos)
    limits = pixel_range(getattr(images, "size", None))
    rules = ProcessorRules(
        decides=sizing == "processor",
        # In transformers 4, from_pretrained(max_pixels=...) may leave ``size`` as it was.
        image_pixels=PixelRange(
            getattr(images, "min_pixels", None) or limits.least,
            getattr(images, "max_pixels", None) or limits.most,
        ),
        video_pixels=pixel_range(_video_size(processor)),
        per_clip=bool(resize_video) and _takes(resize_video, "num_frames"),
        temporal_patch_size=getattr(videos, "temporal_patch_size", 2),
    )
    return _with_arithmetic(rules, images, videos, asked or {}) if rules.decides else rules


def _with_arithmetic(
    rules: ProcessorRules, images: Any, videos: Any, asked: Mapping[str, Any]
) -> ProcessorRules:
    resize_image, resize_video = _smart_resize_of(images), _smart_resize_of(videos)
    samplers = [kind for kind in _transformers_classes(videos) if "sample_frames" in vars(kind)]
    if not (resize_image and resize_video and samplers):
        raise RequestError(
            f"the sizes of {type(images).__name__} and {type(videos).__name__} cannot be "
            'followed; use sizing="upstream"'
        )
    samples = videos.do_sample_frames
    capped, tokens = (asked.get(name, getattr(videos, name, None)) for name in CAP_KEYS)
    return replace(
        rules,
        version=sys.modules["transformers"].__version__,
        resize_image=resize_image,
        resize_video=resize_video,
        max_video_tokens=tokens if capped else None,
        sampler=f"{samplers[0].__module__}:{samplers[0].__name__}",
        fps=videos.fps if samples else None,
        num_frames=videos.num_frames if samples else None,
        min_frames=videos.min_frames,
        max_frames=videos.max_frames,
    )


def pixel_range(size: Any) -> PixelRange:
    """The range in a processor's ``size``, whose "edges" are really areas."""
    edges = size if isinstance(size, Mapping) else getattr(size, "__dict__", {})
    return PixelRange(edges.get("shortest_edge") or 0, edges.get("longest_edge") or math.inf)


def _video_size(processor: Any) -> Any:
    """An Omni processor overrides its video processor's size on every call."""
    kind = type(processor)
    keywords = vars(sys.modules[kind.__module__]).get(f"{kind.__name__}Kwargs")
    in_version_4 = getattr(keywords, "_defaults", {}).get("videos_kwargs", {})
    overrides = getattr(processor, "videos_kwargs", None) or in_version_4
    return overrides.get("size") or getattr(
        getattr(processor, "video_processor", None), "size", None
    )


def _transformers_classes(instance: Any) -> list[type]:
    return [kind for kind in type(instance).__mro__ if kind.__module__.startswith("transformers.")]


def _smart_resize_of(instance: Any) -> str:
    modules = (kind.__module__ for kind in _transformers_classes(instance))
    found = (name for name in modules if "smart_resize" in vars(sys.modules[name]))
    return next((f"{name}:smart_resize" for name in found), "")


@functools.cache
def _takes(function: str, parameter: str) -> bool:
    return parameter in inspect.signature(pkgutil.resolve_name(function)).parameters


@dataclass(frozen=True)
class SizedLoader:
    """A loader that knows the processor, and the defaults for the parts that it will load."""

    loader: Loader
    defaults: Defaults

    def items(self, conversations: Any) -> list[Item]:
        return [
            item._replace(part=with_defaults(item.part, self.defaults[item.kind]))
            for item in items_in(conversations)
        ]


def sized_loader(
    processor: Any,
    sizing: SizingMode,
    defaults: Defaults,
    options: Options | None,
    on_repair: OnRepair | None = None,
    image_patch_size: int | None = None,
) -> SizedLoader:
    if sizing not in get_args(SizingMode):
        raise RequestError(f'sizing must be "upstream" or "processor", not {sizing!r}')
    rules = factor = None
    if processor is not None or image_patch_size is None or sizing == "processor":
        patch_size, merge_size = patch_geometry(processor)
        if image_patch_size not in (None, patch_size):
            raise RequestError(
                f"image_patch_size is {image_patch_size}, and the processor's is {patch_size}"
            )
        image_patch_size, factor = patch_size, patch_size * merge_size
        rules = rules_of(processor, sizing, defaults["video"])
    defaults, rules = _with_size_applied(defaults, rules)
    loader = make_loader(image_patch_size, options, on_repair, factor)
    return SizedLoader(
        replace(loader, rules=replace(loader.rules, processor=rules)),
        {kind: checked(given, kind) for kind, given in defaults.items()},
    )


def _with_size_applied(
    defaults: Defaults, rules: ProcessorRules | None
) -> tuple[Defaults, ProcessorRules | None]:
    """Puts transformers' ``size`` keyword into the terms of a part."""
    applied: Defaults = {}
    for kind, given in defaults.items():
        size = given.get("size", {})
        if not (isinstance(size, Mapping) and size.keys() <= _EDGES.keys()):
            raise RequestError(f"size must be a dict of {' and '.join(_EDGES)}, not {size!r}")
        bounds = checked({_EDGES[edge]: area for edge, area in size.items()}, kind)
        if kind == "video" and rules and rules.per_clip and size:
            asked = pixel_range(size)
            pixels = rules.video_pixels.overridden(asked.least or None, size.get("longest_edge"))
            rules = replace(rules, video_pixels=pixels)
            total = {"total_pixels": asked.most / rules.temporal_patch_size}
            bounds = {} if rules.decides or math.isinf(asked.most) else total
        applied[kind] = bounds | {key: value for key, value in given.items() if key != "size"}
    return applied, rules


def warn_if_outside_limits(
    processor: Any, rules: ProcessorRules | None, loaded: Sequence[Loaded[Media]]
) -> None:
    """Upstream's sizes are kept, though the user may expect the processor's limits to hold."""
    if rules is None or rules.decides:
        return
    for each in loaded:
        is_blank = any(repair.kind == "placeholder" for repair in each.repairs)
        if each.value is None or is_blank or each.item.kind == "audio":
            continue
        shape = shape_of(each.value)
        limits = rules.image_pixels if shape.frames is None else rules.video_pixels
        pixels = math.prod(shape.size) * ((shape.frames or 1) if rules.per_clip else 1)
        if _is_outside_unasked(pixels, limits, each.item.part):
            in_all = " over all its frames" if shape.frames and rules.per_clip else ""
            warn_once(
                f"{each.item.source} is resized to {pixels:,} pixels{in_all} by the rules of "
                f"qwen_vl_utils, outside the processor's {limits.least:,} to {limits.most:,}. "
                'To follow the processor, pass sizing="processor".',
                topic="limits",
            )


def _is_outside_unasked(pixels: int, limits: PixelRange, part: Mapping[str, Any]) -> bool:
    if "resized_height" in part and "resized_width" in part:
        return False
    if pixels > limits.most:
        asks_for_more = float(part.get("min_pixels", 0)) > limits.most
        return not (asks_for_more or part.keys() & {"max_pixels", "total_pixels"})
    return pixels < limits.least and not part.keys() & {"min_pixels", "max_pixels"}
