"""What type checkers see of ``vision_process``: each flag decides the shape of the result."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, overload

import torch
from PIL import Image

from qwen_vl_safe._image.colour import to_rgb as to_rgb
from qwen_vl_safe._request.geometry import ceil_by_factor as ceil_by_factor
from qwen_vl_safe._request.geometry import floor_by_factor as floor_by_factor
from qwen_vl_safe._request.geometry import round_by_factor as round_by_factor
from qwen_vl_safe._video.metadata import VideoKwargs, VideoMetadata
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import OnRepair

MAX_RATIO: int
SPATIAL_MERGE_SIZE: int
IMAGE_MIN_TOKEN_NUM: int
IMAGE_MAX_TOKEN_NUM: int
VIDEO_MIN_TOKEN_NUM: int
VIDEO_MAX_TOKEN_NUM: int
FPS: float
FRAME_FACTOR: int
FPS_MIN_FRAMES: int
FPS_MAX_FRAMES: int
MAX_NUM_WORKERS_FETCH_VIDEO: int
MODEL_SEQ_LEN: int
FORCE_QWENVL_VIDEO_READER: str | None
IMAGE_FACTOR: int
MIN_PIXELS: int
MAX_PIXELS: int
VIDEO_MIN_PIXELS: int
VIDEO_MAX_PIXELS: int
VIDEO_TOTAL_PIXELS: int
VIDEO_READER_BACKENDS: dict[str, Callable[..., Any]]
logger: logging.Logger

_SUCCESSORS: dict[str, str]
_DEFAULTS: dict[str, int]
_ORIGINALS: dict[str, Callable[..., Any]]
_read_video: Callable[[Mapping[str, Any]], Any]
_read_video_decord = _read_video
_read_video_torchcodec = _read_video
_read_video_torchvision = _read_video

_Images: TypeAlias = list[Image.Image] | None
_WithMetadata: TypeAlias = tuple[torch.Tensor, VideoMetadata]
_AnyVideo: TypeAlias = torch.Tensor | _WithMetadata
_AnyVideos: TypeAlias = list[torch.Tensor] | list[_WithMetadata] | None

def smart_resize(
    height: int,
    width: int,
    factor: int = 28,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
) -> tuple[int, int]: ...
def smart_nframes(ele: Mapping[str, Any], total_frames: int, video_fps: float) -> int: ...
def calculate_video_frame_range(
    ele: Mapping[str, Any], total_frames: int, video_fps: float
) -> tuple[int, int, int]: ...
def extract_vision_info(conversations: Any) -> list[dict[str, Any]]: ...
def fetch_image(
    ele: Mapping[str, Any],
    image_patch_size: int = 14,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
    size_factor: int | None = None,
) -> Image.Image: ...
@overload
def fetch_video(
    ele: Mapping[str, Any],
    image_patch_size: int = ...,
    return_video_sample_fps: Literal[False] = ...,
    return_video_metadata: Literal[False] = ...,
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
    image_factor: int | None = ...,
) -> torch.Tensor: ...
@overload
def fetch_video(
    ele: Mapping[str, Any],
    image_patch_size: int,
    return_video_sample_fps: Literal[True],
    return_video_metadata: Literal[False] = ...,
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
    image_factor: int | None = ...,
) -> tuple[torch.Tensor, float]: ...
@overload
def fetch_video(
    ele: Mapping[str, Any],
    image_patch_size: int = ...,
    *,
    return_video_sample_fps: Literal[True],
    return_video_metadata: Literal[False] = ...,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
    image_factor: int | None = ...,
) -> tuple[torch.Tensor, float]: ...
@overload
def fetch_video(
    ele: Mapping[str, Any],
    image_patch_size: int,
    return_video_sample_fps: Literal[False],
    return_video_metadata: Literal[True],
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
    image_factor: int | None = ...,
) -> _WithMetadata: ...
@overload
def fetch_video(
    ele: Mapping[str, Any],
    image_patch_size: int = ...,
    return_video_sample_fps: Literal[False] = ...,
    *,
    return_video_metadata: Literal[True],
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
    image_factor: int | None = ...,
) -> _WithMetadata: ...
@overload
def fetch_video(
    ele: Mapping[str, Any],
    image_patch_size: int,
    return_video_sample_fps: Literal[True],
    return_video_metadata: Literal[True],
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
    image_factor: int | None = ...,
) -> tuple[_WithMetadata, float]: ...
@overload
def fetch_video(
    ele: Mapping[str, Any],
    image_patch_size: int = ...,
    *,
    return_video_sample_fps: Literal[True],
    return_video_metadata: Literal[True],
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
    image_factor: int | None = ...,
) -> tuple[_WithMetadata, float]: ...
@overload
def fetch_video(
    ele: Mapping[str, Any],
    image_patch_size: int = ...,
    return_video_sample_fps: bool = ...,
    return_video_metadata: bool = ...,
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
    image_factor: int | None = ...,
) -> _AnyVideo | tuple[_AnyVideo, float]: ...
@overload
def process_vision_info(
    conversations: Any,
    return_video_kwargs: Literal[False] = ...,
    return_video_metadata: Literal[False] = ...,
    image_patch_size: int = ...,
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
) -> tuple[_Images, list[torch.Tensor] | None]: ...
@overload
def process_vision_info(
    conversations: Any,
    return_video_kwargs: Literal[True],
    return_video_metadata: Literal[False] = ...,
    image_patch_size: int = ...,
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
) -> tuple[_Images, list[torch.Tensor] | None, VideoKwargs]: ...
@overload
def process_vision_info(
    conversations: Any,
    return_video_kwargs: Literal[False],
    return_video_metadata: Literal[True],
    image_patch_size: int = ...,
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
) -> tuple[_Images, list[_WithMetadata] | None]: ...
@overload
def process_vision_info(
    conversations: Any,
    return_video_kwargs: Literal[False] = ...,
    *,
    return_video_metadata: Literal[True],
    image_patch_size: int = ...,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
) -> tuple[_Images, list[_WithMetadata] | None]: ...
@overload
def process_vision_info(
    conversations: Any,
    return_video_kwargs: Literal[True],
    return_video_metadata: Literal[True],
    image_patch_size: int = ...,
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
) -> tuple[_Images, list[_WithMetadata] | None, VideoKwargs]: ...
@overload
def process_vision_info(
    conversations: Any,
    return_video_kwargs: Literal[True],
    return_video_metadata: bool = ...,
    image_patch_size: int = ...,
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
) -> tuple[_Images, _AnyVideos, VideoKwargs]: ...
@overload
def process_vision_info(
    conversations: Any,
    return_video_kwargs: Literal[False] = ...,
    return_video_metadata: bool = ...,
    image_patch_size: int = ...,
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
) -> tuple[_Images, _AnyVideos]: ...
@overload
def process_vision_info(
    conversations: Any,
    return_video_kwargs: bool = ...,
    return_video_metadata: bool = ...,
    image_patch_size: int = ...,
    *,
    options: Options | None = ...,
    on_repair: OnRepair | None = ...,
) -> tuple[_Images, _AnyVideos] | tuple[_Images, _AnyVideos, VideoKwargs]: ...
def is_decord_available() -> bool: ...
def is_torchcodec_available() -> bool: ...
@functools.lru_cache(maxsize=1)
def get_video_reader_backend() -> str: ...
