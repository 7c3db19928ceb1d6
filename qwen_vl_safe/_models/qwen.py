"""The Qwen families."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from qwen_vl_safe._models.family import Family, Hearing, Markup, Processor, VideoText
from qwen_vl_safe._models.limits import rules_of

_MARKUP = Markup(
    turn_start="<|im_start|>",
    turn_end="<|im_end|>",
    answer_header="assistant\n",
    object_name="<|object_ref_start|>{}<|object_ref_end|>",
    box="<|box_start|>{}<|box_end|>",
    reasoning="<think>\n{}\n</think>\n\n",
    tool_call="<tool_call>\n{}\n</tool_call>",
    tool_result="<tool_response>\n{}\n</tool_response>",
)
_VIDEO_SLOT = "<|vision_start|><|video_pad|><|vision_end|>"
_TOKENS_IN_A_CHUNK = 13  # of Qwen3-Omni's sound


def _timed_step(times: Sequence[float]) -> str:
    return f"<{(times[0] + times[-1]) / 2:.1f} seconds>{_VIDEO_SLOT}"


def _halved(length: int) -> int:
    """What a convolution with a stride of 2 leaves."""
    return (length + 1) // 2


def _pooled_sound_tokens(processor: Processor, frames: int) -> int:
    return _halved(frames) // 2


def _chunked_sound_tokens(processor: Processor, frames: int) -> int:
    chunks, rest = divmod(frames, 2 * int(getattr(processor, "n_window", 50)))
    return chunks * _TOKENS_IN_A_CHUNK + _halved(_halved(_halved(rest)))


QWEN2_VL = Family(
    name="Qwen2-VL",
    processor_class="Qwen2VLProcessor",
    model_types=("qwen2_vl",),
    patch_size=14,
    markup=_MARKUP,
    rules=rules_of,
    packs=True,
)
QWEN2_5_VL = replace(
    QWEN2_VL,
    name="Qwen2.5-VL",
    processor_class="Qwen2_5_VLProcessor",
    model_types=("qwen2_5_vl",),
    boxes_are_in_pixels=True,
)
QWEN3_VL = replace(
    QWEN2_VL,
    name="Qwen3-VL",
    processor_class="Qwen3VLProcessor",
    model_types=("qwen3_vl", "qwen3_vl_moe"),
    patch_size=16,
    budget_is_per_clip=True,
    video_text=VideoText(_VIDEO_SLOT, _timed_step),
    types_with_experts=("qwen3_vl_moe",),
)
QWEN3_5 = replace(
    QWEN3_VL,
    name="Qwen3.5",
    model_types=("qwen3_5", "qwen3_5_moe"),
    packs=False,
    has_linear_attention=True,
    template_mark="<function=",
    types_with_experts=("qwen3_5_moe",),
)
QWEN4 = replace(
    QWEN3_5,
    name="Qwen4",
    model_types=("qwen4", "qwen4_moe", "qwen4_exp"),
    types_with_experts=("qwen4_moe", "qwen4_exp"),
)
QWEN2_5_OMNI = replace(
    QWEN2_5_VL,
    name="Qwen2.5-Omni",
    processor_class="Qwen2_5OmniProcessor",
    model_types=("qwen2_5_omni", "qwen2_5_omni_thinker"),
    hearing=Hearing(_pooled_sound_tokens, cuts_long_sound=True),
    packs=False,
)
QWEN3_OMNI = replace(
    QWEN2_5_OMNI,
    name="Qwen3-Omni",
    processor_class="Qwen3OmniMoeProcessor",
    model_types=("qwen3_omni_moe", "qwen3_omni_moe_thinker"),
    patch_size=16,
    boxes_are_in_pixels=False,
    hearing=Hearing(_chunked_sound_tokens, cuts_long_sound=False),
    types_with_experts=("qwen3_omni_moe", "qwen3_omni_moe_thinker"),
    mixes_images_and_videos_from=5,
)
