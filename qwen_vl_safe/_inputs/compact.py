"""Pixels that travel as bytes, and become the processor's floats on the model's device.

    pixel_values          each image once, as height x width x 3
    pixel_values_videos   each video as frames x 3 x height x width

The items lie end to end, just as they were loaded, so a worker reorders nothing. Both tensors keep
their usual key and are folded into as many rows as there are patches. So all that moves, splits or
repeats whole items goes on working, though a row is no patch yet. A hook on the vision tower knows
them by the shape of a row. It cuts the patches by the grids, and looks each value up in the
processor's own table of 3 x 256 floats.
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
from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._models.known import family_of
from qwen_vl_safe._pickling import public
from qwen_vl_safe._runtime.threads import serial_torch
from qwen_vl_safe.errors import RequestError

_Model = TypeVar("_Model", bound=torch.nn.Module)
_Bytes = NDArray[np.uint8]

PIXEL_KEYS = ("pixel_values", "pixel_values_videos")
_PATCH_SETTINGS = ("patch_size", "temporal_patch_size")
_LAYERS = ("conv3d", "convolution", "linear", "matmul", "__matmul__", "mm", "addmm", "einsum")


class CompactPixels(torch.Tensor):
    """A tensor that raises if it enters a layer.

    A model would otherwise cast the bytes to floats, and train on them.
    """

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
    """Whether these are compact pixels, even ones that a table has stored as plain numbers."""
    return values.ndim > 2 and not values.is_floating_point()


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
    family_of(processor)  # refuses any other processor
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    towers: list[Any] = [each for each in modules if "patch_embed" in dict(each.named_children())]
    if not towers:
        raise RequestError(f"{type(model).__name__} has no vision tower like Qwen-VL's")
    images = _usual_usage(processor.image_processor, is_video=False)
    videos = _usual_usage(processor.video_processor, is_video=True)
    hook = _Hook(tuple(_Expansion.of(usage, _table(usage)) for usage in (images, videos)))
    for tower in towers:
        side, depth = (getattr(tower.patch_embed, name, None) for name in _PATCH_SETTINGS)
        if (side, depth) != (images.side, images.depth):
            raise RequestError(
                f"the model's patches are {depth} frames of {side} pixels, "
                f"and the processor's are {images.depth} of {images.side}"
            )
        # In front, so that the latest call decides: an earlier one's hook then sees floats.
        tower.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    return model


@dataclass(frozen=True, eq=False)
class _Expansion:
    """Turns the compact pixels of images, or of videos, into the processor's floats."""

    table: torch.Tensor
    is_video: bool
    side: int
    merge: int
    depth: int
    row_shape: tuple[int, ...]

    @classmethod
    def of(cls, usage: Usage, table: torch.Tensor) -> _Expansion:
        return cls(table, usage.is_video, usage.side, usage.merge, usage.depth, _row_shape(usage))

    def __call__(self, pixels: torch.Tensor, grids: torch.Tensor) -> torch.Tensor:
        """Expands the bytes, which the model has cast to its own type.

        Even bfloat16 holds 0 to 255 exactly.
        """
        pixels, sizes = pixels.as_subclass(torch.Tensor), grids.tolist()
        dtype = pixels.dtype if pixels.is_floating_point() else self.table.dtype
        table, counts = self.table.to(pixels.device, dtype), [math.prod(each) for each in sizes]
        floats = table.new_empty(len(pixels), 3, self.depth, self.side, self.side)
        items, outs = torch.split(pixels, counts), torch.split(floats, counts)
        for item, out, grid in zip(items, outs, sizes, strict=True):
            patches = self._patches(item, *grid)
            for channel in range(3):
                values = table[channel][patches.select(-4, channel).int()]
                out[:, channel] = values.flatten(0, 4)  # an image is repeated in time
        return floats.flatten(1)

    def _patches(self, item: torch.Tensor, steps: int, rows: int, columns: int) -> torch.Tensor:
        """Cuts one item into patches.

        The patches are ordered by step, block row, block column, patch row and patch column. The
        values in a patch are ordered by channel, frame, y and x.
        """
        merge, side = self.merge, self.side
        plane = (rows // merge, merge, side, columns // merge, merge, side)
        if self.is_video:
            frames = item.reshape(steps, self.depth, 3, *plane)
        else:
            frames = item.reshape(1, 1, *plane, 3).movedim(-1, 2)
        return frames.permute(0, 3, 6, 4, 7, 2, 1, 5, 8)


@dataclass(frozen=True, eq=False)
class _Hook:
    """The vision tower's hook. It is a class, so that a model that has it can be pickled."""

    expansions: tuple[_Expansion, ...]

    def __call__(
        self, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        for expansion in self.expansions:
            if args and args[0].shape[1:] == expansion.row_shape:
                grids = args[1] if len(args) > 1 else kwargs["grid_thw"]
                return (expansion(args[0], grids), *args[1:]), kwargs
        return args, kwargs


def preprocess(part: Any, media: Any, kwargs: Mapping[str, Any]) -> Any:
    """What the image or video processor ``part`` returns, but with compact pixels."""
    from transformers import BatchFeature

    items = flattened(media)
    usage = _required(usage_of(part, part, common_form(items), kwargs), part)
    if not torch.equal(_table(usage), _table(_usual_usage(part, usage.is_video))):
        raise RequestError(
            "compact pixels are normalised as the processor itself is set to, so a call cannot "
            "change that; set it on the processor"
        )
    result = usage.run_on_corners(items, kwargs) if usage.is_video else BatchFeature({})
    result.update(zip(usage.names, _compacted(items, usage), strict=True))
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
    right, (pixels, grids) = usage.run(noise), _compacted(noise, usage)
    with serial_torch():
        ours = _Expansion.of(usage, table)(pixels, grids), grids
        matches = all(map(np.array_equal, (right[name] for name in usage.names), ours))
    _required(usage if matches else None, usage.part)
    return table


def _row_shape(usage: Usage) -> tuple[int, ...]:
    return (usage.depth, 3, usage.side**2) if usage.is_video else (usage.side**2, 3)


def _compacted(items: Sequence[Any], usage: Usage) -> tuple[CompactPixels, torch.Tensor]:
    """The bytes of all the items, and the grid of each."""
    side, depth = usage.side, usage.depth
    if usage.is_video:
        grids = [(math.ceil(len(v) / depth), v.shape[2] // side, v.shape[3] // side) for v in items]
        values = _frames_end_to_end([video.numpy() for video in items], depth)
    else:
        grids = [(1, image.height // side, image.width // side) for image in items]
        values = _images_end_to_end(items)
    pixels = torch.from_numpy(values.reshape(-1, *_row_shape(usage)))
    return pixels.as_subclass(CompactPixels), torch.from_numpy(np.array(grids, np.int64))


def _images_end_to_end(images: Sequence[Image.Image]) -> _Bytes:
    """The images' bytes, read straight from Pillow's memory.

    ``np.asarray`` makes two more copies.
    """
    if why_unavailable():
        return np.concatenate([np.asarray(image).ravel() for image in images])
    from qwen_vl_safe._kernels.pillow_memory import pixels_of

    values, start = np.empty((sum(each.height * each.width for each in images), 3), np.uint8), 0
    for image in images:
        pixels = pixels_of(image).reshape(image.height * image.width, -1)
        for channel in range(3):  # NumPy is slow to copy three bytes at a time
            values[start : start + len(pixels), channel] = pixels[:, channel]
        start += len(pixels)
    return values


def _frames_end_to_end(videos: Sequence[_Bytes], depth: int) -> _Bytes:
    """The videos' bytes.

    The last frame fills an incomplete step, and a lone video is not copied.
    """
    pieces = [piece for v in videos for piece in (v, *[v[-1]] * (-len(v) % depth))]
    return pieces[0] if len(pieces) == 1 else np.concatenate([each.ravel() for each in pieces])
