"""Loads images and video for vision-language models, as a drop-in for ``qwen_vl_utils``.

The names in ``__all__``, and upstream's names in ``vision_process``, are the public interface.
Names load on first use, so that child processes and the command line need not import torch.
"""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._pickling import register_former_paths as _register_former_paths
from qwen_vl_safe._video.metadata import VideoKwargs, VideoMetadata
from qwen_vl_safe.errors import (
    BackendUnavailableError,
    DecodeError,
    DownloadError,
    EmptyVideoError,
    InvalidElementError,
    LimitError,
    MediaError,
    MediaNotFoundError,
    MediaTimeoutError,
    RequestError,
    TooManyFailuresError,
    VisionError,
)
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import Repair

if TYPE_CHECKING:
    from qwen_vl_safe import vision_process as vision_process
    from qwen_vl_safe._audio_process import fetch_audio, process_audio_info, process_mm_info
    from qwen_vl_safe._check.run import check_dataset
    from qwen_vl_safe._datasets.findings import Finding
    from qwen_vl_safe._frameworks.install import install
    from qwen_vl_safe._inputs.budget import count_vision_tokens
    from qwen_vl_safe._inputs.collator import Collator
    from qwen_vl_safe._inputs.compact import accept_compact
    from qwen_vl_safe._inputs.dataset import ChatDataset
    from qwen_vl_safe._inputs.prepare import prepare_inputs
    from qwen_vl_safe._inputs.vision_inputs import VisionInputs, load_vision
    from qwen_vl_safe._loader.open_video import Frames, Video, fetch_frames, open_video
    from qwen_vl_safe._skipping.dataset import SafeDataset
    from qwen_vl_safe._skipping.stream import safe_map
    from qwen_vl_safe.vision_process import (
        calculate_video_frame_range as calculate_video_frame_range,
    )
    from qwen_vl_safe.vision_process import ceil_by_factor as ceil_by_factor
    from qwen_vl_safe.vision_process import (
        extract_vision_info,
        fetch_image,
        fetch_video,
        process_vision_info,
        smart_resize,
    )
    from qwen_vl_safe.vision_process import floor_by_factor as floor_by_factor
    from qwen_vl_safe.vision_process import get_video_reader_backend as get_video_reader_backend
    from qwen_vl_safe.vision_process import is_decord_available as is_decord_available
    from qwen_vl_safe.vision_process import is_torchcodec_available as is_torchcodec_available
    from qwen_vl_safe.vision_process import round_by_factor as round_by_factor
    from qwen_vl_safe.vision_process import smart_nframes as smart_nframes
    from qwen_vl_safe.vision_process import to_rgb as to_rgb

__version__ = "0.3.0"

__all__ = [
    "BackendUnavailableError",
    "ChatDataset",
    "Collator",
    "DecodeError",
    "DownloadError",
    "EmptyVideoError",
    "Finding",
    "Frames",
    "InvalidElementError",
    "LimitError",
    "MediaError",
    "MediaNotFoundError",
    "MediaTimeoutError",
    "Options",
    "Repair",
    "RequestError",
    "SafeDataset",
    "TooManyFailuresError",
    "Video",
    "VideoKwargs",
    "VideoMetadata",
    "VisionError",
    "VisionInputs",
    "accept_compact",
    "check_dataset",
    "count_vision_tokens",
    "extract_vision_info",
    "fetch_audio",
    "fetch_frames",
    "fetch_image",
    "fetch_video",
    "install",
    "load_vision",
    "open_video",
    "prepare_inputs",
    "process_audio_info",
    "process_mm_info",
    "process_vision_info",
    "safe_map",
    "smart_resize",
]

_HOMES = {
    "fetch_audio": "_audio_process",
    "process_audio_info": "_audio_process",
    "process_mm_info": "_audio_process",
    "install": "_frameworks.install",
    "Finding": "_datasets.findings",
    "check_dataset": "_check.run",
    "ChatDataset": "_inputs.dataset",
    "Collator": "_inputs.collator",
    "accept_compact": "_inputs.compact",
    "Frames": "_loader.open_video",
    "Video": "_loader.open_video",
    "open_video": "_loader.open_video",
    "fetch_frames": "_loader.open_video",
    "prepare_inputs": "_inputs.prepare",
    "SafeDataset": "_skipping.dataset",
    "safe_map": "_skipping.stream",
    "VisionInputs": "_inputs.vision_inputs",
    "count_vision_tokens": "_inputs.budget",
    "load_vision": "_inputs.vision_inputs",
}
_UPSTREAM_HELPERS = (
    "calculate_video_frame_range",
    "ceil_by_factor",
    "floor_by_factor",
    "get_video_reader_backend",
    "is_decord_available",
    "is_torchcodec_available",
    "round_by_factor",
    "smart_nframes",
    "to_rgb",
)


@functools.cache
def _submodule(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def _load_on_first_use(name: str) -> Any:
    if name in _HOMES:
        return getattr(_submodule(_HOMES[name]), name)
    if name in (*__all__, *_UPSTREAM_HELPERS, "vision_process") or name.isupper():
        module = _submodule("vision_process")
        if name == "vision_process":
            return module
        # As upstream's do, these stay the originals when vision_process is patched.
        return module._ORIGINALS.get(name) or getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker would take any name, even a misspelt one, for a real one
    __getattr__ = _load_on_first_use

_register_former_paths()
