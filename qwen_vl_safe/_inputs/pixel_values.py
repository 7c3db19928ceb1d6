"""A processor's ``pixel_values``, written in one pass.

Told not to resize, a processor of Qwen-VL's kind maps each 8-bit value of a channel to one
float and reorders the result, copying the whole several times on the way. Here a ramp of all 256
values goes through the processor once, which gives the map as a table. If the kernel with that
table then matches the processor on noise, it replaces the processor under those settings.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from PIL import Image

from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._runtime.threads import serial_torch, thread_budget
from qwen_vl_safe._runtime.trials import result_of_trial

if TYPE_CHECKING:
    from qwen_vl_safe._kernels.patches import Floats, Frames, PatchShape, Visual


Form = Literal["PIL image", "image tensor", "video tensor"]
_SHAPE_SETTINGS = ("patch_size", "merge_size", "temporal_patch_size")
_TIMING_KEYWORDS = ("video_metadata", "fps", "num_frames")  # no part in unsampled pixels


def preprocess(part: Any, call: Callable[..., Any], media: Any, kwargs: Mapping[str, Any]) -> Any:
    """What ``call(media, **kwargs)`` returns, where ``call`` runs the image or video ``part``.

    The one pass needs ``do_resize=False`` and media at their final size: RGB images or uint8 CHW
    tensors, or else uint8 TCHW videos with their ``video_metadata`` and no sampling.
    """
    items = flattened(media)
    usage = None if why_unavailable() else usage_of(part, call, common_form(items), kwargs)
    shortcut = None if usage is None else _confirmed(usage)
    if usage is None or shortcut is None:
        return call(media, **kwargs)
    visuals = [_as_visual(item) for item in items]
    if not all(map(shortcut.shape._replace(merge=usage.merge).fits, visuals)):
        return call(media, **kwargs)
    if usage.is_video or shortcut.has_other_keys:
        result = usage.run_on_corners(items, kwargs)
    else:
        result = shortcut.result_type({})
    result.update(shortcut.outputs(visuals))
    return result


def usage_of(
    part: Any, call: Callable[..., Any], form: Form | None, kwargs: Mapping[str, Any]
) -> Usage | None:
    """How the processor is being called; None if it may do more than normalise and cut patches."""
    if form is None or not _only_normalises(part, form, kwargs):
        return None
    settings = {name: value for name, value in kwargs.items() if name not in _TIMING_KEYWORDS}
    side, merge, depth = (_setting(part, settings, name) for name in _SHAPE_SETTINGS)
    if depth is None:  # in a family that has no video
        depth = 1
    if not all(isinstance(size, int) for size in (side, merge, depth)):
        return None
    identity = type(part), repr((vars(part), settings)), torch.get_default_dtype()
    return Usage(identity, form, side, merge, depth, part, call, settings)


def flattened(media: Any) -> list[Any]:
    """Processors take one item, a list, or a list for each conversation."""
    groups = media if isinstance(media, list) else [media]
    return [item for group in groups for item in (group if isinstance(group, list) else [group])]


def common_form(items: list[Any]) -> Form | None:
    forms = set(map(_form_of, items))
    return forms.pop() if len(forms) == 1 else None


def _form_of(item: Any) -> Form | None:
    if isinstance(item, Image.Image):
        return "PIL image" if item.mode == "RGB" else None
    is_8_bit = isinstance(item, torch.Tensor) and item.dtype == torch.uint8 and item.is_cpu
    if not (is_8_bit and item.ndim in (3, 4) and item.shape[-3] == 3):
        return None
    return "image tensor" if item.ndim == 3 else "video tensor"


def _only_normalises(part: Any, form: Form, kwargs: Mapping[str, Any]) -> bool:
    # A user's subclass may do what no trial shows, such as augment now and then.
    if not type(part).__module__.startswith("transformers.") or _setting(part, kwargs, "do_resize"):
        return False
    if not hasattr(part, "sample_frames"):
        return form != "video tensor"
    sampled = _setting(part, kwargs, "do_sample_frames")
    return form == "video tensor" and not sampled and kwargs.get("video_metadata") is not None


def _setting(part: Any, kwargs: Mapping[str, Any], name: str) -> Any:
    return getattr(part, name, None) if kwargs.get(name) is None else kwargs[name]


def _as_visual(item: Any) -> Visual:
    if isinstance(item, Image.Image):
        return item
    frames: Frames = (item if item.ndim == 4 else item[None]).numpy().transpose(0, 2, 3, 1)
    return frames


@dataclass(frozen=True)
class _Shortcut:
    shape: PatchShape
    table: Floats
    names: tuple[str, str]  # of the values and of the grids
    row_shape: tuple[int, ...]  # of one patch's values
    gives_tensors: bool
    result_type: type
    has_other_keys: bool

    def outputs(self, visuals: list[Visual]) -> dict[str, Any]:
        from qwen_vl_safe._kernels.patches import patches

        threads = min(torch.get_num_threads(), thread_budget(None))  # at most the processor's
        values = patches(visuals, self.table, self.shape, threads).reshape(-1, *self.row_shape)
        grids = np.array([self.shape.grid(visual) for visual in visuals], np.int64)
        convert = torch.from_numpy if self.gives_tensors else np.asarray
        return dict(zip(self.names, (convert(values), convert(grids)), strict=True))


@dataclass(frozen=True)
class Usage:
    """One way of calling a processor. Equal usages share a self-test."""

    identity: object
    form: Form
    side: int  # of a patch, in pixels
    merge: int  # patches to a side of the block that becomes one token
    depth: int  # of a patch, in frames
    part: Any = field(compare=False)
    call: Callable[..., Any] = field(compare=False)
    settings: dict[str, Any] = field(compare=False)

    @property
    def is_video(self) -> bool:
        return self.form == "video tensor"

    @property
    def block(self) -> int:
        return self.side * self.merge

    @property
    def names(self) -> tuple[str, str]:
        """The keys under which the processor returns the values and the grids."""
        if self.is_video:
            return "pixel_values_videos", "video_grid_thw"
        return "pixel_values", "image_grid_thw"

    def run(self, items: list[Any]) -> Any:
        with serial_torch():
            return self.call(items, **self.settings)

    def run_on_corners(self, items: list[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs the processor on one block of each item, to get its checks and its other keys."""
        with serial_torch():
            return self.call([self._corner(item) for item in items], **kwargs)

    def _corner(self, item: Any) -> Any:
        if isinstance(item, Image.Image):
            return item.crop((0, 0, self.block, self.block))
        return item[..., : self.block, : self.block]

    def learn(self) -> tuple[Floats, Any]:
        """The table, and the processor's result for the ramp.

        Block n of the ramp is all of value n, so the first value of its first patch will do.
        """
        ramp = np.empty((self.depth, 256, self.block, self.block, 3), np.uint8)
        ramp[...] = np.arange(256).reshape(256, 1, 1, 1)
        result = self.run([self._item(ramp.reshape(self.depth, -1, self.block, 3))])
        values = np.asarray(result[self.names[0]]).reshape(256, self.merge**2, 3, -1)
        return values[:, 0, :, 0].T.copy(), result

    def noise(self) -> list[Any]:
        """Items of two sizes, of which one ends in the middle of a patch's depth."""
        chance, block, depth = np.random.default_rng(0), self.block, self.depth
        extents = [(2 * depth, 2 * block, 3 * block), (depth + 1, 3 * block, block)] * 2
        return [self._item(chance.integers(0, 256, (*extent, 3), np.uint8)) for extent in extents]

    def _item(self, frames: Frames) -> Any:
        if self.form == "PIL image":
            return Image.fromarray(frames[0])
        video = torch.from_numpy(frames.transpose(0, 3, 1, 2).copy())
        return video if self.is_video else video[0]


@lru_cache(maxsize=32)
def _confirmed(usage: Usage) -> _Shortcut | None:
    return result_of_trial(partial(_learned, usage), "the processor makes its own pixel_values")


def _learned(usage: Usage) -> _Shortcut | None:
    from qwen_vl_safe._kernels.patches import PatchShape

    table, result = usage.learn()
    values = result[usage.names[0]]
    for merge in (usage.merge, 1):  # the patches come block by block, or else row by row
        shortcut = _Shortcut(
            PatchShape(usage.side, merge, usage.depth),
            table,
            usage.names,
            row_shape=tuple(values.shape[1:]),
            gives_tensors=isinstance(values, torch.Tensor),
            result_type=type(result),
            has_other_keys=set(result) != set(usage.names),
        )
        if _matches_on_noise(usage, shortcut):
            return shortcut
    return None


def _matches_on_noise(usage: Usage, shortcut: _Shortcut) -> bool:
    items = usage.noise()
    right, ours = usage.run(items), shortcut.outputs([_as_visual(item) for item in items])
    if shortcut.has_other_keys and not usage.is_video:
        ours = {**usage.run_on_corners(items, usage.settings), **ours}
    return set(right) - {"video_metadata"} == set(ours) and all(
        type(right[name]) is type(value)
        and right[name].dtype == value.dtype
        and np.array_equal(right[name], value)
        for name, value in ours.items()
    )
