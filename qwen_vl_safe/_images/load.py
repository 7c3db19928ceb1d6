"""An image part, loaded at the size that the model needs."""

from __future__ import annotations

from typing import Any

from PIL import Image

from qwen_vl_safe._images.decode import Picture, decode_image, drop_orientation, image_header_size
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.requests import ImageRequest
from qwen_vl_safe._request.targets import image_target
from qwen_vl_safe._resize.resizer import image_resizer
from qwen_vl_safe._sources.describe import describe
from qwen_vl_safe.repairs import Repair


def load_image(request: ImageRequest, job: Job) -> tuple[Image.Image, list[Repair]]:
    picture = decode_image(
        request.source,
        job,
        lambda size: image_target(request.sizing, size, job),
        for_resizing=True,
    )
    image = picture.resized or image_resizer(job.options).resize(picture.content, picture.target)
    image.info = picture.image.info.copy()
    drop_orientation(image)
    return image, truncation(picture, request.source)


def measure_image(request: ImageRequest, job: Job) -> Size:
    return image_target(request.sizing, image_header_size(request.source, job), job)


def truncation(picture: Picture, source: Any) -> list[Repair]:
    if picture.salvage is None:
        return []
    return [Repair("truncated", describe(source), picture.damage, picture.salvage.lost)]
