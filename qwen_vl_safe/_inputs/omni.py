"""Sound for the Omni processors, which take it differently on each line of transformers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import TypeVar

import numpy as np

from qwen_vl_safe._inputs.call import Keywords
from qwen_vl_safe._inputs.slots import Slot
from qwen_vl_safe._loader.handlers import Loaded, Sound
from qwen_vl_safe._models.family import Processor
from qwen_vl_safe.errors import RequestError

_Value = TypeVar("_Value")

Sounds = Sequence[tuple[Slot, Sound]]


def dropped_together(loaded: Sequence[Loaded[_Value]]) -> list[Loaded[_Value]]:
    """Drops a video and its sound together, if either of them was dropped."""
    gone = {each.item.place for each in loaded if each.value is None}
    return [replace(each, value=None) if each.item.place in gone else each for each in loaded]


def with_sound(keywords: Keywords, processor: Processor, sounds: Sounds) -> Keywords:
    if not sounds:
        return keywords
    keywords = keywords | {"audio": [sound.samples for _, sound in sounds]}
    are_of_videos = [slot.is_sound_of_video for slot, _ in sounds]
    if not any(are_of_videos):
        return keywords
    if not hasattr(processor, "load_audio_from_video"):
        # transformers 4, which ignores a flat keyword once its group is given.
        return keywords | {
            "videos_kwargs": keywords["videos_kwargs"] | {"use_audio_in_video": True}
        }
    videos = count()
    sources = [next(videos) if is_of_video else None for is_of_video in are_of_videos]
    return keywords | {"load_audio_from_video": True, "audio_from_video_indices": sources}


def interleave_by(grid_seconds: list[float], copy_of_processor: Processor) -> None:
    """The processors take one rate for all videos, and weave sound and picture together by it."""
    if weave := getattr(copy_of_processor, "replace_video_with_audio_token", None):
        copy_of_processor.replace_video_with_audio_token = lambda videos, *others, **kwargs: weave(
            {**videos, "video_second_per_grid": grid_seconds}, *others, **kwargs
        )
    elif expand := getattr(copy_of_processor, "replace_multimodal_special_tokens", None):
        copy_of_processor.replace_multimodal_special_tokens = lambda *given, **kwargs: expand(
            *given, **kwargs | {"video_second_per_grid": iter(grid_seconds)}
        )


def require_whole_sound(processor: Processor, sounds: Sounds, inputs: Keywords) -> None:
    """The loader has cut and reported what is too long, so only a keyword can have cut more."""
    masks = inputs.get("feature_attention_mask")
    if not sounds or masks is None:
        return
    hop = processor.feature_extractor.hop_length
    for (slot, sound), mask in zip(sounds, masks, strict=True):
        kept = int(np.sum(np.asarray(mask))) * hop
        if kept < len(sound.samples) - hop:
            raise RequestError(
                f"audio_kwargs make the processor keep only {kept / sound.rate:.1f} s of "
                f"{slot.item.source}; to take a part of a sound, give it an audio_end"
            )
