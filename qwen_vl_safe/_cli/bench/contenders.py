"""Each way of loading a workload, as a call that returns frames and the indices it claims."""

from __future__ import annotations

import contextlib
import importlib
import io
import math
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from qwen_vl_safe import vision_process
from qwen_vl_safe._cli.bench import stages
from qwen_vl_safe._cli.bench.peers import PEERS, Peer
from qwen_vl_safe._cli.bench.workload import INPUTS, Plan, Workload, options_for
from qwen_vl_safe._image.decode import image_header_size
from qwen_vl_safe._inputs.prepare import prepare_inputs
from qwen_vl_safe._kernels.reference import interpolate
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import BACKEND_NAMES, Options

OURS, FAST, FAST_UINT8, TOLERANT = "ours", "ours fast", "ours fast uint8", "ours fast tolerant"
PLAIN, TRANSFORMERS, FLOOR = "ours without kernels", "transformers", "floor"
ONE_THREAD = " (one thread)"  # after any name, for a baseline inside a run with more threads

Output = tuple[Any, list[int] | None]  # a tensor, an image or nothing; and any moved indices
Call = Callable[[Deadline], Output]


def names_for(workload: Workload) -> list[str]:
    readers = ["upstream torchcodec", "upstream decord"] if workload.is_file else ["upstream"]
    names = [OURS, FAST, *[FAST_UINT8] * (workload.kind == "video"), PLAIN]
    if workload.is_file:
        names += [TOLERANT, *(f"ours on {name}" for name in BACKEND_NAMES[1:])]
        names += [*(f"peer {name}" for name in PEERS), FLOOR]
    to_inputs = [OURS, *readers, TRANSFORMERS] if workload.make_processor else []
    return [*names, *readers, *(INPUTS + name for name in to_inputs)]


def plan_of(workload: Workload, threads: int) -> Plan:
    options = options_for(threads, dtype="uint8")
    source = workload.part[workload.kind]
    job = make_loader(workload.patch_size, options).job(1)
    if workload.kind == "image":
        image = vision_process.fetch_image(workload.part, workload.patch_size, options=options)
        return Plan([0], image_header_size(source, job), Size(image.height, image.width), 1.0)
    (frames, metadata), sample_fps = vision_process.fetch_video(
        workload.part, workload.patch_size, True, True, options=options
    )
    source_size = (
        stages.frame_size(source) if workload.is_file else image_header_size(source[0], job)
    )
    return Plan(metadata["frames_indices"], source_size, Size(*frames.shape[2:]), sample_fps)


@cache
def processor_from(make: Callable[[], Any] | None) -> Any:
    if make is None:
        raise RequestError("the workload has no processor")
    return make()


def variants(name: str, workload: Workload, plan: Plan, threads: int) -> dict[str, Call]:
    """The ways of writing a contender. The fastest one that gives the right frames is timed."""
    if name.endswith(ONE_THREAD):
        return variants(name.removesuffix(ONE_THREAD), workload, plan, 1)
    if name.startswith(INPUTS):
        return {
            "": lambda _: (_to_inputs(name.removeprefix(INPUTS), workload, plan, threads), None)
        }
    family, _, library = name.partition(" ")
    if family == "peer":
        return {
            variant: partial(_by_hand, peer, workload, plan, threads)
            for variant, peer in PEERS[library].items()
        }
    if family == "upstream":
        return {"": lambda _: load_upstream(workload, library or None, threads)}
    if name == FLOOR:
        return {"": stages.floor(workload.part["video"], plan.indices, threads)}
    settings: dict[str, Any] = {"backends": library[3:]} if library.startswith("on ") else {}
    if name.startswith(FAST):
        settings["resize"] = "fast"
    if name == FAST_UINT8:
        settings["dtype"] = "uint8"
    if name == PLAIN:
        settings["kernels"] = False
    if name == TOLERANT:
        settings["frame_tolerance_s"] = 0.5 / plan.sample_fps
    return {"": lambda _: load_ours(workload, threads, **settings)}


def _to_inputs(name: str, workload: Workload, plan: Plan, threads: int) -> torch.Tensor:
    processor = processor_from(workload.make_processor)
    if name == OURS:
        return inputs_by_us(processor, workload, options_for(threads))
    if name == TRANSFORMERS:
        return inputs_by_transformers(processor, workload, plan)
    with _upstream(name.partition(" ")[2] or None, threads) as upstream:
        return inputs_by_upstream(processor, workload, upstream)


def _load(module: Any, workload: Workload, **keywords: Any) -> Output:
    if workload.kind == "image":
        return module.fetch_image(workload.part, workload.patch_size, **keywords), None
    frames, metadata = module.fetch_video(
        workload.part, workload.patch_size, False, True, **keywords
    )
    return frames, metadata["frames_indices"] if workload.is_file else None


def load_ours(workload: Workload, threads: int, **settings: Any) -> Output:
    return _load(vision_process, workload, options=options_for(threads, **settings))


def load_upstream(workload: Workload, reader: str | None, threads: int) -> Output:
    with _upstream(reader, threads) as upstream:
        return _load(upstream, workload)


@contextlib.contextmanager
def _upstream(reader: str | None, threads: int) -> Iterator[Any]:
    """Upstream, with its globals set for this reader. Use it only in a benchmark's own process."""
    upstream: Any = importlib.import_module("qwen_vl_utils.vision_process")
    if upstream is vision_process:
        raise ImportError("qwen_vl_utils is this package here, not upstream")
    if reader is not None:
        importlib.import_module(reader)
    os.environ["TORCHCODEC_NUM_THREADS"] = str(threads)
    upstream.MAX_NUM_WORKERS_FETCH_VIDEO, upstream.FORCE_QWENVL_VIDEO_READER = threads, reader
    upstream.get_video_reader_backend.cache_clear()
    with contextlib.redirect_stderr(io.StringIO()):
        yield upstream


def _by_hand(
    peer: Peer, workload: Workload, plan: Plan, threads: int, deadline: Deadline
) -> Output:
    out = torch.empty(len(plan.indices), 3, *plan.size)
    for slot, pixels in enumerate(peer(workload.part["video"], plan.indices, threads, deadline)):
        out[slot] = interpolate(torch.from_numpy(pixels).permute(2, 0, 1)[None], plan.size)[0]
    return out, None


def inputs_by_us(processor: Any, workload: Workload, options: Options) -> torch.Tensor:
    return _pixel_values(prepare_inputs(processor, _conversation(workload.part), options=options))


def inputs_by_upstream(processor: Any, workload: Workload, upstream: Any) -> torch.Tensor:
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


def inputs_by_transformers(processor: Any, workload: Workload, plan: Plan) -> torch.Tensor:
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
