"""Settles whose limits hold in a call: the part's, the call's, the processor's or upstream's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, Literal, get_args

from qwen_vl_safe._loader.handlers import Loaded, Media, shape_of
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._models.limits import CAP_KEYS, pixel_range
from qwen_vl_safe._models.model import Model
from qwen_vl_safe._request.defaults import BOUNDS, NAMED_SIZE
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
_IMAGE_KEYS = ("min_pixels", "max_pixels", *NAMED_SIZE, "size")
_VIDEO_KEYS = (
    *(each.name for each in (*fields(Sizing), *fields(Sampling))),
    *("sample_fps", "raw_fps", "size", "num_frames", *CAP_KEYS),
)
_KEYS: dict[Kind, tuple[str, ...]] = {"image": _IMAGE_KEYS, "video": _VIDEO_KEYS}
_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


def require_count(**values: object) -> None:
    for name, value in values.items():
        is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
        if value is not None and not is_count:
            raise RequestError(f"{name} must be a whole number above 0, not {value!r:.60}")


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
    for low, high in BOUNDS:
        if low in given and high in given and float(given[low]) > float(given[high]):
            raise RequestError(f"{low} ({given[low]}) is above {high} ({given[high]})")
    return dict(given)


def _without(keywords: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in names}


def sized_loader(
    model: Model | None,
    sizing: SizingMode,
    defaults: Defaults,
    options: Options | None,
    on_repair: OnRepair | None = None,
    image_patch_size: int | None = None,
) -> tuple[Loader, Defaults]:
    """A loader that knows the processor, and the defaults for the parts that it will load."""
    if sizing not in get_args(SizingMode):
        raise RequestError(f'sizing must be "upstream" or "processor", not {sizing!r}')
    rules = factor = None
    if model is not None:
        if image_patch_size not in (None, model.patch_size):
            raise RequestError(
                f"image_patch_size is {image_patch_size}, and the processor's is {model.patch_size}"
            )
        image_patch_size, factor = model.patch_size, model.factor
        rules = model.rules(sizing == "processor", defaults["video"])
    elif image_patch_size is None or sizing == "processor":
        raise RequestError(
            'this needs a Qwen-VL processor; sizing="upstream" can do with a patch size'
        )
    defaults, rules = _with_size_applied(defaults, rules)
    loader = make_loader(image_patch_size, options, on_repair, factor)
    loader = replace(loader, rules=replace(loader.rules, processor=rules))
    if model is not None:
        loader = hearing_as(model, loader)
    return loader, {kind: checked(given, kind) for kind, given in defaults.items()}


def hearing_as(model: Model, loader: Loader) -> Loader:
    if model.family.hearing is None:
        return loader
    return replace(loader, sample_rate=model.sample_rate, most_samples=model.most_samples)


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


def warn_if_outside_limits(rules: ProcessorRules | None, loaded: Sequence[Loaded[Media]]) -> None:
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
