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
from typing import Any, TypeGuard

import numpy as np
from vllm import envs
from vllm.multimodal.video import Qwen2VLVideoBackend, Qwen3VLVideoBackend
from vllm.multimodal.video_decoders import (
    VideoSourceMetadata,
    VideoTargetMetadata,
    charge_sampled_frames,
    check_frame_pixel_limit,
)

from qwen_vl_safe._frameworks.vllm.frames import (
    RatedFrames,
    SizedFrames,
    let_omni_models_read_the_rate,
)
from qwen_vl_safe._frameworks.vllm.names import (
    AS_TRAINED,
    QWEN2,
    QWEN3,
    JpegFrames,
    refuse_num_frames,
)
from qwen_vl_safe._image.resize import frame_resizer
from qwen_vl_safe._inputs.sizing import checked
from qwen_vl_safe._loader.cache.lookup import read_by_index
from qwen_vl_safe._loader.handlers import Item
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._request.parts import frames_in
from qwen_vl_safe._request.requests import Sampling, Sizing
from qwen_vl_safe._video.clip import Canvas, Clip, Timing
from qwen_vl_safe._video.files import VideoFile, no_frames
from qwen_vl_safe._video.sampling import Selection, by_index, known_damage, with_true_times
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
_PART_KEYS = (
    *(each.name for each in (*fields(Sizing), *fields(Sampling))),
    "sample_fps",
    "raw_fps",
)
_ORIGIN_KEYS = ("frames_indices", "total_num_frames", "duration", "do_sample_frames")  # of a list
_MOST_FRAMES = 768  # of vLLM's Qwen loaders, whatever a request asks for
_FEWEST_FRAMES = 2  # of Qwen's processors
_LARGEST_NUMBER = 1e15
_PIXEL_LIMIT = "VLLM_MAX_IMAGE_PIXELS"


def load(name: str, data: bytes, num_frames: object, keywords: Mapping[str, object]) -> Loaded:
    let_omni_models_read_the_rate()
    options = Options(dtype="uint8")
    # As an option, vLLM's limit also reaches the decoder, and so a video that changes its size.
    if is_vllms_limit := 0 < envs.VLLM_MAX_IMAGE_PIXELS <= options.max_source_pixels:
        options = replace(options, max_source_pixels=envs.VLLM_MAX_IMAGE_PIXELS)
    read: _Read
    if name == AS_TRAINED:
        refuse_num_frames(num_frames)
        loader, read = _reader_as_trained(data, keywords, options)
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
    plan = partial(with_true_times, partial(_sample, name, numbers, job.options), job.options)
    with VideoFile(data, job) as file:
        timeline, size = file.inspect(no_frames)
        repairs += file.repairs(known_damage(timeline, job.options))
        chosen = plan(timeline)
        _charge(len(chosen.indices), size)
        read = partial(file.load, plan, lambda frames, size: _PackedCanvas(frames, size, job))
        clip, made = read_by_index(file, (name, chosen.indices, chosen.labels), job, read)
    repairs += made
    total, fps = clip.metadata["total_num_frames"], clip.metadata["fps"]
    source = VideoSourceMetadata(total, fps, total / fps)
    metadata = _SAMPLERS[name].create_hf_metadata(source, clip.metadata["frames_indices"], name)
    frames = clip.frames.permute(0, 2, 3, 1).numpy().view(RatedFrames)
    frames.sample_fps = len(frames) / source.duration
    return frames, metadata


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


def _part(keywords: Mapping[str, object]) -> tuple[int, dict[str, Any]]:
    part = _numbers(AS_TRAINED, keywords, ("image_patch_size", *_PART_KEYS))
    patch_size = part.pop("image_patch_size", None)
    if not isinstance(patch_size, int):
        raise RequestError(
            f"{AS_TRAINED} needs image_patch_size: 16 for Qwen3-VL, 14 for Qwen2-VL and Qwen2.5-VL"
        )
    return patch_size, checked(part, "video")


def _reader_as_trained(
    data: bytes, keywords: Mapping[str, object], options: Options
) -> tuple[Loader, _Read]:
    is_list = isinstance(data, JpegFrames)
    origin = {key: keywords[key] for key in _ORIGIN_KEYS if is_list and key in keywords}
    patch_size, part = _part({key: keywords[key] for key in keywords if key not in origin})
    part["video"] = data
    if is_list:
        part["video"] = frames_in(f"data:video/jpeg;base64,{data.decode()}")
        if part.get("fps", 0) > 0:  # to vLLM's clients, it is a list's own rate
            part.setdefault("sample_fps", part["fps"])
    loader = make_loader(patch_size, options)
    return loader, partial(_as_trained, loader, part, origin)


def _as_trained(
    loader: Loader,
    part: dict[str, Any],
    origin: Mapping[str, object],
    job: Job,
    repairs: list[Repair],
) -> Loaded:
    handler = loader.handler_for(Item("video", part))
    shape, _ = handler.measure(job, "least")
    _charge(shape.frames or 0, shape.size)
    clip, made = handler.load(job)
    assert isinstance(clip, Clip)
    repairs += made
    timing = _timed_by_client(clip, len(part["video"]), origin) if origin else clip
    fps = timing.metadata["fps"]
    total: float = timing.metadata["total_num_frames"]
    if not timing.evenly_timed:
        # Qwen2.5-VL's processor works the sampling rate out from this, and a range of a
        # variable-rate video has another rate than the whole.
        total = len(clip.frames) * fps / timing.sample_fps
    frames = clip.frames.permute(0, 2, 3, 1).as_subclass(SizedFrames)
    frames.sample_fps = timing.sample_fps
    frames.is_excerpt = "video_start" in part or "video_end" in part
    return frames, {
        "total_num_frames": total,
        "fps": fps,
        "duration": total / fps,
        "frames_indices": timing.timed_indices,
        "do_sample_frames": False,
    }


def _timed_by_client(clip: Clip, sent: int, origin: Mapping[str, object]) -> Timing:
    """A client of vLLM may say where in a video the frames of its list come from."""
    if origin.get("do_sample_frames"):
        raise RequestError(f"{AS_TRAINED} takes every frame of a list; leave do_sample_frames out")
    indices = origin.get("frames_indices") or list(range(sent))
    if not (isinstance(indices, list) and len(indices) == sent and all(map(_is_count, indices))):
        raise RequestError(f"frames_indices must be {sent} whole numbers, one for each frame")
    total = origin.get("total_num_frames") or max(sent, max(indices) + 1)
    if not (_is_count(total) and total >= sent):
        raise RequestError(f"total_num_frames must be a whole number, {sent} or more")
    metadata = clip.metadata.copy()
    metadata["frames_indices"] = indices + indices[-1:] * (len(clip.frames) - sent)
    metadata["total_num_frames"] = total
    return Timing.from_metadata(metadata, len(clip.frames) / total * metadata["fps"])


def _is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and 0 <= value <= _LARGEST_NUMBER
