"""Reads what loading needs to know from a transformers processor."""

from __future__ import annotations

import functools
import inspect
import logging
import math
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal
from weakref import WeakKeyDictionary

from qwen_vl_safe._request.processor_rules import PixelRange, ProcessorRules
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.training.part_defaults import CAP_KEYS

SizingMode = Literal["upstream", "processor"]

_logger = logging.getLogger("qwen_vl_safe")
_warned: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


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
    """From a processor's ``size``, whose "edges" are really areas."""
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


def warn_once(processor: Any, topic: str, message: str) -> None:
    """Once for each processor and topic, since every record of a dataset may give cause."""
    topics = _warned.setdefault(processor, set())
    if topic not in topics:
        topics.add(topic)
        _logger.warning("%s (This is shown once.)", message)
