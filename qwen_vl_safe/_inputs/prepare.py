"""Model inputs in one call, right for the Qwen-VL families on transformers 4 and 5."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from PIL import Image

from qwen_vl_safe._inputs import omni
from qwen_vl_safe._inputs.assembly import recipe_for
from qwen_vl_safe._inputs.budget import fitted, plan_from_headers
from qwen_vl_safe._inputs.call import Call, Keywords, read_call
from qwen_vl_safe._inputs.chat import blaming_the_record
from qwen_vl_safe._inputs.labels import Inputs, assistant_labels, real_tokens
from qwen_vl_safe._inputs.plan import Plan, plans_of
from qwen_vl_safe._inputs.shortcuts import with_shortcuts
from qwen_vl_safe._inputs.sizing import SizingMode, require_count, warn_if_outside_limits
from qwen_vl_safe._inputs.vision_inputs import Media, clips_of, images_of
from qwen_vl_safe._loader.handlers import Loaded, Sound, shape_of
from qwen_vl_safe._models.family import Processor
from qwen_vl_safe._pickling import public
from qwen_vl_safe._records.roots import Folder
from qwen_vl_safe._request.geometry import Shape
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import OnRepair

if TYPE_CHECKING:
    from transformers import BatchFeature

Transform = Callable[[torch.Tensor], torch.Tensor]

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
    root: Folder | None = None,
    max_tokens: int | None = None,
    transform: Transform | None = None,
    compact: bool = False,
    **processor_kwargs: Any,
) -> BatchFeature:
    """Load the media, apply the chat template and run the processor.

    Args:
        processor: A Qwen-VL or Omni processor, as ``AutoProcessor.from_pretrained`` gives.
        conversations: A list of messages, a record in a layout that ``check`` reads, or a list of
            either. It is not changed.
        options: How to load. None takes them from the environment.
        on_repair: Called with each repair.
        add_generation_prompt: End with the start of an assistant's turn. A record's last answer
            is left out.
        sizing: "upstream" sizes and samples as ``qwen_vl_utils`` does, but holds images to the
            processor's upper limit. "processor" does both as the processor would.
        labels: "assistant" adds ``labels`` for the assistant's turns and their end tokens, but for
            those that the record marks as not to be learned.
        root: The folder that relative media paths start from.
        max_tokens: Shrink the images and videos of a longer conversation until it fits.
        transform: Gets each image and video after its resize, as uint8 TCHW, and returns the same
            shape and type.
        compact: Give 8-bit pixels, for a model that has been through ``accept_compact``.
        **processor_kwargs: Keys of a part, such as ``max_pixels`` and ``fps``, are defaults for
            the parts. ``tools``, ``chat_template`` and whatever else the template reads go to it.
            The rest go to the processor, where ``padding`` is True and ``return_tensors`` is "pt"
            unless they say otherwise. ``use_audio_in_video=True`` loads each video's sound.

    Raises:
        InvalidElementError: The template or the processor rejects the record or its audio.
        LimitError: A conversation is above ``max_tokens`` even at the least sizes.
        MediaError: A part is malformed, or its media is missing, unreadable or past a limit.
        BackendUnavailableError: A library that a source needs is not installed.
        RequestError: An argument is wrong.
    """
    if labels is not None and not (isinstance(labels, str) and labels == "assistant"):
        raise RequestError(f'labels must be "assistant" or None, not {labels!r:.60}')
    if transform is not None and not callable(transform):
        raise RequestError(f"transform must be callable, not {type(transform).__name__}")
    if compact and processor_kwargs.get("return_tensors", "pt") != "pt":
        raise RequestError('compact pixels are torch tensors, so return_tensors must be "pt"')
    require_count(max_tokens=max_tokens)
    call = read_call(
        processor,
        conversations,
        options=options,
        on_repair=on_repair,
        add_generation_prompt=add_generation_prompt,
        sizing=sizing,
        root=root,
        **processor_kwargs,
    )
    if max_tokens is None:
        return _inputs(call, (), labels is not None, transform, compact)
    plans = plan_from_headers(call, max_tokens)
    while True:
        slots = [[each.slot for each in plan.items] for plan in plans]
        inputs = _inputs(replace(call, slots=slots), plans, labels is not None, transform, compact)
        excess = [length - max_tokens for length in row_lengths(inputs, processor.tokenizer)]
        if max(excess) <= 0:
            return inputs
        # Decoding has found other frames than the headers promised, as in a damaged video.
        for number, plan in enumerate(plans):
            plans[number] = fitted(plan, plan.length - excess[number], call, number)


def row_lengths(inputs: Inputs, tokenizer: Processor) -> list[int]:
    """Each row's number of tokens, without padding."""
    return [int(real_tokens(inputs, n, tokenizer).sum()) for n in range(len(inputs["input_ids"]))]


def _inputs(
    call: Call, foreseen: Sequence[Plan], labels: bool, transform: Transform | None, compact: bool
) -> BatchFeature:
    loaded = omni.dropped_together(call.loader.load(call.items))
    warn_if_outside_limits(call.loader.rules.processor, loaded)
    plans = plans_of(call, [_measured(each) for each in loaded], foreseen)
    if transform is not None:
        loaded = [_transformed(each, transform) for each in loaded]
    inputs = _assembled(call, plans, loaded, compact) or _processed(call, plans, loaded, compact)
    if labels:
        inputs["labels"] = assistant_labels(plans, inputs)
    return inputs


def _assembled(
    call: Call, plans: list[Plan], loaded: list[Media], compact: bool
) -> BatchFeature | None:
    """For one record with no media but images, where that gives the processor's result."""
    model, keywords, images = call.model, call.keywords, images_of(loaded)
    is_simple = len(plans) == 1 and len(images) == len(loaded) and keywords.get("audio") is None
    if not (is_simple and call.loader.options.kernels):
        return None
    if any(side % model.factor for image in images for side in image.size):
        return None

    def run(processor: Processor, text: str, images: list[Image.Image]) -> BatchFeature:
        inputs: BatchFeature = processor(text=[text], **_with_media(keywords, images, []))
        return inputs

    recipe = recipe_for(model, keywords, run)
    return recipe and recipe.inputs(model, plans[0].ids, images, compact)


def _processed(call: Call, plans: list[Plan], loaded: list[Media], compact: bool) -> BatchFeature:
    processor, loader, keywords = call.model.processor, call.loader, call.keywords
    slots = [slot for own in call.slots for slot in own]
    sounds = [
        (s, m.value) for s, m in zip(slots, loaded, strict=True) if isinstance(m.value, Sound)
    ]
    run = with_shortcuts(processor, loader.options.kernels, compact)
    seconds = [call.model.frames_per_step / clip.sample_fps for clip in clips_of(loaded)]
    omni.interleave_by(seconds, run)
    with_media = _with_media(keywords, images_of(loaded), clips_of(loaded))
    with_sound = omni.with_sound(with_media, processor, sounds)
    inputs = blaming_the_record(
        "the processor rejects the record",
        lambda: run(text=[plan.text for plan in plans], **with_sound),
        lambda: _run_on_media_alone(run, keywords, loaded),
    )
    _set_grid_seconds(inputs, seconds)
    omni.require_whole_sound(processor, sounds, inputs)
    if any(slot.is_sound_of_video for slot, _ in sounds):
        inputs["use_audio_in_video"] = True  # without it, the model takes the wrong positions
    return inputs


def _measured(media: Media) -> Loaded[Shape]:
    return Loaded(media.item, None if media.value is None else shape_of(media.value), media.repairs)


def _transformed(media: Media, transform: Transform) -> Media:
    def apply(pixels: torch.Tensor) -> torch.Tensor:
        shape, result = pixels.shape, transform(pixels)
        result = torch.from_numpy(result.copy()) if isinstance(result, np.ndarray) else result
        found = (result.dtype, result.shape) if isinstance(result, torch.Tensor) else type(result)
        if found != (torch.uint8, shape):
            raise RequestError(
                f"transform must return {torch.uint8, shape}, as it got, not {found}"
            )
        return result.as_subclass(torch.Tensor).cpu()

    if isinstance(clip := media.value, Clip):
        return replace(media, value=replace(clip, frames=apply(clip.frames).contiguous()))
    if isinstance(media.value, Image.Image):
        planes = torch.from_numpy(np.stack([np.asarray(band) for band in media.value.split()]))
        bands = [Image.fromarray(plane) for plane in apply(planes[None])[0].numpy()]
        return replace(media, value=Image.merge("RGB", bands))
    return media


def _with_media(keywords: Keywords, images: list[Image.Image], clips: list[Clip]) -> Keywords:
    # transformers 4 empties the nested dicts that it is given.
    kwargs = {k: dict(v or {}) if k.endswith("_kwargs") else v for k, v in keywords.items()}
    if images:
        kwargs["images"] = images
        kwargs["images_kwargs"]["do_resize"] = False
    if clips:
        kwargs["videos"] = [clip.frames for clip in clips]
        kwargs["videos_kwargs"].update(
            do_resize=False, do_sample_frames=False, video_metadata=list(map(_metadata, clips))
        )
    return kwargs


def _run_on_media_alone(processor: Processor, keywords: Keywords, loaded: list[Media]) -> None:
    """Runs the processor without the record's text. Only a wrong keyword can make this fail."""
    kwargs = _with_media(keywords, images_of(loaded), clips_of(loaded))
    for group in (kwargs, kwargs.get("text_kwargs", {})):
        for name in ("audio", "truncation", "max_length"):  # whether they fit is up to the record
            group.pop(name, None)
    kinds = [each.item.kind for each in loaded if isinstance(each.value, (Image.Image, Clip))]
    processor(
        text=["Hi" + "".join(getattr(processor, f"{kind}_token") for kind in kinds)], **kwargs
    )


def _metadata(clip: Clip) -> dict[str, object]:
    return {**clip.metadata, "frames_indices": clip.timed_indices}


def _set_grid_seconds(inputs: BatchFeature, per_video: list[float]) -> None:
    """Sets each video's seconds per step in the result.

    transformers 4 and 5 take frame rates in different ways, so passing the rates would be wrong on
    one of them.
    """
    for key in inputs.keys() & _GRID_SECONDS:
        seconds: Any = per_video
        if isinstance(inputs[key], torch.Tensor):
            seconds = inputs[key].new_tensor(seconds)
        elif isinstance(inputs[key], np.ndarray):
            seconds = np.array(seconds, inputs[key].dtype)
        inputs[key] = seconds
