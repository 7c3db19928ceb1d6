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
from dataclasses import fields
from numbers import Real
from typing import Any

import torch
from PIL import Image

from qwen_vl_safe import elements, geometry, scope
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.geometry import Rules
from qwen_vl_safe.geometry import ceil_by_factor as ceil_by_factor
from qwen_vl_safe.geometry import floor_by_factor as floor_by_factor
from qwen_vl_safe.geometry import round_by_factor as round_by_factor
from qwen_vl_safe.images.colour import to_rgb as to_rgb
from qwen_vl_safe.job import Job
from qwen_vl_safe.loader import Item, Loader, items_in, neutral
from qwen_vl_safe.options import BACKEND_NAMES, DefaultBackends, Options
from qwen_vl_safe.repairs import Repair
from qwen_vl_safe.scope import OnRepair
from qwen_vl_safe.video import files
from qwen_vl_safe.video.backends.registry import is_installed
from qwen_vl_safe.video.clip import Clip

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

# Older callers import these. As in 0.0.14, which lacks them, setting one changes nothing.
IMAGE_FACTOR = 28
MIN_PIXELS = IMAGE_MIN_TOKEN_NUM * IMAGE_FACTOR**2
MAX_PIXELS = IMAGE_MAX_TOKEN_NUM * IMAGE_FACTOR**2
VIDEO_MIN_PIXELS = VIDEO_MIN_TOKEN_NUM * IMAGE_FACTOR**2
VIDEO_MAX_PIXELS = VIDEO_MAX_TOKEN_NUM * IMAGE_FACTOR**2
VIDEO_TOTAL_PIXELS = int(128000 * IMAGE_FACTOR**2 * 0.9)

logger = logging.getLogger(__name__)


def smart_resize(
    height: int,
    width: int,
    factor: int = 28,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
) -> tuple[int, int]:
    """Height and width as multiples of ``factor``, with an area inside the pixel budget."""
    fitted = geometry.fit_to_grid(_rules(), height, width, factor, min_pixels, max_pixels)
    return fitted.height, fitted.width


def smart_nframes(ele: Mapping[str, Any], total_frames: int, video_fps: float) -> int:
    """How many frames the element takes. Frames repeat if that is above ``total_frames``."""
    _require_positive(total_frames=total_frames, video_fps=video_fps)
    return geometry.frame_count(
        _rules(), elements.settings_in(ele, "video"), total_frames, video_fps
    )


def calculate_video_frame_range(
    ele: Mapping[str, Any], total_frames: int, video_fps: float
) -> tuple[int, int, int]:
    """The first frame, last frame and number of frames from ``video_start`` to ``video_end``."""
    _require_positive(total_frames=total_frames, video_fps=video_fps)
    first, last = geometry.frame_range(elements.settings_in(ele, "video"), total_frames, video_fps)
    return first, last, last - first + 1


def extract_vision_info(conversations: Any) -> list[dict[str, Any]]:
    """The image and video parts of one conversation, or of a list of them, in order."""
    return [part for _, part in elements.vision_parts(conversations)]


def fetch_image(
    ele: Mapping[str, Any],
    image_patch_size: int = 14,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
    size_factor: int | None = None,
) -> Image.Image:
    """Load one image part as an RGB image whose sides suit the model."""
    loader = _loader(image_patch_size, options, on_repair, size_factor)
    loader.refuse_dropping()
    image = loader.run_one(Item("image", ele), loader.load, neutral)
    assert isinstance(image, Image.Image)
    return image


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
    """Load one video part as a TCHW tensor.

    ``return_video_metadata`` makes that ``(tensor, metadata)``, and ``return_video_sample_fps``
    pairs either result with the rate of the sampled frames.
    """
    loader = _loader(image_patch_size, options, on_repair, image_factor)
    loader.refuse_dropping()
    clip = loader.run_one(Item("video", ele), loader.load, neutral)
    assert isinstance(clip, Clip)
    video, sample_fps = _video_and_rate(clip, return_video_metadata)
    return (video, sample_fps) if return_video_sample_fps else video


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

    ``return_video_kwargs`` adds a third value, the keywords for the processor.
    """
    loader = _loader(image_patch_size, options, on_repair)
    loader.refuse_dropping()
    fetchers = {"image": _replaced("fetch_image"), "video": _replaced("fetch_video")}

    def work(item: Item, job: Job) -> tuple[Any, list[Repair]]:
        if (fetch := fetchers[item.kind]) is None:
            return loader.load(item, job)
        keywords = _accepted_by(fetch, options=options, on_repair=on_repair)
        if item.kind == "video":
            keywords.update(
                return_video_sample_fps=True, return_video_metadata=return_video_metadata
            )
        return fetch(item.part, image_patch_size=image_patch_size, **keywords), []

    # Nothing says that a replacement is safe on threads.
    loaded = loader.run(_items(conversations), work, neutral, not any(fetchers.values()))
    images = [each.value for each in loaded if each.item.kind == "image"]
    pairs = [
        _video_and_rate(each.value, return_video_metadata)
        if isinstance(each.value, Clip)
        else each.value
        for each in loaded
        if each.item.kind == "video"
    ]
    videos, rates = map(list, zip(*pairs, strict=True)) if pairs else ([], [])
    if not return_video_kwargs:
        return images or None, videos or None
    video_kwargs = {"do_sample_frames": False, **({} if return_video_metadata else {"fps": rates})}
    return images or None, videos or None, video_kwargs


def _read_video(ele: Mapping[str, Any]) -> tuple[torch.Tensor, dict[str, Any], float]:
    """The sampled frames at source size, their metadata and their rate, by the usual chain."""
    clip = _loader().run_one(
        Item("video", ele),
        lambda item, job: files.load_at_source_size(elements.parse(item.part, "video"), job),
    )
    return clip.frames, clip.metadata, clip.sample_fps


_read_video_decord = _read_video_torchvision = _read_video_torchcodec = _read_video

VIDEO_READER_BACKENDS: dict[str, Callable[..., Any]] = dict.fromkeys(BACKEND_NAMES, _read_video)


def is_decord_available() -> bool:
    return is_installed("decord")


def is_torchcodec_available() -> bool:
    return is_installed("torchcodec")


@functools.lru_cache(maxsize=1)
def get_video_reader_backend() -> str:
    """The entry of ``VIDEO_READER_BACKENDS`` that upstream would call. It counts if replaced."""
    return FORCE_QWENVL_VIDEO_READER or _unforced_reader()


def _unforced_reader() -> str:
    if is_torchcodec_available():
        return "torchcodec"
    return "decord" if is_decord_available() else "torchvision"


_OURS: dict[str, Any] = {
    function.__name__: function
    for function in (
        smart_resize,
        smart_nframes,
        extract_vision_info,
        fetch_image,
        fetch_video,
        process_vision_info,
    )
}


def _replaced(name: str) -> Any:
    function = globals()[name]
    return None if function is _OURS[name] else function


def _rules() -> Rules:
    values = {
        field.name: _replaced(field.name) if field.name in _OURS else globals()[field.name.upper()]
        for field in fields(Rules)
    }
    return Rules(**values)


def _loader(
    image_patch_size: int = 14,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
    factor: int | None = None,
) -> Loader:
    if options is None:
        outer = scope.current().item
        options = Options() if outer is None else outer.job.options
    if not isinstance(options, Options):
        raise RequestError(f"options must be an Options, not {type(options).__name__}")
    if on_repair is not None and not callable(on_repair):
        raise RequestError(f"on_repair must be callable, not {type(on_repair).__name__}")
    _require_positive(image_patch_size=image_patch_size)
    factor = int(image_patch_size * SPATIAL_MERGE_SIZE) if factor is None else factor
    _require_positive(factor=factor)
    backends, reader = _route(options)
    return Loader(
        options, _rules(), int(factor), backends, on_repair, reader, _replaced("fetch_image")
    )


def _route(options: Options) -> tuple[tuple[str, ...], Callable[..., Any] | None]:
    """The order of the backends, and the host program's own reader if it has set one."""
    backends, name = tuple(options.backends), get_video_reader_backend()
    forced = FORCE_QWENVL_VIDEO_READER
    if forced and not isinstance(options.backends, DefaultBackends):
        name = _unforced_reader()
    elif forced in BACKEND_NAMES:
        backends = tuple(sorted(backends, key=lambda backend: backend != forced))
    if name not in VIDEO_READER_BACKENDS and name not in BACKEND_NAMES:
        known = sorted({*VIDEO_READER_BACKENDS, *BACKEND_NAMES})
        raise RequestError(f"FORCE_QWENVL_VIDEO_READER must be one of {known}, not {name!r}")
    reader = VIDEO_READER_BACKENDS.get(name, _read_video)
    return backends, None if reader is _read_video else reader


def _items(conversations: Any) -> list[Item]:
    extract = _replaced("extract_vision_info")
    if extract is None:
        return items_in(conversations)
    return [Item(elements.kind_of(part) or "image", part) for part in extract(conversations)]


def _video_and_rate(clip: Clip, with_metadata: bool) -> tuple[Any, float]:
    return ((clip.frames, clip.metadata) if with_metadata else clip.frames), clip.sample_fps


def _accepted_by(function: Callable[..., Any], **keywords: Any) -> dict[str, Any]:
    """Those that are set and that it takes. The rest reach our own code through the scope."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {k: v for k, v in keywords.items() if v is not None and (takes_any or k in parameters)}


def _require_positive(**values: Any) -> None:
    for name, value in values.items():
        if not (isinstance(value, Real) and 0 < float(value) < float("inf")):
            raise RequestError(f"{name} must be a number above 0, not {value!r}")
