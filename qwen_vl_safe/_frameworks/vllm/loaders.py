"""The loaders: a video's bytes and a request's keywords in, frames and vLLM's metadata out.

vLLM merges a client's keywords into the server's before it calls a loader, so none can be trusted.
Only known keys with numbers for values are taken. ``Options`` come from the server's environment.
"""

from __future__ import annotations

import hashlib
import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm import envs
from vllm.multimodal.video import Qwen2VLVideoBackend, Qwen3VLVideoBackend
from vllm.multimodal.video_decoders import (
    VideoSourceMetadata,
    VideoTargetMetadata,
    charge_sampled_frames,
    check_frame_pixel_limit,
)

from qwen_vl_safe._frameworks.vllm.plugin import AS_TRAINED, QWEN2, QWEN3
from qwen_vl_safe._image.resize import frame_resizer
from qwen_vl_safe._inputs.sizing import checked
from qwen_vl_safe._loader.cache.lookup import read_by_index
from qwen_vl_safe._loader.handlers import Item
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._request.requests import Sampling, Sizing
from qwen_vl_safe._video.clip import Canvas, Clip
from qwen_vl_safe._video.files import VideoFile, no_frames
from qwen_vl_safe._video.sampling import Selection, by_index, known_damage, planned_by_time
from qwen_vl_safe._video.timeline import Note, Timeline
from qwen_vl_safe.errors import LimitError, MediaError, RequestError, cause_of
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import Repair

Loaded = tuple[Any, dict[str, Any]]  # uint8 THWC frames, and their metadata
_Numbers = dict[str, float]
_Read = Callable[[Job, list[Repair]], Loaded]

_SAMPLERS = {QWEN3: Qwen3VLVideoBackend, QWEN2: Qwen2VLVideoBackend}
_SAMPLER_KEYS = ("fps", "min_frames", "max_frames", "temporal_patch_size")
# vLLM's Qwen loaders ignore the first too. Damaged frames are always replaced here.
_IGNORED_KEYS = ("max_duration", "frame_recovery")
_PART_KEYS = tuple(each.name for each in (*fields(Sizing), *fields(Sampling)))
_UNSET_NUM_FRAMES = (-1, 32)  # vLLM passes 32 unless it is told otherwise
_MOST_FRAMES = 768  # of vLLM's Qwen loaders, whatever a request asks for
_FEWEST_FRAMES = 2  # of Qwen's processors
_LARGEST_NUMBER = 1e15
_PIXEL_LIMIT = "VLLM_MAX_IMAGE_PIXELS"


def load(name: str, data: bytes, num_frames: object, keywords: Mapping[str, object]) -> Loaded:
    options = Options(dtype="uint8")
    # As an option, vLLM's limit also reaches the decoder, and so a video that changes its size.
    if is_vllms_limit := 0 < envs.VLLM_MAX_IMAGE_PIXELS <= options.max_source_pixels:
        options = replace(options, max_source_pixels=envs.VLLM_MAX_IMAGE_PIXELS)
    read: _Read
    if name == AS_TRAINED:
        patch_size, part = _part(num_frames, keywords)
        loader = make_loader(patch_size, options)
        read = partial(_as_trained, loader, {**part, "video": data})
    else:
        loader = make_loader(options=options)
        read = partial(_as_vllm_samples, name, data, _sampler_numbers(name, keywords))
    # vLLM does not tell where the bytes came from, so the log and the ledger name them by a hash.
    item = Item("video", {"video": f"sha256:{hashlib.sha256(data).hexdigest()[:16]}"})
    try:
        with loader.single(item) as (job, repairs):
            frames, metadata = read(job, repairs)
            repairs[:] = [replace(repair, source=item.source) for repair in repairs]
    except MediaError as error:
        cause = cause_of(error)
        cause = cause.replace("max_source_pixels", _PIXEL_LIMIT) if is_vllms_limit else cause
        # vLLM answers a ValueError with HTTP 400, and takes most others for its own fault.
        raise ValueError(
            f"video {item.source} cannot be used ({type(error).__name__}): {cause}"
        ) from error
    return frames, {**metadata, "video_backend": name}


def _numbers(name: str, keywords: Mapping[str, object], known: Collection[str]) -> _Numbers:
    numbers = {}
    for key, value in keywords.items():
        if key not in known:
            raise RequestError(f"{name} takes {', '.join(known)}, and not {reprlib.repr(key)}")
        if value is None:  # a request's way to unset a key of the server's
            continue
        if isinstance(value, bool) or not (
            isinstance(value, (int, float)) and abs(value) <= _LARGEST_NUMBER
        ):
            raise RequestError(f"{key} must be a number, not {reprlib.repr(value)}")
        numbers[key] = value
    return numbers


def _charge(frames: int, size: Size) -> None:
    """Checks the frames that are about to be decoded against vLLM's limits."""
    if frames > _MOST_FRAMES:
        raise LimitError(f"this asks for {frames:,} frames, and vLLM allows {_MOST_FRAMES}")
    try:
        check_frame_pixel_limit(size.width, size.height)
        charge_sampled_frames(frames, size.width, size.height)
    except ValueError as error:
        raise LimitError(str(error)) from error


# safe_qwen3_vl and safe_qwen2_vl: vLLM picks the indices, and the processor resizes.


def _sampler_numbers(name: str, keywords: Mapping[str, object]) -> _Numbers:
    given = {key: value for key, value in keywords.items() if key not in _IGNORED_KEYS}
    numbers = _numbers(name, given, _SAMPLER_KEYS)
    for key, value in numbers.items():
        if key != "fps" and not (isinstance(value, int) and value > 0):
            raise RequestError(f"{key} must be a whole number above 0, not {value}")
    return numbers


def _as_vllm_samples(
    name: str, data: bytes, numbers: _Numbers, job: Job, repairs: list[Repair]
) -> Loaded:
    plan = partial(_sample, name, numbers, job.options)
    if job.options.sample_by == "time":
        plan = partial(planned_by_time, plan)
    with VideoFile(data, job) as file:
        timeline, size = file.inspect(no_frames)
        repairs += file.repairs(known_damage(timeline, job.options))
        indices = plan(timeline).indices
        _charge(len(indices), size)
        read = partial(file.load, plan, lambda frames, size: _PackedCanvas(frames, size, job))
        clip, made = read_by_index(file, (name, indices), job, read)
    repairs += made
    total, fps = clip.metadata["total_num_frames"], clip.metadata["fps"]
    source = VideoSourceMetadata(total, fps, total / fps)
    metadata = _SAMPLERS[name].create_hf_metadata(source, clip.metadata["frames_indices"], name)
    return clip.frames.permute(0, 2, 3, 1).numpy(), metadata


def _sample(name: str, numbers: _Numbers, options: Options, timeline: Timeline) -> Selection:
    total = len(timeline)
    if total < _FEWEST_FRAMES:
        detail = f"{_FEWEST_FRAMES} frames are needed and there is {total}, so it repeats"
        selection = by_index(timeline, [0] * _FEWEST_FRAMES, options)
        return replace(selection, notes=(*selection.notes, Note("frames_repeated", detail)))
    source = VideoSourceMetadata(total, timeline.fps, total / timeline.fps)
    target = VideoTargetMetadata(num_frames=-1, fps=numbers.get("fps", 2), max_duration=math.inf)
    bounds = {key: value for key, value in numbers.items() if key != "fps"}
    try:
        indices = _SAMPLERS[name].compute_frames_index_to_sample(source, target, **bounds)
    except ZeroDivisionError as error:
        raise RequestError(f"{numbers} selects none of the video's {total} frames") from error
    return by_index(timeline, indices, options)


class _PackedCanvas(Canvas):
    """A canvas whose memory is in THWC order, like vLLM's own frames, which spares a copy."""

    def __init__(self, frames: int, size: Size, job: Job) -> None:
        super().__init__(frames, size, "uint8", job)
        self.array = self.array.reshape(frames, *size, 3).transpose(0, 3, 1, 2)

    def take(self, slots: list[int], pixels: Pixels) -> None:
        planes = pixels.transpose(2, 0, 1)
        if planes.shape != self.array.shape[1:]:  # the video has changed its size
            planes = np.empty(self.array.shape[1:], np.uint8)
            frame_resizer(self._options).resize_into(pixels, planes)
        for slot in slots:
            self.array[slot] = planes


# safe_as_trained: the frames, sizes and times of prepare_inputs.


def _part(num_frames: object, keywords: Mapping[str, object]) -> tuple[int, dict[str, Any]]:
    if num_frames not in _UNSET_NUM_FRAMES:
        raise RequestError(f"{AS_TRAINED} takes nframes, as a part does, and not num_frames")
    part = _numbers(AS_TRAINED, keywords, ("image_patch_size", *_PART_KEYS))
    patch_size = part.pop("image_patch_size", None)
    if not isinstance(patch_size, int):
        raise RequestError(
            f"{AS_TRAINED} needs image_patch_size: 16 for Qwen3-VL, 14 for Qwen2-VL and Qwen2.5-VL"
        )
    return patch_size, checked(part, "video")


def _as_trained(loader: Loader, part: dict[str, Any], job: Job, repairs: list[Repair]) -> Loaded:
    handler = loader.handler_for(Item("video", part))
    shape, _ = handler.measure(job, "least")
    _charge(shape.frames or 0, shape.size)
    clip, made = handler.load(job)
    assert isinstance(clip, Clip)
    repairs += made
    total: float = clip.metadata["total_num_frames"]
    if not clip.evenly_timed:
        # Qwen2.5-VL's processor works the sampling rate out from this, and a range of a
        # variable-rate video has another rate than the whole.
        total = len(clip.frames) * clip.metadata["fps"] / clip.sample_fps
    return clip.frames.permute(0, 2, 3, 1).as_subclass(SizedFrames), {
        "total_num_frames": total,
        "fps": clip.metadata["fps"],
        "duration": total / clip.metadata["fps"],
        "frames_indices": clip.timed_indices,
        "do_sample_frames": False,
    }


class SizedFrames(torch.Tensor):
    """Frames at their final size, which raise if the processor resizes them again.

    A loader can neither see nor set the processor's keywords, and a second resize would silently
    undo its work. torch shows a subclass each function that is applied to it, and hands the class
    on to the result. That ends when the processor cuts the frames into patches, so the model gets
    a plain tensor.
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
