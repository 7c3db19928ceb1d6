"""Neutral stand-ins that keep a prompt's vision slots valid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from PIL import Image

from qwen_vl_safe.elements import Kind, settings_in
from qwen_vl_safe.errors import MediaError
from qwen_vl_safe.geometry import Size
from qwen_vl_safe.images.load import image_target
from qwen_vl_safe.images.salvage import NEUTRAL_GREY
from qwen_vl_safe.job import Job
from qwen_vl_safe.video.clip import Canvas, Clip, video_target
from qwen_vl_safe.video.frame_list import list_clip

_SOURCE = Size(224, 224)


def placeholder_size(part: Mapping[str, Any], kind: Kind, job: Job) -> Size:
    def target(element: Mapping[str, Any]) -> Size:
        if kind == "image":
            return image_target(element, _SOURCE, job)
        return video_target(element, _SOURCE, job.rules.frame_factor, job)

    try:
        return target(settings_in(part, kind))
    except MediaError:  # the part's own sizes may be what was wrong with it
        return target({})


def placeholder(part: Mapping[str, Any], kind: Kind, job: Job) -> Image.Image | Clip:
    size = placeholder_size(part, kind, job)
    if kind == "image":
        return Image.new("RGB", (size.width, size.height), (NEUTRAL_GREY,) * 3)
    canvas = Canvas(job.rules.frame_factor, size, job.options.dtype, job)
    canvas.array.fill(NEUTRAL_GREY)
    return list_clip(canvas, {})
