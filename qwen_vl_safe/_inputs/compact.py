"""Pixels that travel as 8-bit patches, and become the processor's floats on the model's device.

    pixel_values          patches x side x side x 3            an image, once
    pixel_values_videos   patches x 3 x frames x side x side   the frames of one step in time

Both keep their usual key and one row for each patch, so all that only moves, splits or repeats the
rows goes on working. A hook on the model's patch embedding looks each value up in the processor's
own table of 3 x 256 floats. It tells the two layouts apart by their number of dimensions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from qwen_vl_safe._inputs.pixel_values import Form, Usage, common_form, flattened, usage_of
from qwen_vl_safe._inputs.sizing import patch_geometry
from qwen_vl_safe._pickling import public
from qwen_vl_safe._runtime.threads import serial_torch
from qwen_vl_safe.errors import RequestError

_Model = TypeVar("_Model", bound=torch.nn.Module)
_Bytes = NDArray[np.uint8]

PIXEL_KEYS = ("pixel_values", "pixel_values_videos")
_IMAGE_DIMENSIONS, _VIDEO_DIMENSIONS = 4, 5
_LAYERS = ("conv3d", "convolution", "linear", "matmul", "__matmul__", "mm", "addmm", "einsum")


class CompactPixels(torch.Tensor):
    """Refuses to enter a layer. A model would cast plain bytes to floats, and train on them."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", None) in _LAYERS:
            raise RequestError(
                "this batch has compact pixels, which the model cannot read yet; "
                "call accept_compact(model, processor) first"
            )
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


def is_compact(values: torch.Tensor) -> bool:
    """Also true of pixels that were stored as plain numbers, such as in a table."""
    return values.ndim in (_IMAGE_DIMENSIONS, _VIDEO_DIMENSIONS) and not values.is_floating_point()


@public
def accept_compact(model: _Model, processor: Any) -> _Model:
    """Let a model take the pixels of ``prepare_inputs(..., compact=True)``, as well as floats.

    It expands them on its own device, to the very floats that the processor would have given.
    Nothing is added to its weights, so a model that is loaded again needs the call again.

    Args:
        model: A Qwen-VL model. It may be wrapped by PEFT or DDP, before or after.
        processor: The one that makes the samples.

    Returns:
        The same model.

    Raises:
        RequestError: The model is not one for this processor, or the processor does more to pixels
            than normalise them.
    """
    side, _ = patch_geometry(processor)
    named = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    layers = [layer for name, layer in named if name.rpartition(".")[2] == "patch_embed"]
    if not layers:
        raise RequestError(f"{type(model).__name__} has no vision tower like Qwen-VL's")
    images = _usual_usage(processor.image_processor, is_video=False)
    videos = _usual_usage(processor.video_processor, is_video=True)
    for layer in layers:
        if (layer.patch_size, layer.temporal_patch_size) != (side, images.depth):
            raise RequestError(
                f"the model's patches are {layer.temporal_patch_size} frames of {layer.patch_size} "
                f"pixels, and the processor's are {images.depth} of {side}"
            )
        # In front, so that the latest call decides: an earlier one's hook then sees floats.
        hook = _Expansion(_table(images), _table(videos), images.depth)
        layer.register_forward_pre_hook(hook, prepend=True)
    return model


@dataclass(frozen=True, eq=False)
class _Expansion:
    image_table: torch.Tensor
    video_table: torch.Tensor
    depth: int

    def __call__(self, _: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if not inputs or inputs[0].ndim not in (_IMAGE_DIMENSIONS, _VIDEO_DIMENSIONS):
            return inputs
        table = self.image_table if inputs[0].ndim == _IMAGE_DIMENSIONS else self.video_table
        return _expanded(inputs[0].as_subclass(torch.Tensor), table, self.depth), *inputs[1:]


def _expanded(pixels: torch.Tensor, table: torch.Tensor, depth: int) -> torch.Tensor:
    """The model has cast the bytes to its own type by now. Even bfloat16 holds 0 to 255 exactly."""
    table = table.to(pixels.device, pixels.dtype if pixels.is_floating_point() else table.dtype)
    if pixels.ndim == _IMAGE_DIMENSIONS:
        pixels = pixels.permute(0, 3, 1, 2).unsqueeze(2)
    floats = table.new_empty(len(pixels), 3, depth, *pixels.shape[3:])
    for channel in range(3):
        floats[:, channel] = table[channel][pixels[:, channel].int()]
    return floats.flatten(1)


def preprocess(part: Any, media: Any, kwargs: Mapping[str, Any]) -> Any:
    """What the image or video processor ``part`` returns, but with compact pixels."""
    from transformers import BatchFeature

    items = flattened(media)
    usage = _required(usage_of(part, part, common_form(items), kwargs), part)
    is_video = usage.form == "video tensor"
    if not torch.equal(_table(usage), _table(_usual_usage(part, is_video))):
        raise RequestError(
            "compact pixels are normalised as the processor itself is set to, so a call cannot "
            "change that; set it on the processor"
        )
    result = usage.run_on_corners(items, kwargs) if is_video else BatchFeature({})
    result.update(zip(usage.names, _cut(items, usage), strict=True))
    return result


def _usual_usage(part: Any, is_video: bool) -> Usage:
    settings: dict[str, Any] = {"do_resize": False, "return_tensors": "pt"}
    if is_video:
        settings |= {"do_sample_frames": False, "video_metadata": ()}
    form: Form = "video tensor" if is_video else "PIL image"
    return _required(usage_of(part, part, form, settings), part)


def _required(usage: Usage | None, part: Any) -> Usage:
    if usage is None:
        raise RequestError(
            "compact pixels need one of transformers' Qwen-VL processors, and "
            f"{type(part).__name__} may do more to pixels than normalise them"
        )
    return usage


@lru_cache(maxsize=32)
def _table(usage: Usage) -> torch.Tensor:
    """The float for each channel and value, once the processor is shown to do no more."""
    table, noise = torch.from_numpy(usage.learn()[0]), usage.noise()
    right, (pixels, grids) = usage.run(noise), _cut(noise, usage)
    with serial_torch():
        ours = _expanded(pixels.as_subclass(torch.Tensor), table, usage.depth), grids
        matches = all(map(np.array_equal, (right[name] for name in usage.names), ours))
    _required(usage if matches else None, usage.part)
    return table


def _cut(items: Sequence[Any], usage: Usage) -> tuple[CompactPixels, torch.Tensor]:
    """The patches of all the items, and the grid of each."""
    side, depth, is_video = usage.side, usage.depth, usage.form == "video tensor"
    extents = [(len(i), *i.shape[2:]) if is_video else (1, i.height, i.width) for i in items]
    grids = [(math.ceil(t / depth), height // side, width // side) for t, height, width in extents]
    counts = [math.prod(grid) for grid in grids]
    out = np.empty((sum(counts), *((3, depth, side, side) if is_video else (side, side, 3))), "u1")
    for item, rows in zip(items, np.split(out, np.cumsum(counts)[:-1]), strict=True):
        (_cut_video if is_video else _cut_image)(item, rows, usage)
    return torch.from_numpy(out).as_subclass(CompactPixels), torch.from_numpy(np.array(grids, "i8"))


def _cut_image(image: Image.Image, out: _Bytes, usage: Usage) -> None:
    """One row of blocks at a time, which stays in the processor's cache."""
    side, merge, block = usage.side, usage.merge, usage.block
    bands = _as_runs(out, 3 * side).reshape(image.height // block, -1, merge, merge, side)
    for top, band in zip(range(0, image.height, block), bands, strict=True):
        pixels = np.frombuffer(image.crop((0, top, image.width, top + block)).tobytes(), np.uint8)
        band[...] = _as_runs(pixels, 3 * side).reshape(merge, side, -1, merge).transpose(2, 0, 3, 1)


def _cut_video(video: torch.Tensor, out: _Bytes, usage: Usage) -> None:
    side, merge, depth = usage.side, usage.merge, usage.depth
    frames, (rows, columns) = video.numpy(), (size // usage.block for size in video.shape[2:])
    steps = _as_runs(out, side).reshape(-1, rows, columns, merge, merge, 3, depth, side)
    for slot in range(len(steps) * depth):
        frame = frames[min(slot, len(frames) - 1)]  # the last frame fills an incomplete step
        runs = _as_runs(frame, side).reshape(3, rows, merge, side, columns, merge)
        steps[slot // depth, ..., slot % depth, :] = runs.transpose(1, 4, 2, 5, 0, 3)


def _as_runs(values: _Bytes, length: int) -> NDArray[np.void]:
    """With one element for each row of a patch, NumPy copies it whole and not byte by byte."""
    return values.reshape(-1).view(f"V{length}")
