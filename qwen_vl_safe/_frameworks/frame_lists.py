"""A framework's frame list, under our rules: a bad frame takes its nearest good neighbour."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image

from qwen_vl_safe._frameworks.media import grey_image, load_item
from qwen_vl_safe._loader import nesting
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._video.concealing import as_stored, completed, donors, upright_picture
from qwen_vl_safe._video.frame_list import read_frames
from qwen_vl_safe.repairs import Repair

Frame = Any  # what a framework loads: a Pillow image, a CHW tensor, or a URL to fetch later

_FRAMES_IN_A_PATCH = 2


def load_frames(
    frames: Sequence[object], load_frame: Callable[[object], Frame], one_size: bool = False
) -> list[Frame]:
    """The list as one item. ``load_frame`` loads through ``media``, and so raises our errors.

    With ``one_size``, for a framework that stacks the frames, they all get the first one's size.
    """

    def load(job: Job, repairs: list[Repair]) -> list[Frame]:
        item, cut = nesting.open_item(), set()
        assert item is not None

        def read(position: int) -> Frame:
            heard = len(item.repairs)
            frame = load_frame(frames[position])
            if any(repair.kind == "truncated" for repair in item.repairs[heard:]):
                cut.add(position)
            return frame

        good, replaced = read_frames(frames, job, read)
        repairs += replaced
        donor_of = donors(len(frames), set(range(len(frames))) - good.keys(), cut)
        for position in cut:
            picture = upright_picture(frames[position], job)
            lender = upright_picture(frames[donor_of[position]], job)
            good[position] = load_frame(as_stored(completed(picture, lender)))
        if one_size:
            size = _size_of(good[min(good)])
            good = {position: _at_size(frame, size) for position, frame in good.items()}
        return [good[at if at in good else donor_of[at]] for at in range(len(frames))]

    return load_item("video", frames, load, lambda: list(map(load_frame, grey_frames(frames))))


def grey_frames(frames: Sequence[object]) -> list[Image.Image]:
    """A placeholder as long as the list, since the framework may have been told the length."""
    return [grey_image()] * (len(frames) or _FRAMES_IN_A_PATCH)


def _size_of(frame: Frame) -> tuple[int, int]:
    return frame.size if isinstance(frame, Image.Image) else (frame.shape[-1], frame.shape[-2])


def _at_size(frame: Frame, size: tuple[int, int]) -> Frame:
    return frame if _size_of(frame) == size else _as_image(frame).resize(size)


def _as_image(frame: Image.Image | torch.Tensor) -> Image.Image:
    if isinstance(frame, Image.Image):
        return frame.convert("RGB")
    return Image.fromarray(frame.permute(1, 2, 0).numpy())
