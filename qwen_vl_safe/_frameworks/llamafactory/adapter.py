"""LLaMA-Factory 0.9.2 and later.

Its plugins call ``av.open`` in four places: three decode a video, and one counts its tokens without
decoding. All four get our container in place of PyAV's, so they agree, and each keeps its rules.
"""

from __future__ import annotations

import io
import os
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._frameworks.access import Reads, vetted
from qwen_vl_safe._frameworks.hooks import Call, Hook, guard
from qwen_vl_safe.options import default_options

if TYPE_CHECKING:
    from qwen_vl_safe._frameworks.llamafactory.images import Regularizer

_MODULE = "llamafactory.data.mm_plugin"


def _regularizer(call: Call, *own_arguments: str) -> Regularizer:
    from qwen_vl_safe._frameworks.llamafactory.images import Regularizer

    settings = call.by_name()
    plugin, *_ = [settings.pop(name) for name in ("self", *own_arguments)]
    return Regularizer(plugin, settings)


def _images_in(regularized: Any) -> list[Any]:
    """0.9.2 returns the list, and later releases a dict that holds it."""
    return list(regularized["images"] if isinstance(regularized, dict) else regularized)


def _as_displayed(image: object) -> object:
    """The trainer would show what lies under transparency, and clip 16-bit grey to white."""
    from PIL import Image

    from qwen_vl_safe._image.colour import to_rgb

    if not isinstance(image, Image.Image):
        return image
    if image.mode.startswith("I"):
        is_misread = image.convert("I").getextrema() != image.convert("L").getextrema()
    elif image.has_transparency_data:
        is_misread = image.convert("RGBA").getchannel("A").getextrema() != (255, 255)
    else:
        is_misread = False
    return to_rgb(image) if is_misread else image


def _regularize_images(call: Call) -> Any:
    def by_plugin(image: object) -> Any:
        return _images_in(call(images=[_as_displayed(image)]))[0]

    regularizer, empty = _regularizer(call, "images"), call(images=[])
    images = [regularizer.load(image, by_plugin) for image in call["images"]]
    return {**empty, "images": images} if isinstance(empty, dict) else images


def _regularize_videos(call: Call) -> Any:
    """Frame lists are loaded first, since the trainer refuses one that has a bad frame."""
    from qwen_vl_safe._frameworks.frame_lists import load_frames
    from qwen_vl_safe._frameworks.llamafactory.images import finished

    regularizer = _regularizer(call, "videos")
    plugin = regularizer.plugin
    stacks_frames = isinstance(plugin, getattr(call.module, "Qwen2VLPlugin", ()))

    def load_frame(frame: object) -> Any:
        return _images_in(plugin._regularize_images([frame], **regularizer.settings))[0]

    def loaded(video: object) -> object:
        if not isinstance(video, list):
            return video
        return [finished(frame.copy()) for frame in load_frames(video, load_frame, stacks_frames)]

    return call(videos=[loaded(video) for video in call["videos"]])


def _get_video_sample_indices(call: Call) -> Any:
    """The container is told which frames will be wanted, and how they will be resized."""
    from qwen_vl_safe._frameworks.llamafactory.container import Stream

    stream = call["video_stream"]
    if not isinstance(stream, Stream):
        return call()
    return stream.select(call(), _regularizer(call, "video_stream").resizes(stream.size))


def _get_mm_token_metadata(call: Call) -> Any:
    """Gives the trainer each image's grid from its header, or it would process every pixel."""
    from qwen_vl_safe._frameworks.llamafactory.images import image_grids

    plugin, images = call["self"], call["images"]
    if not images or type(plugin).__module__ != _MODULE:  # a user's plugin may use the pixels
        return call()
    if (without_images := call(images=[])) is None:
        return None
    grids = image_grids(plugin, images, call["processor"])
    return call() if grids is None else {**without_images, "image_grid_thw": grids}


def _process_messages(call: Call) -> Any:
    """Has the trainer write each video's tokens and times by itself.

    For Qwen3-VL it takes video N's times for turn N, and the first video's length for all of them.
    """
    from qwen_vl_safe._frameworks.rules import replace_in_order

    messages, videos, tag = call["messages"], call["videos"], call.module.VIDEO_PLACEHOLDER
    counts = [message["content"].count(tag) for message in messages]
    is_mismatch = sum(counts) != len(videos)  # which the trainer reports
    if not videos or is_mismatch or (len(videos), counts[0]) == (1, 1):
        return call()
    alone = [{"role": "user", "content": tag}]
    written = (call(messages=alone, images=[], videos=[video], audios=[]) for video in videos)
    messages = [dict(message) for message in messages]
    replace_in_order(messages, tag, [each[0]["content"] for each in written])
    return call(messages=messages, videos=[])


def _get_mm_inputs(call: Call) -> Any:
    inputs = call()
    if default_options().on_unreadable == "placeholder":
        from qwen_vl_safe._frameworks.llamafactory.placeholders import fit_to_tokens

        batch = call["batch_ids"], call["self"], call["processor"]
        fit_to_tokens(inputs, "image", call["images"], *batch)
        fit_to_tokens(inputs, "video", call["videos"], *batch)
    return inputs


class _PyAV:
    """Takes the place of ``av`` in LLaMA-Factory's ``mm_plugin`` module alone."""

    def __init__(self, av: ModuleType) -> None:
        self._av = av

    def __getattr__(self, name: str) -> Any:
        return getattr(self._av, name)

    def open(self, file: object, *args: Any, **kwargs: Any) -> Any:
        from qwen_vl_safe._frameworks.llamafactory.container import Container

        source = file.getvalue() if isinstance(file, io.BytesIO) else file
        if isinstance(source, os.PathLike):
            source = os.fsdecode(source)
        if isinstance(source, (str, bytes)) and not kwargs and args in ((), ("r",)):
            container = Container(source)
            if not container.streams[0].is_left_to_trainer:
                return container
            container.close()
        with ExitStack() as files:
            return self._av.open(vetted(file, "video", files), *args, **kwargs)


def _replace_av(module: ModuleType) -> None:
    vars(module)["av"] = _PyAV(module.av)


HOOKS = (
    Hook(_MODULE, "MMPluginMixin._regularize_images", ("images",), _regularize_images),
    Hook(_MODULE, "MMPluginMixin._regularize_videos", ("videos",), _regularize_videos),
    *(
        Hook(
            _MODULE, f"{plugin}._regularize_videos", ("videos",), _regularize_videos, optional=True
        )
        for plugin in ("Qwen2VLPlugin", "Gemma4Plugin")
    ),
    Hook(
        _MODULE,
        "MMPluginMixin._get_video_sample_indices",
        ("video_stream",),
        _get_video_sample_indices,
        prepare=_replace_av,
        uses=("av",),
    ),
    Hook(
        _MODULE,
        "Qwen2VLPlugin.get_mm_inputs",
        ("images", "videos", "batch_ids", "processor"),
        _get_mm_inputs,
    ),
    Hook(
        _MODULE,
        "Qwen3VLPlugin.process_messages",
        ("messages", "images", "videos", "audios"),
        _process_messages,
        optional=True,
        uses=("VIDEO_PLACEHOLDER",),
    ),
    guard(_MODULE, "MMPluginMixin._regularize_audios", Reads("audios", "audio")),
    # It only saves time. Releases before 0.9.5 lack it.
    Hook(
        _MODULE,
        "Qwen2VLPlugin._get_mm_token_metadata",
        ("images", "processor"),
        _get_mm_token_metadata,
        optional=True,
    ),
)
