"""Copies of results that share nothing with them, since a caller may write into what it gets."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image

from qwen_vl_safe._image import twins
from qwen_vl_safe._loader.handlers import Sound
from qwen_vl_safe._runtime.tensors import is_tensor
from qwen_vl_safe._video.clip import Clip

if TYPE_CHECKING:
    import torch

# An image in any other format goes on using its decoder or its file once it is loaded.
_SELF_CONTAINED = ("Image", "JpegImageFile", "PngImageFile")
_BYTES_A_PIXEL = 4  # the most that Pillow takes
_SEALED = "_qwen_vl_safe_sealed"


def seal(tensor: torch.Tensor) -> None:
    """Promises that its memory never reaches a caller, and so needs no copy."""
    setattr(tensor, _SEALED, True)


def is_sealed(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, _SEALED)


def held_bytes(value: object) -> int | None:
    """What ``held`` would take. None if the value cannot be copied."""
    if isinstance(value, Clip):
        return value.frames.numel()
    if isinstance(value, np.ndarray):
        return value.nbytes
    if is_tensor(value):
        return value.untyped_storage().nbytes()
    if isinstance(value, Image.Image) and is_self_contained(value):
        metadata = (each for each in value.info.values() if isinstance(each, (str, bytes)))
        return value.width * value.height * _BYTES_A_PIXEL + sum(map(len, metadata))
    return None


def held(value: Any) -> Callable[[], Any]:
    """A function that gives copies of the value as it is now."""
    if isinstance(value, Clip):  # its values are whole numbers, so a byte holds each
        return partial(_clip_as, _clip_as(value, np.uint8), value.frames.numpy().dtype)
    return partial(copy_of, copy_of(value))


def copy_of(value: Any) -> Any:
    if isinstance(value, Clip):
        return _clip_as(value, value.frames.numpy().dtype)
    if isinstance(value, Sound):
        return value._replace(samples=value.samples.copy())
    if isinstance(value, Image.Image):
        return twins.copy_of(value)
    if is_tensor(value) and is_sealed(value):
        return value
    if is_tensor(value):  # its layout decides which of torch's routines get it
        layout = (value.storage_offset(), value.shape, value.stride())
        return value.new_empty(0).set_(_copy_of_storage(value), *layout)
    return value.copy()


def _copy_of_storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    """By NumPy, since torch's threads may hang in a forked process."""
    import torch

    whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return torch.from_numpy(whole.numpy().copy()).untyped_storage()


def _clip_as(clip: Clip, dtype: DTypeLike) -> Clip:
    import torch

    frames = torch.from_numpy(clip.frames.numpy().astype(dtype))
    metadata = copy.deepcopy(clip.metadata)
    return replace(clip, frames=frames, metadata=metadata, seconds=list(clip.seconds))


def is_self_contained(image: Image.Image) -> bool:
    is_loaded = not getattr(image, "tile", None)
    is_still = not getattr(image, "is_animated", False)
    return type(image).__name__ in _SELF_CONTAINED and is_loaded and is_still
