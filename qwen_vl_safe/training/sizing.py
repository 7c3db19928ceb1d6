"""Settles whose limits hold in a call: the part's, the call's, the processor's or upstream's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from qwen_vl_safe import vision_process
from qwen_vl_safe._engine.handlers import Media, shape_of
from qwen_vl_safe._engine.items import Item, Loaded, items_in
from qwen_vl_safe._engine.loader import Loader
from qwen_vl_safe._request.processor_rules import PixelRange, ProcessorRules
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import OnRepair
from qwen_vl_safe.training.part_defaults import Defaults, checked, with_defaults
from qwen_vl_safe.training.processors import (
    SizingMode,
    patch_geometry,
    pixel_range,
    rules_of,
    warn_once,
)

_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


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
    loader = vision_process._loader(image_patch_size, options, on_repair, factor)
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
        if each.value is None or any(repair.kind == "placeholder" for repair in each.repairs):
            continue
        shape = shape_of(each.value)
        limits = rules.image_pixels if shape.frames is None else rules.video_pixels
        pixels = math.prod(shape.size) * ((shape.frames or 1) if rules.per_clip else 1)
        if _is_outside_unasked(pixels, limits, each.item.part):
            warn_once(
                processor,
                "limits",
                f"{each.item.source} has {pixels:,} pixels by the rules of qwen_vl_utils, outside "
                f"the processor's {limits.least:,} to {limits.most:,}. "
                'To follow the processor, pass sizing="processor".',
            )


def _is_outside_unasked(pixels: int, limits: PixelRange, part: Mapping[str, Any]) -> bool:
    if "resized_height" in part and "resized_width" in part:
        return False
    if pixels > limits.most:
        asks_for_more = float(part.get("min_pixels", 0)) > limits.most
        return not (asks_for_more or part.keys() & {"max_pixels", "total_pixels"})
    return pixels < limits.least and not part.keys() & {"min_pixels", "max_pixels"}
