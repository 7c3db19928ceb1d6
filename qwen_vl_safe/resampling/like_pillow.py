"""Pillow's bicubic resize of 8-bit pixels, bit for bit, by the method of ``banded``.

Pillow works in fixed point and rounds after each pass, across and then down. Here each pass is
estimated in float, and the values that could round either way are redone in integers.
"""

from __future__ import annotations

import functools

import numpy as np
from PIL import Image

from qwen_vl_safe.geometry import Size
from qwen_vl_safe.orientation import Pixels
from qwen_vl_safe.resampling import banded
from qwen_vl_safe.resampling.banded import Axis
from qwen_vl_safe.resampling.scratch import Scratch

_ONE = 1 << 22  # Pillow's fixed point


@functools.lru_cache(maxsize=64)
def _axis(inputs: int, outputs: int) -> Axis:
    scale = inputs / outputs
    stretch = max(scale, 1.0)
    centres = (np.arange(outputs)[:, None] + 0.5) * scale
    start = np.maximum((centres - 2 * stretch + 0.5).astype(np.intp), 0)
    stop = np.minimum((centres + 2 * stretch + 0.5).astype(np.intp), inputs)
    taps = int((stop - start).max())
    positions = np.minimum(start, inputs - taps) + np.arange(taps)
    x = np.abs((positions - centres + 0.5) * (1 / stretch))
    cubic = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    cubic[(x >= 2) | (positions < start) | (positions >= stop)] = 0
    cubic /= cubic.cumsum(axis=1)[:, -1:]  # added left to right, as Pillow adds them
    fixed = np.trunc(cubic * _ONE + np.copysign(0.5, cubic))
    return Axis(inputs, positions[:, 0], (fixed / _ONE).astype(np.float32))


def resize(pixels: Pixels, size: Size, scratch: Scratch) -> Pixels:
    """The result is a view of planes, valid until this thread's next call."""
    out = scratch.array("like Pillow", (3, *size), np.uint8)
    for channel in range(3):
        plane = scratch.plane(pixels, channel)
        for dimension in (1, 0):
            if plane.shape[dimension] == size[dimension]:
                continue
            along, source = _axis(plane.shape[dimension], size[dimension]), plane
            estimate = banded.resize_along(source, along, dimension, scratch)
            plane = scratch.array(f"rounded {dimension}", estimate.shape)
            where = np.unravel_index(
                banded.round_and_doubt(estimate, plane, banded.error_bound(along), scratch),
                plane.shape,
            )
            outputs, lines = where[dimension], where[1 - dimension]
            taps = (source if dimension else source.T)[lines[:, None], along.windows(outputs)]
            # Doubles hold these sums exactly.
            exact = (taps * along.weights[outputs].astype(np.float64)).sum(axis=1)
            plane[where] = np.floor(exact + 0.5).clip(0, 255)
        np.copyto(out[channel], plane, "unsafe")
    return out.transpose(1, 2, 0)


@functools.lru_cache(maxsize=64)
def agrees(source: Size, target: Size) -> bool:
    """Whether this Pillow gives the same for these sizes, tried on noise, which hides nothing."""
    noise = np.frombuffer(
        np.random.default_rng(0).bytes(source.height * source.width * 3), np.uint8
    )
    noise = noise.reshape(*source, 3)
    right = Image.fromarray(noise).resize(target[::-1], Image.Resampling.BICUBIC)
    return np.array_equal(resize(noise, target, Scratch()), np.asarray(right))
