"""The settings that a server needs beside ``safe_as_trained``. Those that its user gave stay."""

from __future__ import annotations

from typing import Any

from vllm import envs

from qwen_vl_safe._frameworks.vllm.names import AS_TRAINED, refuse_num_frames
from qwen_vl_safe.errors import RequestError

_CHANNELS = 3
_COPIES = 2  # of a video's pixels that vLLM charges to its limit while it processes them


def complete(config: Any) -> None:
    """Completes a ``VllmConfig``. vLLM may copy one, so a second call must change nothing."""
    model = config.model_config
    media = model.multimodal_config
    keys = media.media_io_kwargs["video"]
    refuse_num_frames(keys.get("num_frames", -1))
    vision = getattr(model.hf_config, "thinker_config", model.hf_config).vision_config
    if keys.setdefault("image_patch_size", vision.patch_size) != vision.patch_size:
        raise RequestError(
            f"{AS_TRAINED} was given the image_patch_size {keys['image_patch_size']!r}, and the "
            f"model's is {vision.patch_size}; leave the key out"
        )
    # vLLM would fill these in from the processor's settings, which prepare_inputs does not read.
    keys.setdefault("min_frames", None)
    keys.setdefault("max_frames", None)
    processing = media.mm_processor_kwargs or {}
    if "do_resize" not in processing:
        videos = {"do_resize": False, **processing.get("videos_kwargs", {})}
        media.mm_processor_kwargs = {**processing, "videos_kwargs": videos}
    _make_room(config.scheduler_config, _most_tokens(model.max_model_len, vision))


def _most_tokens(max_model_len: int, vision: Any) -> int:
    """The tokens of the longest video that vLLM's other limits let through."""
    most_bytes: int = envs.VLLM_MAX_MEDIA_PREPROCESSING_BYTES
    if most_bytes <= 0:
        return max_model_len
    side = vision.patch_size * vision.spatial_merge_size
    bytes_per_token: int = side**2 * vision.temporal_patch_size * _CHANNELS
    return min(max_model_len, most_bytes // (_COPIES * bytes_per_token))


def _make_room(scheduler: Any, tokens: int) -> None:
    """The engine sizes its encoder's budgets by the processor's limits, which no longer apply.

    A video must fit in both. One that fits only the cache is admitted, and never scheduled.
    """
    is_given = scheduler.encoder_cache_size not in (None, scheduler.max_num_batched_tokens)
    if not is_given:
        scheduler.encoder_cache_size = max(tokens, scheduler.max_num_batched_tokens)
    scheduler.max_num_encoder_input_tokens = max(
        scheduler.max_num_encoder_input_tokens, scheduler.encoder_cache_size
    )
