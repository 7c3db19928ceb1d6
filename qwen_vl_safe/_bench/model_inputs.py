"""Three ways from a conversation to ``pixel_values``, each with a Qwen3-VL processor."""

from __future__ import annotations

import math
from typing import Any

import torch

from qwen_vl_safe._bench.workload import Plan, Workload
from qwen_vl_safe.options import Options
from qwen_vl_safe.training.processor_inputs import prepare_inputs


def by_us(processor: Any, workload: Workload, options: Options) -> torch.Tensor:
    return _pixel_values(prepare_inputs(processor, _conversation(workload.part), options=options))


def by_upstream(processor: Any, workload: Workload, upstream: Any) -> torch.Tensor:
    """The recipe in Qwen3-VL's README."""
    conversation = _conversation(workload.part)
    text = processor.apply_chat_template(conversation, tokenize=False)
    images, videos, keywords = upstream.process_vision_info(
        conversation,
        image_patch_size=workload.patch_size,
        return_video_kwargs=True,
        return_video_metadata=True,
    )
    if videos:
        videos, keywords["video_metadata"] = map(list, zip(*videos, strict=True))
    return _pixel_values(
        processor(
            text=text,
            images=images,
            videos=videos,
            do_resize=False,
            return_tensors="pt",
            **keywords,
        )
    )


def by_transformers(processor: Any, workload: Workload, plan: Plan) -> torch.Tensor:
    """Its own loading and 8-bit resize, given the budget that yields the others' shape."""
    source, frames = plan.source_size, len(plan.indices)
    scale = max(plan.size.height / source.height, plan.size.width / source.width)
    most_pixels = math.ceil(source.height * source.width * scale**2 + 1) * frames
    keywords: dict[str, Any] = {"size": {"shortest_edge": 1, "longest_edge": most_pixels}}
    if workload.is_file:
        keywords.update(num_frames=frames, fps=None)
    elif workload.kind == "video":
        keywords.update(do_sample_frames=False)
    conversation = _conversation({workload.kind: workload.part[workload.kind]})
    return _pixel_values(
        processor.apply_chat_template(
            conversation, tokenize=True, return_dict=True, return_tensors="pt", **keywords
        )
    )


def expected(processor: Any, workload: Workload, frames: list[torch.Tensor]) -> torch.Tensor:
    settings = {"do_resize": False, "return_tensors": "pt"}
    if workload.kind == "image":
        return _pixel_values(processor.image_processor(frames, **settings))
    video = torch.stack(frames).byte()
    return _pixel_values(processor.video_processor([video], do_sample_frames=False, **settings))


def levels_per_unit(processor: Any, workload: Workload) -> float:
    """What a difference of one in ``pixel_values`` is, in levels of 255."""
    part = processor.image_processor if workload.kind == "image" else processor.video_processor
    return 255 * float(max(part.image_std))


def _conversation(part: dict[str, Any]) -> list[dict[str, Any]]:
    typed = {"type": "video" if "video" in part else "image", **part}
    return [{"role": "user", "content": [typed, {"type": "text", "text": "Describe it."}]}]


def _pixel_values(inputs: Any) -> torch.Tensor:
    values: torch.Tensor = inputs.get("pixel_values", inputs.get("pixel_values_videos"))
    return values
