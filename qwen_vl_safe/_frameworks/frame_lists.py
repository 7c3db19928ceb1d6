"""A host's frame list, under the rules of our own: a bad frame takes its nearest good neighbour."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from qwen_vl_safe._frameworks.media import grey_image, load_item
from qwen_vl_safe._image.salvage import NEUTRAL_GREY
from qwen_vl_safe._loader import nesting
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._video.frame_list import read_frames
from qwen_vl_safe.repairs import Repair

Frame = Any  # what a host loads: a Pillow image, a CHW tensor, or a URL that it will fetch later

_FRAMES_IN_A_PATCH = 2
_BLURRED_ROWS = 4  # a host's resize smears the edge of a loss over these


def load_frames(
    frames: Sequence[object], load_frame: Callable[[object], Frame], one_size: bool = False
) -> list[Frame]:
    """The list as one item. ``load_frame`` loads through ``media``, and so raises our errors.

    With ``one_size``, for a host that stacks the frames, they all get the first one's size.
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
        if one_size:
            size = _size_of(good[min(good)])
            good = {position: _at_size(frame, size) for position, frame in good.items()}
        donors = sorted(good.keys() - cut or good)

        def mended(position: int) -> Frame:
            if position in good and position not in cut:
                return good[position]
            donor = good[min(donors, key=lambda other: abs(other - position))]
            return _filled_from(donor, good[position]) if position in cut else donor

        return [mended(position) for position in range(len(frames))]

    return load_item("video", frames, load, lambda: list(map(load_frame, grey_frames(frames))))


def grey_frames(frames: Sequence[object]) -> list[Image.Image]:
    """The placeholder for a list. It is as long, since the host may have been told the length."""
    return [grey_image()] * (len(frames) or _FRAMES_IN_A_PATCH)


def _size_of(frame: Frame) -> tuple[int, int]:
    return frame.size if isinstance(frame, Image.Image) else (frame.shape[-1], frame.shape[-2])


def _at_size(frame: Frame, size: tuple[int, int]) -> Frame:
    return frame if _size_of(frame) == size else _as_image(frame).resize(size)


def _as_image(frame: Image.Image | torch.Tensor) -> Image.Image:
    if isinstance(frame, Image.Image):
        return frame.convert("RGB")
    return Image.fromarray(frame.permute(1, 2, 0).numpy())


def _filled_from(donor: Frame, cut: Frame) -> Frame:
    """Fills the grey rows that mending left, or columns if the host has turned the frame."""
    if not isinstance(donor, (Image.Image, torch.Tensor)):
        return cut
    pixels = np.array(image := _as_image(cut))
    is_grey = (pixels == NEUTRAL_GREY).all(axis=2)
    lost = _widened(is_grey.all(axis=1))[:, None] | _widened(is_grey.all(axis=0))
    pixels[lost] = np.asarray(_as_image(donor).resize(image.size))[lost]
    image.frombytes(pixels.tobytes())  # it keeps its EXIF tag for the host
    return image


def _widened(lines: NDArray[np.bool_]) -> NDArray[np.bool_]:
    spread = np.convolve(lines, np.ones(2 * _BLURRED_ROWS + 1))
    return spread[_BLURRED_ROWS:-_BLURRED_ROWS] > 0
