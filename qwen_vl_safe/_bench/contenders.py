"""Each way of loading a workload, as a call that returns frames and the indices it claims."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from qwen_vl_safe import vision_process
from qwen_vl_safe._bench import stages
from qwen_vl_safe._bench.peers import PEERS, Peer
from qwen_vl_safe._bench.workload import Workload
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._resize.plain import interpolate
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe.options import BACKEND_NAMES, Options

OURS, FAST, FAST_UINT8, TOLERANT = "ours", "ours fast", "ours fast uint8", "ours fast tolerant"
FLOOR = "floor"
ONE_THREAD = " (one thread)"  # after any name, for a baseline inside a run with more threads

Output = tuple[Any, list[int] | None]  # a tensor, an image or nothing; and any moved indices
Call = Callable[[Deadline], Output]


@dataclass(frozen=True)
class Plan:
    """What the default mode loads. The peers and the floor are handed it for free."""

    indices: list[int]
    size: Size
    sample_fps: float


def names_for(workload: Workload) -> list[str]:
    if not workload.is_file:
        return [OURS, FAST, *[FAST_UINT8] * (workload.kind == "video"), "upstream"]
    return [
        *(OURS, FAST, FAST_UINT8, TOLERANT),
        *(f"ours on {name}" for name in BACKEND_NAMES[1:]),
        *("upstream torchcodec", "upstream decord"),
        *(f"peer {name}" for name in PEERS),
        FLOOR,
    ]


def plan_of(workload: Workload, threads: int) -> Plan:
    options = _options(threads, resize="fast", dtype="uint8")
    if workload.kind == "image":
        image = vision_process.fetch_image(workload.part, workload.patch_size, options=options)
        return Plan([0], Size(image.height, image.width), 1.0)
    (frames, metadata), sample_fps = vision_process.fetch_video(
        workload.part, workload.patch_size, True, True, options=options
    )
    return Plan(metadata["frames_indices"], Size(*frames.shape[2:]), sample_fps)


def variants(name: str, workload: Workload, plan: Plan, threads: int) -> dict[str, Call]:
    """The ways of writing a contender; the fastest one that is right stands for it."""
    if name.endswith(ONE_THREAD):
        return variants(name.removesuffix(ONE_THREAD), workload, plan, 1)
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
    if name == TOLERANT:
        settings["frame_tolerance_s"] = 0.5 / plan.sample_fps
    return {"": lambda _: load_ours(workload, threads, **settings)}


def _options(threads: int, **settings: Any) -> Options:
    """Spelled out, so that the environment cannot change what a name stands for."""
    defaults: dict[str, Any] = {"resize": "exact", "dtype": "float32", "frame_tolerance_s": 0.0}
    defaults.update(backends="pyav", isolate=False, on_unreadable="raise")
    return Options(threads=threads, **(defaults | settings))


def _load(module: Any, workload: Workload, **keywords: Any) -> Output:
    if workload.kind == "image":
        return module.fetch_image(workload.part, workload.patch_size, **keywords), None
    frames, metadata = module.fetch_video(
        workload.part, workload.patch_size, False, True, **keywords
    )
    return frames, metadata["frames_indices"] if workload.is_file else None


def load_ours(workload: Workload, threads: int, **settings: Any) -> Output:
    return _load(vision_process, workload, options=_options(threads, **settings))


def load_upstream(workload: Workload, reader: str | None, threads: int) -> Output:
    """Only for a process that exists to measure, since it sets upstream's globals."""
    upstream: Any = importlib.import_module("qwen_vl_utils.vision_process")
    if upstream is vision_process:
        raise ImportError("qwen_vl_utils is this package here, not upstream")
    if reader is not None:
        importlib.import_module(reader)
    os.environ["TORCHCODEC_NUM_THREADS"] = str(threads)
    upstream.MAX_NUM_WORKERS_FETCH_VIDEO, upstream.FORCE_QWENVL_VIDEO_READER = threads, reader
    upstream.get_video_reader_backend.cache_clear()
    with contextlib.redirect_stderr(io.StringIO()):
        return _load(upstream, workload)


def _by_hand(
    peer: Peer, workload: Workload, plan: Plan, threads: int, deadline: Deadline
) -> Output:
    out = torch.empty(len(plan.indices), 3, *plan.size)
    for slot, pixels in enumerate(peer(workload.part["video"], plan.indices, threads, deadline)):
        out[slot] = interpolate(torch.from_numpy(pixels).permute(2, 0, 1)[None], plan.size)[0]
    return out, None
