"""A conversation's media, kept in step with its text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from qwen_vl_safe._loader.handlers import Item, Loaded, Sound, items_in
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._pickling import public
from qwen_vl_safe._request.parts import Place, as_batch, is_sequence, parts_of
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe._video.metadata import VideoMetadata
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import Repair

Media = Loaded[Image.Image | Clip | Sound]


@public
@dataclass(frozen=True)
class VisionInputs:
    """What ``load_vision`` gives.

    Attributes:
        conversations: A copy that has one vision part for each image and video, in order.
        images: RGB images at the size that the model needs.
        videos: One TCHW tensor for each video.
        video_metadata: Where each video's frames came from.
        repairs: What was done to the items so that they could be used.
    """

    conversations: list[Any]
    images: list[Image.Image]
    videos: list[torch.Tensor]
    video_metadata: list[VideoMetadata]
    repairs: list[Repair]


@public
def load_vision(
    conversations: Any, *, image_patch_size: int, options: Options | None = None
) -> VisionInputs:
    """Load the media of one conversation or a list of them.

    Args:
        conversations: A list of messages, or a list of such lists. It is not changed.
        image_patch_size: 16 for Qwen3-VL; 14 for Qwen2-VL and Qwen2.5-VL.
        options: How to load. None takes them from the environment.

    Raises:
        MediaError: A part is malformed, or its media is missing, unreadable or past a limit.
        BackendUnavailableError: A library that a source needs is not installed.
        RequestError: An argument is wrong.
    """
    loaded = make_loader(image_patch_size, options).load(items_in(conversations))
    batch = in_step(conversations, loaded, _template_ready)
    return VisionInputs(
        batch[0] if as_batch(conversations)[1] else batch,
        images_of(loaded),
        [clip.frames for clip in clips_of(loaded)],
        [clip.metadata for clip in clips_of(loaded)],
        [repair for each in loaded for repair in each.repairs],
    )


def images_of(loaded: list[Media]) -> list[Image.Image]:
    return [each.value for each in loaded if isinstance(each.value, Image.Image)]


def clips_of(loaded: list[Media]) -> list[Clip]:
    return [each.value for each in loaded if isinstance(each.value, Clip)]


def in_step(
    conversations: Any, loaded: Sequence[Loaded[Any]], rewrite: Callable[[Item], dict[str, Any]]
) -> list[list[dict[str, Any]]]:
    """A copy, always as a batch, without the dropped parts and with the others rewritten."""
    at = {each.item.place: each for each in loaded}

    def copy(message: Mapping[str, Any], conversation: int, position: int) -> dict[str, Any]:
        content = message.get("content")
        if not (isinstance(content, Mapping) or is_sequence(content)):
            return dict(message)
        parts = []
        for index, part in enumerate(parts_of(message)):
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
        for number, conversation in enumerate(as_batch(conversations)[0])
    ]


def _without_none(part: Mapping[str, Any]) -> dict[str, Any]:
    """Chat templates take any part with an "image" key for an image, even if it holds None."""
    return {key: value for key, value in part.items() if value is not None}


def _template_ready(item: Item) -> dict[str, Any]:
    part = _without_none(item.part)
    known_to_templates = {item.kind, "image_url"} & {*part, str(part.get("type"))}
    return part if known_to_templates else {**part, "type": item.kind}
