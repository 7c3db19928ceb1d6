"""A reader that the host program has put in ``VIDEO_READER_BACKENDS``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from qwen_vl_safe.elements import Request
from qwen_vl_safe.errors import (
    DecodeError,
    EmptyVideoError,
    MediaNotFoundError,
    RequestError,
    VisionError,
    summary_of,
)
from qwen_vl_safe.geometry import Size
from qwen_vl_safe.job import Job
from qwen_vl_safe.resampling.kernel import interpolate
from qwen_vl_safe.sources.resolve import unwrap
from qwen_vl_safe.threads import map_in_threads, serial_torch
from qwen_vl_safe.video.clip import Canvas, Clip, video_target

CustomReader = Callable[[dict[str, Any]], Any]


def load_with(reader: CustomReader, request: Request, job: Job) -> Clip:
    video, metadata, sample_fps = _unpack(_call(reader, request), request, job)
    size = video_target(request.element, Size(*video.shape[2:]), len(video), job)
    if video.dtype == torch.uint8:
        canvas, frames = Canvas(len(video), size, job.options.dtype, job), video.permute(0, 2, 3, 1)
        map_in_threads(
            lambda n: canvas.paint([n], frames[n].numpy()), range(len(video)), job.threads
        )
        resized = canvas.tensor()
    else:
        with serial_torch():
            resized = interpolate(video.float(), size)
        if job.options.dtype == "uint8":
            resized = resized.clamp(0, 255).round().byte()
    seconds = [index / metadata["fps"] for index in metadata["frames_indices"]]
    return Clip(resized, metadata, sample_fps, seconds)


def _call(reader: CustomReader, request: Request) -> Any:
    try:
        return reader({**request.element, "video": unwrap(request.source)})
    except VisionError:
        raise
    except FileNotFoundError as error:
        raise MediaNotFoundError("no such file") from error
    except (OSError, RuntimeError, ValueError) as error:  # how decoders report a bad file
        raise DecodeError(f"the replaced video reader failed ({summary_of(error)})") from error


def _unpack(result: Any, request: Request, job: Job) -> tuple[torch.Tensor, dict[str, Any], float]:
    """Over upstream's releases a reader has returned frames, then a rate too, then metadata too."""
    frames, *extras = result if isinstance(result, tuple) else (result,)
    if (
        not isinstance(frames, (torch.Tensor, np.ndarray))
        or frames.ndim != 4
        or frames.shape[1] != 3
    ):
        raise RequestError("a video reader must return RGB frames as a TCHW tensor")
    if not len(frames):
        raise EmptyVideoError("the replaced video reader returned no frames")
    rates = [extra for extra in extras if extra is not None and not isinstance(extra, Mapping)]
    sample_fps = float(rates[0] if rates else request.element.get("fps", job.rules.fps))
    metadata: dict[str, Any] = {
        "fps": sample_fps,
        "frames_indices": range(len(frames)),
        "total_num_frames": len(frames),
        **next((extra for extra in extras if isinstance(extra, Mapping)), {}),
    }
    metadata["frames_indices"] = np.asarray(metadata["frames_indices"]).tolist()
    metadata["fps"] = float(metadata["fps"] or sample_fps)
    return torch.as_tensor(frames).detach().cpu(), metadata, sample_fps
