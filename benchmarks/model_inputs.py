"""The contenders that only the suite has: to a model's inputs, and on one thread of several."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from benchmarks.workloads import make_processor
from qwen_vl_safe import Options, prepare_inputs
from qwen_vl_safe._cli.bench import contenders
from qwen_vl_safe._cli.bench.contenders import OURS
from qwen_vl_safe._cli.bench.worker import Bench, Reference
from qwen_vl_safe._cli.bench.workload import INPUTS, FrameChoice, Workload, options_for

TRANSFORMERS = "transformers"
ONE_THREAD = " (one thread)"  # after any name, for a baseline inside a run with more threads


def names_for(workload: Workload) -> list[str]:
    names = contenders.names_for(workload)
    readers = [name for name in names if name.startswith("upstream")]
    return [*names, *(INPUTS + name for name in (OURS, *readers, TRANSFORMERS))]


class SuiteBench(Bench):
    @functools.cached_property
    def processor(self) -> Any:
        return make_processor()

    def calls(self, name: str) -> dict[str, contenders.Call]:
        if name.endswith(ONE_THREAD):
            return contenders.variants(name.removesuffix(ONE_THREAD), self.workload, self.plan, 1)
        if name.startswith(INPUTS):
            return {"": lambda _: (self._to_inputs(name.removeprefix(INPUTS)), None)}
        return super().calls(name)

    def reference(self, name: str, indices: list[int]) -> Reference:
        frames = super().reference(name, indices)
        if not name.startswith(INPUTS):
            return frames
        values = expected_inputs(self.processor, self.workload, frames.parts)
        steps = math.ceil(len(frames.parts) / self.processor.image_processor.temporal_patch_size)
        levels = levels_per_unit(self.processor, self.workload)
        return Reference(list(values.chunk(steps)), values.shape, levels)

    def _to_inputs(self, name: str) -> torch.Tensor:
        if name == OURS:
            return inputs_by_us(self.processor, self.workload, options_for(self.threads))
        if name == TRANSFORMERS:
            return inputs_by_transformers(self.processor, self.workload, self.plan)
        with contenders.upstream_on(name.partition(" ")[2] or None, self.threads) as upstream:
            return inputs_by_upstream(self.processor, self.workload, upstream)


def inputs_by_us(processor: Any, workload: Workload, options: Options) -> torch.Tensor:
    return _pixel_values(prepare_inputs(processor, _conversation(workload.part), options=options))


def inputs_by_upstream(processor: Any, workload: Workload, upstream: Any) -> torch.Tensor:
    conversation = _conversation(workload.part)
    return _pixel_values(recipe_of_upstream(processor, conversation, workload.patch_size, upstream))


def recipe_of_upstream(processor: Any, conversation: Any, patch_size: int, upstream: Any) -> Any:
    """The recipe in Qwen3-VL's README."""
    text = processor.apply_chat_template(conversation, tokenize=False)
    images, videos, keywords = upstream.process_vision_info(
        conversation,
        image_patch_size=patch_size,
        return_video_kwargs=True,
        return_video_metadata=True,
    )
    if videos:
        videos, keywords["video_metadata"] = map(list, zip(*videos, strict=True))
    return processor(
        text=text, images=images, videos=videos, do_resize=False, return_tensors="pt", **keywords
    )


def inputs_by_transformers(processor: Any, workload: Workload, plan: FrameChoice) -> torch.Tensor:
    """Lets transformers load and resize, with the budget that gives the other contenders' shape."""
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


def expected_inputs(processor: Any, workload: Workload, frames: list[torch.Tensor]) -> torch.Tensor:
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
