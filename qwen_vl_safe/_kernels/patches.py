"""Normalises pixels and cuts them into a vision model's patches, in one pass."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qwen_vl_safe._kernels import _native
from qwen_vl_safe._kernels.pillow_memory import bands, pixels_of, shared_pixels
from qwen_vl_safe._runtime.threads import map_in_threads

Frames = NDArray[np.uint8]  # time x height x width x channel, with any strides
Visual = Image.Image | Frames  # an image is RGB, and counts as one frame
Floats = NDArray[np.float32]

_VALUES_PER_THREAD = 1 << 22  # less is done before a thread has started


class PatchShape(NamedTuple):
    side: int  # pixels
    merge: int  # patches to a side of the block that becomes one token
    depth: int  # frames

    @property
    def block(self) -> int:
        return self.side * self.merge

    @property
    def values(self) -> int:
        return 3 * self.depth * self.side**2

    def fits(self, visual: Visual) -> bool:
        frames, *sides = _extent(visual)
        return frames > 0 and all(
            0 < side <= _native.LONGEST_SIDE and side % self.block == 0 for side in sides
        )

    def grid(self, visual: Visual) -> tuple[int, int, int]:
        """Patches in time, height and width."""
        frames, height, width = _extent(visual)
        return math.ceil(frames / self.depth), height // self.side, width // self.side


def patches(
    visuals: Sequence[Visual],
    table: Floats,
    shape: PatchShape,
    threads: int,
) -> Floats:
    """A row for each patch of each visual. ``table[channel, value]`` is what a value becomes."""
    counts = [math.prod(shape.grid(visual)) for visual in visuals]
    out = np.empty((sum(counts), shape.values), np.float32)
    pieces: list[tuple[Visual, Floats]] = []
    for visual, rows in zip(visuals, np.split(out, np.cumsum(counts)[:-1]), strict=True):
        if isinstance(visual, Image.Image):
            pieces.append((visual, rows))
        else:
            steps = [visual[t : t + shape.depth] for t in range(0, len(visual), shape.depth)]
            pieces += zip(steps, np.split(rows, len(steps)), strict=True)

    def write(piece: tuple[Visual, Floats]) -> None:
        visual, rows = piece
        for frames in _in_bands(visual, shape):
            count = math.prod(shape.grid(frames))
            target, rows = rows[:count], rows[count:]
            _native.write_patches(frames, table, shape, target)

    map_in_threads(write, pieces, min(threads, out.size // _VALUES_PER_THREAD))
    return out


def _in_bands(visual: Visual, shape: PatchShape) -> Iterator[Frames]:
    if not isinstance(visual, Image.Image):
        yield visual
    elif (whole := shared_pixels(visual)) is not None:
        yield whole[None]
    else:
        for top, height in bands(visual.height, visual.width, shape.block):
            yield pixels_of(visual.crop((0, top, visual.width, top + height)))[None]


def _extent(visual: Visual) -> tuple[int, ...]:
    if isinstance(visual, Image.Image):
        return 1, visual.height, visual.width
    return visual.shape[:3]
