"""Pillow's bicubic resize of 8-bit pixels, bit for bit, by the method of ``estimate``.

Pillow works in fixed point and rounds after each pass, across and then down. Here each pass is
estimated in float, and the values that could round either way are redone exactly.
"""

from __future__ import annotations

import functools

import numpy as np
from PIL import Image

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._resize import estimate
from qwen_vl_safe._resize.axis import Axis, unchanged
from qwen_vl_safe._resize.scratch import Scratch
from qwen_vl_safe._runtime.threads import serial_torch

_ONE = 1 << 22  # Pillow's fixed point
_PLACES_AT_ONCE = 1 << 15  # bounds the memory for a drawing that is full of exact halves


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


def resize(image: Image.Image, size: Size, scratch: Scratch) -> Pixels:
    """The result is valid until this thread's next call with the same scratch."""
    width, height = image.size
    planes = scratch.array("Pillow bands", (3, height * width), np.uint8)
    for plane, band in zip(planes, "RGB", strict=True):
        np.copyto(plane, np.frombuffer(image.tobytes("raw", band), np.uint8))
    pixels = planes.reshape(3, height, width).transpose(1, 2, 0)
    if width != size.width:
        pixels = _one_pass(pixels, unchanged(height), _axis(width, size.width), scratch)
    if height != size.height:
        pixels = _one_pass(pixels, _axis(height, size.height), unchanged(size.width), scratch)
    return pixels


def _one_pass(pixels: Pixels, down: Axis, across: Axis, scratch: Scratch) -> Pixels:
    name = "Pillow down" if down.resizes else "Pillow across"
    out = scratch.array(name, (3, down.outputs, across.outputs), np.uint8)
    with serial_torch():
        bound = estimate.error_bound(down, across)
        doubtful = estimate.round_into(pixels, down, across, out, bound, scratch)
    for start in range(0, len(doubtful.rows), _PLACES_AT_ONCE):
        places = doubtful.some(slice(start, start + _PLACES_AT_ONCE))
        patches = estimate.patches_at(pixels, down, across, places)
        weights = down.weights[places.rows], across.weights[places.columns]
        # Doubles hold these sums exactly.
        out[places] = np.floor(estimate.weighted_sums(patches, *weights) + 0.5).clip(0, 255)
    return out.transpose(1, 2, 0)


@functools.lru_cache(maxsize=64)
def agrees(source: Size, target: Size) -> bool:
    """Whether this Pillow gives the same for these sizes, tried on noise, which hides nothing."""
    noise = np.random.default_rng(0).bytes(source.height * source.width * 3)
    image = Image.frombytes("RGB", source[::-1], noise)
    right = image.resize(target[::-1], Image.Resampling.BICUBIC)
    return np.array_equal(resize(image, target, Scratch()), np.asarray(right))
