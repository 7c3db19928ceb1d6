"""Sound for the Omni processors, which take it differently on each line of transformers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import numpy as np

from qwen_vl_safe._loader.handlers import Item, Loaded, Sound
from qwen_vl_safe._request.geometry import Shape
from qwen_vl_safe._request.parts import kind_of
from qwen_vl_safe._runtime.logs import warn_once

_Value = TypeVar("_Value")

_TOKENS_AROUND_A_VIDEOS_SOUND = 2


def takes_audio(processor: Any) -> bool:
    return hasattr(processor, "feature_extractor") and hasattr(processor, "audio_token")


def is_sound_of_video(item: Item) -> bool:
    return item.kind == "audio" and kind_of(item.part) == "video"


def dropped_together(loaded: Sequence[Loaded[_Value]]) -> list[Loaded[_Value]]:
    """Drops a video and its sound together, if either of them was dropped."""
    gone = {each.item.place for each in loaded if each.value is None}
    return [replace(each, value=None) if each.item.place in gone else each for each in loaded]


def with_sound(
    keywords: dict[str, Any], processor: Any, loaded: Sequence[Loaded[Any]]
) -> dict[str, Any]:
    sounds = [each for each in loaded if isinstance(each.value, Sound)]
    if not sounds:
        return keywords
    keywords = keywords | {"audio": [each.value.samples for each in sounds if each.value]}
    if not any(are_of_videos := [is_sound_of_video(each.item) for each in sounds]):
        return keywords
    if not hasattr(processor, "load_audio_from_video"):
        # transformers 4, which ignores a flat keyword once its group is given.
        return keywords | {
            "videos_kwargs": keywords["videos_kwargs"] | {"use_audio_in_video": True}
        }
    videos = count()
    sources = [next(videos) if is_of_video else None for is_of_video in are_of_videos]
    return keywords | {"load_audio_from_video": True, "audio_from_video_indices": sources}


def interleave_by(grid_seconds: list[float], copy_of_processor: Any) -> None:
    """The processors take one rate for all videos, and weave sound and picture together by it."""
    if weave := getattr(copy_of_processor, "replace_video_with_audio_token", None):
        copy_of_processor.replace_video_with_audio_token = lambda videos, *others, **kwargs: weave(
            {**videos, "video_second_per_grid": grid_seconds}, *others, **kwargs
        )
    elif expand := getattr(copy_of_processor, "replace_multimodal_special_tokens", None):
        copy_of_processor.replace_multimodal_special_tokens = lambda *given, **kwargs: expand(
            *given, **kwargs | {"video_second_per_grid": iter(grid_seconds)}
        )


def warn_of_cut_sound(processor: Any, loaded: Sequence[Loaded[Any]], inputs: Any) -> None:
    sounds = [(each.item, each.value) for each in loaded if isinstance(each.value, Sound)]
    if not sounds or (masks := inputs.get("feature_attention_mask")) is None:
        return
    hop = processor.feature_extractor.hop_length
    for (item, sound), mask in zip(sounds, masks, strict=True):
        if (kept := int(np.sum(np.asarray(mask))) * hop) < len(sound.samples) - hop:
            warn_once(
                f"{item.source} has {len(sound.samples) / sound.rate:.1f} s of sound, and the "
                f"processor keeps only the first {kept / sound.rate:.1f} s.",
                topic="long sound",
            )


def sound_tokens(processor: Any, measured: Sequence[Loaded[Shape]]) -> int:
    """What all the sound adds to a text from which the audio tokens have been taken out."""
    total = 0
    for each in measured:
        if each.item.kind == "audio" and each.value is not None:
            length = round(each.value.duration_s * processor.feature_extractor.sampling_rate)
            inputs = processor(text=[processor.audio_token], audio=[np.zeros(length, np.float32)])
            total += len(inputs["input_ids"][0])
            total += _TOKENS_AROUND_A_VIDEOS_SOUND * is_sound_of_video(each.item)
    return total
