"""The names, constants and return shapes of ``qwen_vl_utils.vision_process`` 0.0.14.

These are the package's only mutable globals. Frameworks set the constants and replace the
functions, so each call looks them up anew and hands a frozen copy down.
"""

from __future__ import annotations

import functools
import inspect
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from PIL import Image

from qwen_vl_safe._image.colour import to_rgb as to_rgb
from qwen_vl_safe._loader import patched
from qwen_vl_safe._loader.handlers import Item, items_in
from qwen_vl_safe._loader.making import (
    current_rules,
    make_loader,
    replacement_for,
    require_positive,
    unforced_reader,
)
from qwen_vl_safe._pickling import public
from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.geometry import ceil_by_factor as ceil_by_factor
from qwen_vl_safe._request.geometry import floor_by_factor as floor_by_factor
from qwen_vl_safe._request.geometry import round_by_factor as round_by_factor
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe._request.parts import kind_of, vision_parts
from qwen_vl_safe._request.requests import VideoFileRequest, parse, parse_count, parse_time_range
from qwen_vl_safe._runtime.signals import keeping_interrupts
from qwen_vl_safe._video.backends import is_installed
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe._video.metadata import VideoKwargs
from qwen_vl_safe.errors import InvalidElementError
from qwen_vl_safe.options import BACKEND_NAMES, Options
from qwen_vl_safe.repairs import OnRepair

MAX_RATIO = 200
SPATIAL_MERGE_SIZE = 2
IMAGE_MIN_TOKEN_NUM = 4
IMAGE_MAX_TOKEN_NUM = 16384
VIDEO_MIN_TOKEN_NUM = 128
VIDEO_MAX_TOKEN_NUM = 768
FPS = 2.0
FRAME_FACTOR = 2
FPS_MIN_FRAMES = 4
FPS_MAX_FRAMES = 768
MAX_NUM_WORKERS_FETCH_VIDEO = 8
MODEL_SEQ_LEN = int(float(os.environ.get("MODEL_SEQ_LEN") or 128000))
FORCE_QWENVL_VIDEO_READER = os.environ.get("FORCE_QWENVL_VIDEO_READER") or None

# The constants of 0.0.11. A limit in pixels that has been changed takes the place of its limit in
# tokens above, unless that has been changed too. As in 0.0.11, setting IMAGE_FACTOR does nothing.
IMAGE_FACTOR = 28
MIN_PIXELS = IMAGE_MIN_TOKEN_NUM * IMAGE_FACTOR**2
MAX_PIXELS = IMAGE_MAX_TOKEN_NUM * IMAGE_FACTOR**2
VIDEO_MIN_PIXELS = VIDEO_MIN_TOKEN_NUM * IMAGE_FACTOR**2
VIDEO_MAX_PIXELS = VIDEO_MAX_TOKEN_NUM * IMAGE_FACTOR**2
VIDEO_TOTAL_PIXELS = int(128000 * IMAGE_FACTOR**2 * 0.9)

_SUCCESSORS = {
    "MIN_PIXELS": "IMAGE_MIN_TOKEN_NUM",
    "MAX_PIXELS": "IMAGE_MAX_TOKEN_NUM",
    "VIDEO_MIN_PIXELS": "VIDEO_MIN_TOKEN_NUM",
    "VIDEO_MAX_PIXELS": "VIDEO_MAX_TOKEN_NUM",
    "VIDEO_TOTAL_PIXELS": "MODEL_SEQ_LEN",
}
_DEFAULTS = {name: globals()[name] for pair in _SUCCESSORS.items() for name in pair}

logger = logging.getLogger(__name__)


@public
def smart_resize(
    height: int,
    width: int,
    factor: int = 28,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
) -> tuple[int, int]:
    """Height and width as multiples of ``factor``, with an area inside the pixel budget.

    Args:
        height: The source's height.
        width: The source's width.
        factor: The patch size times the merge size.
        min_pixels: The least area. None means ``IMAGE_MIN_TOKEN_NUM`` tokens.
        max_pixels: The greatest area. None means ``IMAGE_MAX_TOKEN_NUM`` tokens.

    Raises:
        LimitError: The aspect ratio is above ``MAX_RATIO``.
        RequestError: A size is not above 0, or ``min_pixels`` is above ``max_pixels``.
    """
    fitted = geometry.fit_to_grid(current_rules(), height, width, factor, min_pixels, max_pixels)
    return fitted.height, fitted.width


@public
def smart_nframes(ele: Mapping[str, Any], total_frames: int, video_fps: float) -> int:
    """How many frames the element takes. Frames repeat if that is above ``total_frames``.

    Args:
        ele: A video part, with ``nframes``, or with ``fps``, ``min_frames`` and ``max_frames``.
        total_frames: How many frames there are to sample from.
        video_fps: Their rate.

    Raises:
        InvalidElementError: The part has both ``fps`` and ``nframes``, or asks for too few frames.
        RequestError: ``total_frames`` or ``video_fps`` is not above 0.
    """
    require_positive(total_frames=total_frames, video_fps=video_fps)
    return geometry.frame_count(current_rules(), parse_count(ele), total_frames, video_fps)


@public
def calculate_video_frame_range(
    ele: Mapping[str, Any], total_frames: int, video_fps: float
) -> tuple[int, int, int]:
    """The first frame, last frame and number of frames from ``video_start`` to ``video_end``.

    Args:
        ele: A video part. The end of its range is inclusive.
        total_frames: How many frames the video has.
        video_fps: Their rate.

    Raises:
        EmptyVideoError: The range holds no frame.
        RequestError: ``total_frames`` or ``video_fps`` is not above 0.
    """
    require_positive(total_frames=total_frames, video_fps=video_fps)
    first, last = geometry.frame_range(parse_time_range(ele), total_frames, video_fps)
    return first, last, last - first + 1


@public
def extract_vision_info(conversations: Any) -> list[dict[str, Any]]:
    """The image and video parts of one conversation, or of a list of them, in order.

    Args:
        conversations: A list of messages, or a list of such lists.

    Raises:
        InvalidElementError: A conversation or a message has the wrong type.
        RequestError: ``conversations`` is not a list.
    """
    return [part for _, part in vision_parts(conversations)]


@public
def fetch_image(
    ele: Mapping[str, Any],
    image_patch_size: int = 14,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
    size_factor: int | None = None,
) -> Image.Image:
    """Load one image part as an RGB image whose sides suit the model.

    Args:
        ele: The part, such as ``{"image": "photo.jpg", "max_pixels": 1_000_000}``.
        image_patch_size: 16 for Qwen3-VL; 14 for Qwen2-VL and Qwen2.5-VL.
        options: How to load. None takes them from the environment.
        on_repair: Called with each repair.
        size_factor: For older callers: what the sides are multiples of.

    Raises:
        MediaError: The part is malformed, or its media is missing, unreadable or past a limit.
        BackendUnavailableError: A library that the source needs is not installed.
        RequestError: An argument is wrong.
    """
    loader = make_loader(image_patch_size, options, on_repair, size_factor, can_drop=False)
    image = loader.load([Item("image", ele)])[0].value
    assert isinstance(image, Image.Image)
    return image


@public
def fetch_video(
    ele: Mapping[str, Any],
    image_patch_size: int = 14,
    return_video_sample_fps: bool = False,
    return_video_metadata: bool = False,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
    image_factor: int | None = None,
) -> Any:
    """Load one video part, a file or a list of frames, as a TCHW tensor.

    Args:
        ele: The part, such as ``{"video": "clip.mp4", "fps": 1}``.
        image_patch_size: 16 for Qwen3-VL; 14 for Qwen2-VL and Qwen2.5-VL.
        return_video_sample_fps: Pair the result with the rate of the sampled frames.
        return_video_metadata: Give ``(tensor, metadata)`` in place of the tensor.
        options: How to load. None takes them from the environment.
        on_repair: Called with each repair.
        image_factor: For older callers: what the sides are multiples of.

    Raises:
        MediaError: The part is malformed, or its media is missing, unreadable or past a limit.
        BackendUnavailableError: A library that the source needs is not installed.
        RequestError: An argument is wrong.
    """
    loader = make_loader(image_patch_size, options, on_repair, image_factor, can_drop=False)
    loaded = loader.load([Item("video", ele)])
    clip = loaded[0].value
    assert isinstance(clip, Clip)
    video, sample_fps = _video_and_rate(clip, return_video_metadata)
    return (video, sample_fps) if return_video_sample_fps else video


@public
def process_vision_info(
    conversations: Any,
    return_video_kwargs: bool = False,
    return_video_metadata: bool = False,
    image_patch_size: int = 14,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
) -> tuple[Any, ...]:
    """Load every image and video: ``(images, videos)``, each a list or None.

    Args:
        conversations: A list of messages, or a list of such lists.
        return_video_kwargs: Add a third value, the keywords for the processor.
        return_video_metadata: Give each video as ``(tensor, metadata)``.
        image_patch_size: 16 for Qwen3-VL; 14 for Qwen2-VL and Qwen2.5-VL.
        options: How to load. None takes them from the environment.
        on_repair: Called with each repair.

    Raises:
        MediaError: A part is malformed, or its media is missing, unreadable or past a limit.
        BackendUnavailableError: A library that the source needs is not installed.
        RequestError: An argument is wrong.
    """
    loader = make_loader(image_patch_size, options, on_repair, can_drop=False)
    fetchers = _replaced_fetchers(image_patch_size, return_video_metadata, options, on_repair)
    loader = replace(loader, replaced=replace(loader.replaced, fetchers=fetchers))
    loaded = loader.load(_items(conversations))
    images = [each.value for each in loaded if each.item.kind == "image"]
    pairs = [
        _video_and_rate(each.value, return_video_metadata)
        for each in loaded
        if each.item.kind == "video"
    ]
    videos, rates = [video for video, _ in pairs], [rate for _, rate in pairs]
    if not return_video_kwargs:
        return images or None, videos or None
    video_kwargs = VideoKwargs(do_sample_frames=False)
    if not return_video_metadata:
        video_kwargs["fps"] = rates
    return images or None, videos or None, video_kwargs


def _read_video(ele: Mapping[str, Any]) -> Any:
    """The sampled frames at source size, their metadata and their rate, by the usual chain."""
    with keeping_interrupts(), make_loader().single(Item("video", ele)) as (job, repairs):
        request = parse(ele, "video")
        if not isinstance(request, VideoFileRequest):
            raise InvalidElementError("a video reader takes a file, not a list of frames")
        result, made = patched.read_for(request, job)
        repairs += made
    return result


_read_video_decord = _read_video_torchvision = _read_video_torchcodec = _read_video

VIDEO_READER_BACKENDS: dict[str, Callable[..., Any]] = dict.fromkeys(BACKEND_NAMES, _read_video)


@public
def is_decord_available() -> bool:
    """Whether decord is installed."""
    return is_installed("decord")


@public
def is_torchcodec_available() -> bool:
    """Whether torchcodec is installed. It may still lack FFmpeg."""
    return is_installed("torchcodec")


@public
@functools.lru_cache(maxsize=1)
def get_video_reader_backend() -> str:
    """The entry of ``VIDEO_READER_BACKENDS`` that upstream would call. It counts if replaced."""
    return FORCE_QWENVL_VIDEO_READER or unforced_reader()


_ORIGINALS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        smart_resize,
        smart_nframes,
        calculate_video_frame_range,
        to_rgb,
        extract_vision_info,
        fetch_image,
        fetch_video,
        process_vision_info,
    )
}


def _replaced_fetchers(
    patch_size: int, with_metadata: bool, options: Options | None, on_repair: OnRepair | None
) -> dict[Kind, patched.Fetcher]:
    fetchers: dict[Kind, patched.Fetcher] = {}
    upstreams_keywords: dict[Kind, dict[str, bool]] = {
        "image": {},
        "video": {"return_video_sample_fps": True, "return_video_metadata": with_metadata},
    }
    for kind, keywords in upstreams_keywords.items():
        if (fetch := replacement_for(f"fetch_{kind}")) is not None:
            ours = _accepted_by(fetch, options=options, on_repair=on_repair)
            fetchers[kind] = functools.partial(
                fetch, image_patch_size=patch_size, **keywords, **ours
            )
    return fetchers


def _items(conversations: Any) -> list[Item]:
    extract = replacement_for("extract_vision_info")
    if extract is None:
        return items_in(conversations)
    return [Item(kind_of(part) or "image", part) for part in extract(conversations)]


def _video_and_rate(clip: Any, with_metadata: bool) -> tuple[Any, float]:
    if not isinstance(clip, Clip):  # a replaced fetch_video has returned the pair itself
        video, sample_fps = clip
        return video, sample_fps
    return ((clip.frames, clip.metadata) if with_metadata else clip.frames), clip.sample_fps


def _accepted_by(function: Callable[..., Any], **keywords: Any) -> dict[str, Any]:
    """The keywords that are set and that the function takes.

    The rest reach our own code through the open item.
    """
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {k: v for k, v in keywords.items() if v is not None and (takes_any or k in parameters)}
