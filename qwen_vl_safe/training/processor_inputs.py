"""Model inputs in one call, right for Qwen2-VL, Qwen2.5-VL and Qwen3-VL on transformers 4 and 5."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from qwen_vl_safe import vision_process
from qwen_vl_safe._engine.items import items_in
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import OnRepair
from qwen_vl_safe.training.vision_inputs import clips_of, images_of, in_step

if TYPE_CHECKING:
    from transformers import BatchFeature

_GROUPS = ("images_kwargs", "videos_kwargs")
_SETTLED_HERE = (
    *("text", "images", "videos", "video_metadata", "do_resize", "do_sample_frames"),
    *("fps", "num_frames", "size", "min_pixels", "max_pixels"),
)


def prepare_inputs(
    processor: Any,
    conversations: Any,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
    add_generation_prompt: bool = False,
    **processor_kwargs: Any,
) -> BatchFeature:
    """Load the media, apply the chat template and run the processor.

    Further keywords go to the processor. ``padding`` is True and ``return_tensors`` is "pt"
    unless they say otherwise.
    """
    patch_size, merge_size = _patch_geometry(processor)
    kwargs = _checked(processor_kwargs)
    loader = vision_process._loader(patch_size, options, on_repair, patch_size * merge_size)
    # The processor gives the same bits for 8-bit frames, which take a quarter of the memory.
    loader = replace(loader, options=replace(loader.options, dtype="uint8"))
    loaded = loader.load(items_in(conversations))
    images, clips = images_of(loaded), clips_of(loaded)
    batch = in_step(conversations, loaded, lambda item: {"type": item.kind, item.kind: ""})
    text = [
        processor.apply_chat_template(
            conversation, tokenize=False, add_generation_prompt=add_generation_prompt
        )
        for conversation in batch
    ]
    if images:
        kwargs["images"] = images
        kwargs["images_kwargs"]["do_resize"] = False
    if clips:
        kwargs["videos"] = [clip.frames for clip in clips]
        kwargs["videos_kwargs"].update(
            do_resize=False, do_sample_frames=False, video_metadata=list(map(_metadata, clips))
        )
    inputs = processor(text=text, **kwargs)
    if "second_per_grid_ts" in inputs:
        _set_grid_seconds(inputs, clips, processor.video_processor.temporal_patch_size)
    return inputs


def _patch_geometry(processor: Any) -> tuple[int, int]:
    image_processor = getattr(processor, "image_processor", None)
    sizes = [getattr(image_processor, name, None) for name in ("patch_size", "merge_size")]
    if not all(isinstance(size, int) for size in sizes):
        raise RequestError(
            "prepare_inputs needs a Qwen-VL processor, as AutoProcessor.from_pretrained gives "
            f"(pip install transformers torchvision), not {type(processor).__name__}"
        )
    patch_size: Any = sizes[0]
    merge_size: Any = sizes[1]
    return patch_size, merge_size


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    kwargs = {**given, **{group: dict(given.get(group) or {}) for group in _GROUPS}}
    for keywords in (kwargs, *(kwargs[group] for group in _GROUPS)):
        for name in _SETTLED_HERE:
            value = keywords.pop(name, None)
            if value is not None and value is not False:
                raise RequestError(
                    f"prepare_inputs samples and resizes the media itself, so {name} cannot go to "
                    "the processor; set fps, nframes, min_pixels or max_pixels on the content part"
                )
    nested = kwargs.get("text_kwargs", {}) | kwargs.get("common_kwargs", {})
    defaults = {"padding": True, "return_tensors": "pt"}
    return {name: value for name, value in defaults.items() if name not in nested} | kwargs


def _metadata(clip: Clip) -> dict[str, Any]:
    """The processor's time is index / fps, so a fractional index can carry a real time."""
    fps = clip.metadata["fps"]
    indices = (
        clip.metadata["frames_indices"] if clip.evenly_timed else [t * fps for t in clip.seconds]
    )
    return {**clip.metadata, "frames_indices": list(indices)}


def _set_grid_seconds(inputs: BatchFeature, clips: list[Clip], frames_per_step: int) -> None:
    """No one way of passing rates is right on both transformers lines, so set the result."""
    seconds: Any = [frames_per_step / clip.sample_fps for clip in clips]
    current = inputs["second_per_grid_ts"]
    if isinstance(current, torch.Tensor):
        seconds = current.new_tensor(seconds)
    elif isinstance(current, np.ndarray):
        seconds = np.array(seconds, current.dtype)
    inputs["second_per_grid_ts"] = seconds
