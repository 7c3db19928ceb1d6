"""Reads the limits and the arithmetic of sizes from a transformers processor like Qwen's."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qwen_vl_safe._models.family import Family, Processor
from qwen_vl_safe._request.geometry import PixelRange, ProcessorRules
from qwen_vl_safe.errors import RequestError

CAP_KEYS = ("cap_pixels_per_frame", "max_video_tokens")  # for a processor that decides sizes


def rules_of(
    processor: Processor, family: Family, decides: bool, asked: Mapping[str, object]
) -> ProcessorRules:
    """``asked`` holds a call's keywords for videos, which may switch the cap on each frame."""
    images, videos = processor.image_processor, getattr(processor, "video_processor", None)
    limits = pixel_range(getattr(images, "size", None))
    rules = ProcessorRules(
        decides=decides,
        # In transformers 4, from_pretrained(max_pixels=...) may leave ``size`` as it was.
        image_pixels=PixelRange(
            getattr(images, "min_pixels", None) or limits.least,
            getattr(images, "max_pixels", None) or limits.most,
        ),
        video_pixels=pixel_range(_video_size(processor)),
        per_clip=family.budget_is_per_clip,
        temporal_patch_size=getattr(videos, "temporal_patch_size", 2),
    )
    return _with_arithmetic(rules, images, videos, asked) if decides else rules


def _with_arithmetic(
    rules: ProcessorRules, images: Processor, videos: Processor, asked: Mapping[str, Any]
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


def pixel_range(size: object) -> PixelRange:
    """The range in a processor's ``size``, whose "edges" are really areas."""
    edges = size if isinstance(size, Mapping) else getattr(size, "__dict__", {})
    return PixelRange(edges.get("shortest_edge") or 0, edges.get("longest_edge") or math.inf)


def _video_size(processor: Processor) -> object:
    """An Omni processor overrides its video processor's size on every call."""
    kind = type(processor)
    keywords = vars(sys.modules[kind.__module__]).get(f"{kind.__name__}Kwargs")
    in_version_4 = getattr(keywords, "_defaults", {}).get("videos_kwargs", {})
    overrides = getattr(processor, "videos_kwargs", None) or in_version_4
    return overrides.get("size") or getattr(
        getattr(processor, "video_processor", None), "size", None
    )


def _transformers_classes(instance: object) -> list[type]:
    return [kind for kind in type(instance).__mro__ if kind.__module__.startswith("transformers.")]


def _smart_resize_of(instance: object) -> str:
    modules = (kind.__module__ for kind in _transformers_classes(instance))
    found = (name for name in modules if "smart_resize" in vars(sys.modules[name]))
    return next((f"{name}:smart_resize" for name in found), "")
