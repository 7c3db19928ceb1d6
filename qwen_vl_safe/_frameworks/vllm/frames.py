"""The frames that the loaders return, which carry what vLLM would lose on the way to the model."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe._frameworks.vllm.names import AS_TRAINED
from qwen_vl_safe.errors import RequestError


class Rated:
    """vLLM drops a video's metadata for the Omni models, so the frames themselves hold the rate."""

    sample_fps: float
    is_excerpt = False


class RatedFrames(Rated, np.ndarray[Any, Any]):
    """Frames at their source size."""


class SizedFrames(Rated, torch.Tensor):
    """Frames at their final size, which raise if the processor resizes them again.

    That would silently undo our work, and a request's own keywords can ask for it. torch shows a
    subclass each function that is applied to it, and hands the class on to the result. That ends
    when the processor cuts the frames into patches, so the model gets a plain tensor.
    """

    _MOST_DIMENSIONS = 5  # a batch of videos has five, and the view for patches has more

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.interpolate:
            raise RequestError(
                f"{AS_TRAINED} has sized these frames, and the processor is about to resize them "
                'again; pass --mm-processor-kwargs \'{"videos_kwargs": {"do_resize": false}}\''
            )
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        is_patches = isinstance(result, cls) and result.ndim > cls._MOST_DIMENSIONS
        return result.as_subclass(torch.Tensor) if is_patches else result


def _time_the_grid(call: Call) -> Any:
    """The Omni processors take one rate for all videos, and assume one if they are given none.

    vLLM works out positions, and weaves in the sound, from what is corrected here.
    """
    videos = call["mm_data"].get("videos") or ()
    ours = {number: video for number, video in enumerate(videos) if isinstance(video, Rated)}
    has_sound = call["hf_processor_mm_kwargs"].get("use_audio_in_video")
    for number, video in ours.items():
        if has_sound and video.is_excerpt:
            raise RequestError(
                "video_start and video_end cannot be used with use_audio_in_video, since vLLM "
                "takes the sound of the whole video"
            )
        step = call["self"].info.get_hf_processor().video_processor.temporal_patch_size
        call["processed_data"]["video_second_per_grid"][number] = step / video.sample_fps
    return call()


@functools.cache
def let_omni_models_read_the_rate() -> None:
    Hook(
        "vllm.model_executor.models.qwen2_5_omni_thinker",
        "Qwen2_5OmniThinkerMultiModalProcessor._postprocess_hf_mm_data",
        ("mm_data", "hf_processor_mm_kwargs", "processed_data"),
        _time_the_grid,
        steps_aside=False,
    ).apply_on_import()
