"""The kernels in place of transformers' slow steps: decoding to a tensor, and ``pixel_values``.

Left alone, a Qwen-VL processor copies a picture into planes, which torch's resize packs again, and
then copies the result several times on the way to patches. Here pixels stay packed, as decoders
give them, until the patch kernel writes them out.
"""

from __future__ import annotations

import base64
import copy
import functools
import io
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from qwen_vl_safe._formats.jpeg import exif_of
from qwen_vl_safe._frameworks.frame_lists import load_frames
from qwen_vl_safe._frameworks.media import WholeImage
from qwen_vl_safe._frameworks.transformers.repeats import resized_once
from qwen_vl_safe._image import libjpeg, png
from qwen_vl_safe._image.jpeg import Jpeg
from qwen_vl_safe._image.png_rows import read_rows
from qwen_vl_safe._image.twins import original_of
from qwen_vl_safe._inputs.pixel_values import preprocess
from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._kernels.reference import interpolate
from qwen_vl_safe._loader.cache.copies import seal
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import UPRIGHT, Orientation, Pixels, from_exif
from qwen_vl_safe._runtime.trials import result_of_trial
from qwen_vl_safe.errors import summary_of
from qwen_vl_safe.options import Options, default_options

Decoder = Callable[[str], torch.Tensor]  # from a path or base64 text to upright RGB, channels first
# The framework's ``_preprocess(part, media, **settings)``. It takes decoded and sampled tensors,
# and resizes, normalises and cuts them into patches.
TheirStage = Callable[..., Any]

# Settings under which a processor looks at nothing but a tensor's shape.
_SHAPES_ONLY = {"do_convert_rgb": False, "do_rescale": False, "do_normalize": False}

# EXIF's orientation tag in either byte order, unless it holds one number, which says "upright".
_TURNING_TAG = re.compile(rb"\x01\x12(?!\0\x03\0\0\0\x01\0\x01)|\x12\x01(?!\x03\0\x01\0\0\0\x01\0)")
_EXIF_ORIENTATION = re.compile(rb"\x01\x12\0\x03\0\0\0\x01\0(.)|\x12\x01\x03\0\x01\0\0\0(.)\0")

_FILTERS = ("bicubic", "bilinear")  # torch's names
# One that pads a picture to keep its shape might fill the grid with one of these, but not with all.
_TRIAL_SIZES = (Size(301, 275), Size(41, 333), Size(150, 37))
_filters: dict[tuple[type, str], str | None] = {}  # by the processor's class and its setting
_STEP_VALUES = 1 << 16  # stay in the CPU's cache from their conversion to its check

_logger = logging.getLogger("qwen_vl_safe")


def decode_as(their_decoder: Decoder, file: WholeImage) -> torch.Tensor | None:
    """The tensor that the framework's decoder would give.

    It is None for an animation, which the framework loads whole and its processor then refuses.
    """
    if file.jpeg is not None and _decodes_like_pillow(their_decoder):
        tensor = _decode_jpeg(file.jpeg)
        if tensor is not None:
            return tensor
    if file.is_png and _drops_alpha(their_decoder):
        tensor = _decode_png(file)
        if tensor is not None:
            return tensor
    decoded = their_decoder(file.path or _as_text(file.data))
    return decoded if decoded.ndim == 3 else None


def _decode_jpeg(jpeg: Jpeg) -> torch.Tensor | None:
    orientation, stored = _certain_orientation(exif_of(jpeg.data)), jpeg.rgb_size()
    if orientation is None or stored is None:
        return None
    channels = 3 if orientation == UPRIGHT else 4  # the former is the framework's own layout
    pixels = np.empty((*orientation.size(stored), channels), np.uint8)
    return _as_tensor(pixels) if jpeg.decode_into(pixels, orientation) else None


def _decode_png(file: WholeImage) -> torch.Tensor | None:
    """Only what every decoder reads alike: plain 8-bit values, and no turn."""
    try:
        header = file.header()
    except (ValueError, UnidentifiedImageError):  # Pillow is stricter about metadata
        return None
    # Of several blocks, decoders differ in which they take.
    blocks = sum(chunk.kind == b"eXIf" for chunk in png.chunks_of(file.data))
    if blocks > 1 or "Raw profile type exif" in header.info:
        return None
    block = header.info.get("exif", b"")
    if not isinstance(block, bytes) or _certain_orientation(block) != UPRIGHT:
        return None
    rows = read_rows(header, file.data, only_plain=True)
    if rows is None:
        return None
    pixels = rows.pixels()
    if header.mode == "L":
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy())
    return _as_tensor(np.ascontiguousarray(pixels))


def _certain_orientation(block: bytes) -> Orientation | None:
    """What an EXIF block says, or None if the framework's reader might see another orientation."""
    if not _TURNING_TAG.search(block):
        return UPRIGHT
    entry = _EXIF_ORIENTATION.search(block)
    if entry is None or not block.startswith((b"Exif\0\0II*\0", b"Exif\0\0MM\0*")):
        return None
    (exif := Image.Exif()).load(block)
    tag = ord(entry[1] or entry[2])
    return from_exif(tag) if exif.get(ExifTags.Base.Orientation) == tag else None


def _as_tensor(pixels: Pixels) -> torch.Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1)[:3]


@functools.cache
def _decodes_like_pillow(decoder: Decoder) -> bool:
    return libjpeg.decodes_like_pillow(
        lambda data: decoder(_as_text(data)).permute(1, 2, 0).numpy()
    )


@functools.cache
def _drops_alpha(decoder: Decoder) -> bool:
    """Whether it gives a PNG's colours as they are stored, however clear they are."""
    noise = np.random.default_rng(0).integers(0, 256, (16, 16, 4), np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).save(file, "PNG")
    return torch.equal(decoder(_as_text(file.getvalue())), _as_tensor(noise))


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def stacked_frames(video_processor: Any, frames: Sequence[object]) -> torch.Tensor:
    """A list of frames' sources as the TCHW tensor that the framework would make of it."""
    from torchvision.transforms.functional import pil_to_tensor

    as_tensor = getattr(video_processor, "process_image", pil_to_tensor)  # 4.57 has none
    loaded = load_frames(frames, video_processor.fetch_images, one_size=True)
    return torch.stack([as_tensor(frame) for frame in loaded])


def takes_kernels(part: object) -> bool:
    return (
        type(part).__module__.startswith("transformers.")  # a user's subclass may do anything
        and hasattr(part, "rescale_and_normalize")  # the others work without torch
        and default_options().kernels
        and not why_unavailable()
    )


def with_short_cuts(part: Any) -> Any:
    """A twin of an image processor, for one call, whose slow steps go by way of the kernels.

    It is None unless the processor cuts pictures into a grid of patches. Self-tests then find out
    how it resizes, and in which order it writes the patches.
    """
    if "image_grid_thw" not in getattr(part, "model_input_names", ()) or not takes_kernels(part):
        return None
    converter = "process_image" if hasattr(part, "process_image") else "_process_image"  # in 4.57
    steps = [getattr(part, name, None) for name in (converter, "convert_to_rgb")]
    has_own_steps = any(".models." in getattr(step, "__module__", "") for step in steps)
    if has_own_steps or {converter, "_preprocess"} & vars(part).keys():
        return None

    def to_tensor(image: object, *args: Any, **settings: Any) -> Any:
        is_usual = not (args or settings.get("input_data_format") or settings.get("device"))
        view = _channels_first(image) if is_usual else None
        return getattr(part, converter)(image, *args, **settings) if view is None else view

    def to_patches(images: Any, *args: Any, **settings: Any) -> Any:
        if args or not suits(part, images, settings):
            return part._preprocess(images, *args, **settings)
        return in_one_pass(type(part)._preprocess, part, images, settings)

    twin = copy.copy(part)
    vars(twin).update({converter: to_tensor, "_preprocess": to_patches})
    return twin


def _channels_first(image: object) -> torch.Tensor | None:
    """What the processor's ``process_image`` gives for plain RGB, as a view and not a copy."""
    if isinstance(image, Image.Image):
        if image.mode != "RGB" or "transparency" in image.info:
            return None
        from qwen_vl_safe._kernels.pillow_memory import pixels_of

        original = original_of(image)
        view = _as_tensor(np.require(pixels_of(original), requirements="W"))
        if original is not image:
            seal(view)
        return view
    is_rgb = isinstance(image, torch.Tensor) and image.ndim == 3 and len(image) == 3
    return image if is_rgb and _is_8_bit(image) else None


def _is_8_bit(item: object) -> TypeGuard[torch.Tensor]:
    return isinstance(item, torch.Tensor) and item.dtype == torch.uint8 and item.is_cpu


def suits(part: object, media: object, settings: Mapping[str, Any]) -> bool:
    return (
        takes_kernels(part)
        and not settings.get("do_sample_frames")
        and isinstance(media, list)
        and len(media) > 0
        and all(_is_8_bit(item) and item.shape[-3] == 3 for item in media)
    )


def in_8_bits(stage: TheirStage, part: Any, media: Any, settings: dict[str, Any]) -> Any:
    """Videos of whole numbers in float32, as ``fetch_video`` gives, in the form for the kernel.

    Anything else is returned as it is. So is what the processor would resize, since it resizes
    floats without rounding them.
    """
    if not (isinstance(media, list) and media and all(map(_is_float_video, media))):
        return media
    if not takes_kernels(part) or not settings.get("do_normalize"):
        return media
    if settings.get("do_resize"):
        if _filter_of(stage, part, settings, is_video=True) is None:
            return media
        own_sizes = [Size(*video.shape[-2:]) for video in media]
        if _planned_sizes(stage, part, media, settings) != own_sizes:
            return media
    narrowed = [_narrowed(video) for video in media]
    return media if any(video is None for video in narrowed) else narrowed


def _is_float_video(item: object) -> bool:
    if not isinstance(item, torch.Tensor) or item.requires_grad:
        return False
    return item.dtype == torch.float32 and item.is_cpu and item.ndim == 4 and item.shape[1] == 3


def _narrowed(video: torch.Tensor) -> torch.Tensor | None:
    """None unless a byte holds each value."""
    values = video.numpy().reshape(-1)
    narrow = np.empty(len(values), np.uint8)
    with np.errstate(invalid="ignore"):
        for start in range(0, len(values), _STEP_VALUES):
            step, out = values[start : start + _STEP_VALUES], narrow[start : start + _STEP_VALUES]
            np.copyto(out, step, "unsafe")
            if not np.array_equal(out, step):
                return None
    return torch.from_numpy(narrow).view(video.shape)


def in_one_pass(stage: TheirStage, part: Any, media: list[Any], settings: dict[str, Any]) -> Any:
    """What ``stage`` returns, bit for bit."""
    if settings.get("do_resize"):
        mode = _filter_of(stage, part, settings, is_video=media[0].ndim == 4)
        if mode is None:
            return stage(part, media, **settings)
        media = _resized_for(stage, part, media, settings, mode, default_options())
    unsampled = {"do_sample_frames": False, "video_metadata": ()}  # that is behind us

    def run(items: Any, **_: Any) -> Any:
        return stage(part, items, **{**settings, "do_resize": False})

    return preprocess(part, run, media, {**settings, **unsampled, "do_resize": False})


def _without_pixels(*shape: int) -> torch.Tensor:
    """A picture or a video of no channels, from which a processor makes its grid and no more.

    Each release sizes its input by other rules, and has them inside the function that resizes.
    """
    return torch.empty((*shape[:-2], 0, *shape[-2:]), dtype=torch.uint8)


def image_grids(part: Any, sizes: Sequence[Size]) -> torch.Tensor | None:
    """An image processor's ``image_grid_thw`` for these sizes. None if it needs real pixels."""
    settings = {**_SHAPES_ONLY, "input_data_format": "channels_first", "return_tensors": "pt"}
    try:
        return torch.as_tensor(
            part([_without_pixels(*size) for size in sizes], **settings)["image_grid_thw"]
        )
    except (RuntimeError, ValueError) as error:  # if a size is at fault, the real call says so
        _logger.info("the processor needs pixels to count tokens: %s", summary_of(error))
        return None


def _resized_for(
    stage: TheirStage,
    part: Any,
    media: list[torch.Tensor],
    settings: dict[str, Any],
    mode: str,
    options: Options,
) -> list[torch.Tensor]:
    sizes = _planned_sizes(stage, part, media, settings)
    distinct = {id(item): (item, size) for item, size in zip(media, sizes, strict=True)}
    resized = {key: _resized(item, size, mode, options) for key, (item, size) in distinct.items()}
    return [resized[id(item)] for item in media]


def _planned_sizes(
    stage: TheirStage, part: Any, media: list[torch.Tensor], settings: dict[str, Any]
) -> list[Size]:
    outlines = [_without_pixels(*item.shape[:-3], *item.shape[-2:]) for item in media]
    planned = stage(part, outlines, **{**settings, **_SHAPES_ONLY})
    grids = planned["video_grid_thw" if media[0].ndim == 4 else "image_grid_thw"].tolist()
    side = settings["patch_size"]
    return [Size(rows * side, columns * side) for _, rows, columns in grids]


def _resized(item: torch.Tensor, size: Size, mode: str, options: Options) -> torch.Tensor:
    if Size(*item.shape[-2:]) == size:
        return item
    if item.ndim == 4:
        return interpolate(item, size, mode)
    return resized_once(item, size, mode, _resized_picture, options)


def _resized_picture(item: torch.Tensor, size: Size, mode: str) -> torch.Tensor:
    # torch reads RGBX in place. It would copy a view of three of its channels.
    _, height, width = item.shape
    is_rgbx = item.stride() == (1, 4 * width, 4) and item.storage_offset() == 0
    if is_rgbx and item.untyped_storage().nbytes() >= 4 * height * width:
        item = item.as_strided((4, height, width), item.stride())
    packed = item.permute(1, 2, 0)[None].permute(0, 3, 1, 2)  # so that torch sees channels last
    return interpolate(packed, size, mode)[0, :3]


def _filter_of(
    stage: TheirStage, part: Any, settings: dict[str, Any], is_video: bool
) -> str | None:
    """The filter with which we resize as this processor does, if there is one."""
    usage = type(part), repr(settings.get("resample", settings.get("interpolation")))
    if usage not in _filters:
        trial = partial(_try_filters, stage, part, settings, is_video)
        _filters[usage] = result_of_trial(trial, "the processor resizes by itself")
    return _filters[usage]


def _try_filters(
    stage: TheirStage, part: Any, settings: dict[str, Any], is_video: bool
) -> str | None:
    chance, media = np.random.default_rng(0), []
    for size in _TRIAL_SIZES:
        frames = [_as_tensor(frame) for frame in chance.integers(0, 256, (2, *size, 4), np.uint8)]
        media.append(torch.stack(frames) if is_video else frames[0])
    theirs = stage(part, [item.contiguous() for item in media], **settings)
    for mode in _FILTERS:
        resized = _resized_for(stage, part, media, settings, mode, Options(reuse_bytes=0))
        ours = stage(part, resized, **{**settings, "do_resize": False})
        if all(np.array_equal(ours[key], theirs[key]) for key in theirs):
            return mode
    return None
