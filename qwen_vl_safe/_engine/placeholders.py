"""Neutral stand-ins for unreadable items."""

from __future__ import annotations

from PIL import Image

from qwen_vl_safe._images.salvage import NEUTRAL_GREY
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.requests import FrameListRequest, Sizing
from qwen_vl_safe._request.targets import image_target, video_target
from qwen_vl_safe._video.clip import Canvas, Clip
from qwen_vl_safe._video.frame_list import list_clip

_ASSUMED_SOURCE = Size(224, 224)


def grey_image(sizing: Sizing, job: Job) -> Image.Image:
    size = image_target(sizing, _ASSUMED_SOURCE, job)
    return Image.new("RGB", (size.width, size.height), (NEUTRAL_GREY,) * 3)


def grey_clip(sizing: Sizing, job: Job) -> Clip:
    frames = job.rules.frame_factor
    size = video_target(sizing, _ASSUMED_SOURCE, frames, job)
    canvas = Canvas(frames, size, job.options.dtype, job)
    canvas.array.fill(NEUTRAL_GREY)
    return list_clip(canvas, FrameListRequest(()))
