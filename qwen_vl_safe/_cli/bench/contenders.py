"""Each way of loading a workload, as a call that returns frames and the indices it claims."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from qwen_vl_safe import vision_process
from qwen_vl_safe._cli.bench import stages
from qwen_vl_safe._cli.bench.peers import PEERS, Peer
from qwen_vl_safe._cli.bench.workload import FrameChoice, Workload, options_for
from qwen_vl_safe._image.decode import image_header_size
from qwen_vl_safe._kernels.reference import interpolate
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe.options import BACKEND_NAMES

OURS, FAST, FAST_UINT8, TOLERANT = "ours", "ours fast", "ours fast uint8", "ours fast tolerant"
PLAIN, FLOOR = "ours without kernels", "floor"

Output = tuple[Any, list[int] | None]  # a tensor, an image or nothing; and any moved indices
Call = Callable[[Deadline], Output]


def names_for(workload: Workload) -> list[str]:
    readers = ["upstream torchcodec", "upstream decord"] if workload.is_file else ["upstream"]
    names = [OURS, FAST, *[FAST_UINT8] * (workload.kind == "video"), PLAIN]
    if workload.is_file:
        names += [TOLERANT, *(f"ours on {name}" for name in BACKEND_NAMES[1:])]
        names += [*(f"peer {name}" for name in PEERS), FLOOR]
    return [*names, *readers]


def usual_names_for(workload: Workload) -> list[str]:
    """Our default mode, and upstream with each of its readers."""
    return [name for name in names_for(workload) if name == OURS or name.startswith("upstream")]


def plan_of(workload: Workload, threads: int) -> FrameChoice:
    options = options_for(threads, dtype="uint8")
    source = workload.part[workload.kind]
    job = make_loader(workload.patch_size, options).job(1)
    if workload.kind == "image":
        image = vision_process.fetch_image(workload.part, workload.patch_size, options=options)
        return FrameChoice(
            [0], image_header_size(source, job), Size(image.height, image.width), 1.0
        )
    (frames, metadata), sample_fps = vision_process.fetch_video(
        workload.part, workload.patch_size, True, True, options=options
    )
    source_size = (
        stages.frame_size(source) if workload.is_file else image_header_size(source[0], job)
    )
    return FrameChoice(metadata["frames_indices"], source_size, Size(*frames.shape[2:]), sample_fps)


def variants(name: str, workload: Workload, plan: FrameChoice, threads: int) -> dict[str, Call]:
    """The ways of writing a contender. The fastest one that gives the right frames is timed."""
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
    with upstream_on(reader, threads) as upstream:
        return _load(upstream, workload)


@contextlib.contextmanager
def upstream_on(reader: str | None, threads: int) -> Iterator[Any]:
    """Upstream, with its globals set for this reader. Use it only in a benchmark's own process."""
    upstream: Any = importlib.import_module("qwen_vl_utils.vision_process")
    if hasattr(upstream, "_SUCCESSORS"):
        raise ImportError("qwen_vl_utils is this package here, not upstream")
    if reader is not None:
        importlib.import_module(reader)
    os.environ["TORCHCODEC_NUM_THREADS"] = str(threads)
    upstream.MAX_NUM_WORKERS_FETCH_VIDEO, upstream.FORCE_QWENVL_VIDEO_READER = threads, reader
    upstream.get_video_reader_backend.cache_clear()
    with contextlib.redirect_stderr(io.StringIO()):
        yield upstream


def _by_hand(
    peer: Peer, workload: Workload, plan: FrameChoice, threads: int, deadline: Deadline
) -> Output:
    out = torch.empty(len(plan.indices), 3, *plan.size)
    for slot, pixels in enumerate(peer(workload.part["video"], plan.indices, threads, deadline)):
        out[slot] = interpolate(torch.from_numpy(pixels).permute(2, 0, 1)[None], plan.size)[0]
    return out, None
