"""Model inputs in one call, right for the Qwen-VL families on transformers 4 and 5."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from qwen_vl_safe._inputs.chat import blaming_the_record, refuse_audio, split_template
from qwen_vl_safe._inputs.labels import assistant_labels
from qwen_vl_safe._inputs.shortcuts import with_shortcuts
from qwen_vl_safe._inputs.sizing import (
    GROUPS,
    SizingMode,
    sized_loader,
    split_defaults,
    warn_if_outside_limits,
)
from qwen_vl_safe._inputs.vision_inputs import Media, clips_of, images_of, in_step
from qwen_vl_safe._pickling import public
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import OnRepair

if TYPE_CHECKING:
    from transformers import BatchFeature

_SETTLED_HERE = ("text", "images", "videos", "video_metadata", "do_resize", "do_sample_frames")
_SOUND_OF_VIDEOS = ("use_audio_in_video", "load_audio_from_video")
_GRID_SECONDS = ("second_per_grid_ts", "video_second_per_grid")  # Qwen2.5-VL's key, and Omni's


@public
def prepare_inputs(
    processor: Any,
    conversations: Any,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
    add_generation_prompt: bool = False,
    sizing: SizingMode = "upstream",
    labels: Literal["assistant"] | None = None,
    **processor_kwargs: Any,
) -> BatchFeature:
    """Load the media, apply the chat template and run the processor.

    Args:
        processor: A Qwen-VL processor, as ``AutoProcessor.from_pretrained`` gives.
        conversations: A list of messages, or a list of such lists. It is not changed.
        options: How to load. None takes them from the environment.
        on_repair: Called with each repair.
        add_generation_prompt: End with the start of an assistant's turn.
        sizing: "upstream" sizes and samples as ``qwen_vl_utils`` does, but holds images to the
            processor's upper limit. "processor" does both as the processor would.
        labels: "assistant" adds ``labels`` for the assistant's turns and their end tokens.
        **processor_kwargs: Keys of a part, such as ``max_pixels`` and ``fps``, are defaults for
            the parts. ``tools``, ``chat_template`` and whatever else the template reads go to it.
            The rest go to the processor, where ``padding`` is True and ``return_tensors`` is "pt"
            unless they say otherwise.

    Raises:
        InvalidElementError: The template or the processor rejects the record, or it has audio.
        MediaError: A part is malformed, or its media is missing, unreadable or past a limit.
        BackendUnavailableError: A library that a source needs is not installed.
        RequestError: An argument is wrong.
    """
    if labels is not None and not (isinstance(labels, str) and labels == "assistant"):
        raise RequestError(f'labels must be "assistant" or None, not {labels!r:.60}')
    defaults, keywords = split_defaults(processor_kwargs)
    sized = sized_loader(processor, sizing, defaults, options, on_repair)
    template, keywords = split_template(
        processor, _checked(processor, keywords), add_generation_prompt
    )
    loader = replace(sized.loader, options=_in_8_bits(sized.loader.options))

    loaded = loader.load(sized.items(conversations))
    warn_if_outside_limits(processor, loader.rules.processor, loaded)
    batch = in_step(conversations, loaded, lambda item: {"type": item.kind, item.kind: ""})
    if keywords.get("audio") is None:
        refuse_audio(batch)
    texts = [template.render_whole(each, number) for number, each in enumerate(batch)]
    run = with_shortcuts(processor) if loader.options.kernels else processor
    inputs = blaming_the_record(
        "the processor rejects the record",
        lambda: run(text=list(texts), **_with_media(keywords, loaded)),
        lambda: _run_on_media_alone(run, keywords, loaded),
    )
    _set_grid_seconds(inputs, clips_of(loaded), processor)
    if labels is not None:
        inputs["labels"] = assistant_labels(template, batch, texts, inputs)
    return inputs


@lru_cache(maxsize=8)
def _in_8_bits(options: Options) -> Options:
    """The processor gives the same bits for 8-bit frames, which take a quarter of the memory."""
    return replace(options, dtype="uint8")


def _checked(processor: Any, given: dict[str, Any]) -> dict[str, Any]:
    kwargs = {**given, **{group: dict(given[group]) for group in GROUPS.values()}}
    for keywords in (kwargs, *(kwargs[group] for group in GROUPS.values())):
        for name in _SETTLED_HERE:
            value = keywords.pop(name, None)
            if value is not None and value is not False:
                raise RequestError(
                    f"prepare_inputs samples and resizes the media itself, so {name} cannot go to "
                    "the processor; set fps, nframes, min_pixels or max_pixels on the content part "
                    "or on the call"
                )
        for name in _SOUND_OF_VIDEOS:
            if keywords.get(name):
                raise RequestError(f"prepare_inputs loads no audio, so {name} cannot be set")
    if kwargs.get("audio") is not None and not hasattr(processor, "feature_extractor"):
        raise RequestError(f"{type(processor).__name__} takes no audio")
    nested = kwargs.get("text_kwargs", {}) | kwargs.get("common_kwargs", {})
    defaults = {"padding": True, "return_tensors": "pt"}
    return {name: value for name, value in defaults.items() if name not in nested} | kwargs


def _with_media(keywords: dict[str, Any], loaded: list[Media]) -> dict[str, Any]:
    # transformers 4 empties the nested dicts that it is given.
    kwargs = {k: dict(v or {}) if k.endswith("_kwargs") else v for k, v in keywords.items()}
    if images := images_of(loaded):
        kwargs["images"] = images
        kwargs["images_kwargs"]["do_resize"] = False
    if clips := clips_of(loaded):
        kwargs["videos"] = [clip.frames for clip in clips]
        kwargs["videos_kwargs"].update(
            do_resize=False, do_sample_frames=False, video_metadata=list(map(_metadata, clips))
        )
    return kwargs


def _run_on_media_alone(processor: Any, keywords: dict[str, Any], loaded: list[Media]) -> None:
    """Loaded media is always fit for the processor, so this fails only on wrong keywords."""
    kwargs = _with_media(keywords, loaded)
    for group in (kwargs, kwargs.get("text_kwargs", {})):
        for name in ("audio", "truncation", "max_length"):  # whether they fit is up to the record
            group.pop(name, None)
    kinds = [each.item.kind for each in loaded if each.value is not None]
    processor(
        text=["Hi" + "".join(getattr(processor, f"{kind}_token") for kind in kinds)], **kwargs
    )


def _metadata(clip: Clip) -> dict[str, Any]:
    """The processor's time is index / fps, so a fractional index can carry a real time."""
    fps = clip.metadata["fps"]
    indices = (
        clip.metadata["frames_indices"] if clip.evenly_timed else [t * fps for t in clip.seconds]
    )
    return {**clip.metadata, "frames_indices": list(indices)}


def _set_grid_seconds(inputs: BatchFeature, clips: list[Clip], processor: Any) -> None:
    """No one way of passing rates is right on both transformers lines, so set the result."""
    for key in inputs.keys() & _GRID_SECONDS:
        frames_per_step = processor.video_processor.temporal_patch_size
        seconds: Any = [frames_per_step / clip.sample_fps for clip in clips]
        if isinstance(inputs[key], torch.Tensor):
            seconds = inputs[key].new_tensor(seconds)
        elif isinstance(inputs[key], np.ndarray):
            seconds = np.array(seconds, inputs[key].dtype)
        inputs[key] = seconds
