"""A conversation's media, kept in step with its text; and its cost in tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from qwen_vl_safe import elements, geometry, vision_process
from qwen_vl_safe.elements import Place
from qwen_vl_safe.job import Job
from qwen_vl_safe.loader import Item, Loaded, Loader, items_in, neutral
from qwen_vl_safe.options import Options
from qwen_vl_safe.placeholders import placeholder_size
from qwen_vl_safe.repairs import Repair
from qwen_vl_safe.video.clip import Clip

Media = Loaded[Image.Image | Clip]


@dataclass(frozen=True)
class VisionInputs:
    """``conversations`` is a copy that has one vision part for each image and video, in order."""

    conversations: list[Any]
    images: list[Image.Image]
    videos: list[torch.Tensor]
    video_metadata: list[dict[str, Any]]
    repairs: list[Repair]


def load_vision(
    conversations: Any, *, image_patch_size: int, options: Options | None = None
) -> VisionInputs:
    """Load the media of one conversation or a list of them. The argument is not changed."""
    loaded = load_all(vision_process._loader(image_patch_size, options), conversations)
    batch = in_step(conversations, loaded, _template_ready)
    return VisionInputs(
        batch[0] if elements.as_batch(conversations)[1] else batch,
        images_of(loaded),
        [clip.frames for clip in clips_of(loaded)],
        [clip.metadata for clip in clips_of(loaded)],
        [repair for each in loaded for repair in each.repairs],
    )


def count_vision_tokens(
    conversations: Any, *, image_patch_size: int, options: Options | None = None
) -> list[int]:
    """The number of pad tokens that each image and video will take, in order.

    It reads headers and packet lists, and decodes only a video whose container cannot be trusted.
    An item that would be dropped counts 0.
    """
    loader = vision_process._loader(image_patch_size, options)

    def count(item: Item, job: Job) -> tuple[int, list[Repair]]:
        shape, _ = loader.measure(item, job)
        return geometry.token_count(job.rules, shape.size, job.factor, shape.frames or None), []

    def count_placeholder(item: Item, job: Job) -> int:
        return geometry.token_count(
            job.rules, placeholder_size(item.part, item.kind, job), job.factor
        )

    return [
        each.value or 0 for each in loader.run(items_in(conversations), count, count_placeholder)
    ]


def load_all(loader: Loader, conversations: Any) -> list[Media]:
    return loader.run(items_in(conversations), loader.load, neutral)


def images_of(loaded: list[Media]) -> list[Image.Image]:
    return [each.value for each in loaded if isinstance(each.value, Image.Image)]


def clips_of(loaded: list[Media]) -> list[Clip]:
    return [each.value for each in loaded if isinstance(each.value, Clip)]


def in_step(
    conversations: Any, loaded: list[Media], rewrite: Callable[[Item], dict[str, Any]]
) -> list[list[dict[str, Any]]]:
    """A copy, always as a batch, without the dropped parts and with the others rewritten."""
    at = {each.item.place: each for each in loaded}

    def copy(message: Mapping[str, Any], conversation: int, position: int) -> dict[str, Any]:
        content = message.get("content")
        if not (isinstance(content, Mapping) or elements.is_sequence(content)):
            return dict(message)
        parts = []
        for index, part in enumerate(elements.parts_of(message)):
            media = at.get(Place(conversation, position, index))
            if isinstance(part, str):
                parts.append({"type": "text", "text": part})
            elif media is None:
                parts.append(_without_none(part) if isinstance(part, Mapping) else part)
            elif media.value is not None:
                parts.append(rewrite(media.item))
        return {**message, "content": parts}

    return [
        [copy(message, number, position) for position, message in enumerate(conversation)]
        for number, conversation in enumerate(elements.as_batch(conversations)[0])
    ]


def _without_none(part: Mapping[str, Any]) -> dict[str, Any]:
    """Chat templates take any part with an "image" key for an image, even if it holds None."""
    return {key: value for key, value in part.items() if value is not None}


def _template_ready(item: Item) -> dict[str, Any]:
    part = _without_none(item.part)
    known_to_templates = {item.kind, "image_url"} & {*part, str(part.get("type"))}
    return part if known_to_templates else {**part, "type": item.kind}
