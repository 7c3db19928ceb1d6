"""libjpeg-turbo by way of simplejpeg, which passes on the warnings that Pillow discards.

simplejpeg bundles a libjpeg of its own. So its pixels are used only in a process where they have
proved to be Pillow's; its warnings are used in any.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import simplejpeg
from PIL import Image

from qwen_vl_safe._formats.jpeg import END, is_lossless, walk
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels

# For each of Pillow's modes: libjpeg's colours, their channels, and Pillow's name for that layout.
_LAYOUTS = {"L": ("GRAY", 1, "L"), "RGB": ("RGBX", 4, "RGBX"), "CMYK": ("CMYK", 4, "CMYK;I")}
_COLOURS = {1: "GRAY", 3: "RGB", 4: "RGBX"}  # by the number of channels


class JpegWarningError(Exception):
    """libjpeg's first warning or error about a file. Many of its warnings are harmless."""


def decode_into(data: bytes, pixels: Pixels) -> None:
    """Fills a grey, RGB or RGBX array. Not from CMYK, which Pillow converts otherwise."""
    _decode(data, pixels, _COLOURS[pixels.shape[2]])


def decode(data: bytes, mode: str, size: Size) -> Image.Image:
    """The picture, given the mode and size in which Pillow opens it."""
    colours, channels, _ = _LAYOUTS[mode]
    pixels = np.empty((*size, channels), np.uint8)
    _decode(data, pixels, colours)
    return _as_image(pixels, mode)


def decode_reduced(data: bytes, mode: str, stored: Size, size: Size) -> Image.Image:
    """As ``decode``, at a ``size`` that is a half, quarter or eighth of the stored one.

    libjpeg cannot reduce a lossless file, and simplejpeg then lets it write the whole picture into
    the room of the reduced one. So there is room for the whole, by libjpeg's own reading of the
    header. Memory that is never written costs nothing.
    """
    if is_lossless(data):
        raise JpegWarningError("a lossless file cannot be reduced")
    colours, channels, _ = _LAYOUTS[mode]
    with _translating():
        height, width, stored_colours, _ = simplejpeg.decode_jpeg_header(data)
        if (height, width) != stored or (stored_colours in ("CMYK", "YCCK")) != (mode == "CMYK"):
            raise JpegWarningError("libjpeg and Pillow disagree about the header")
        room = np.empty((*stored, channels), np.uint8)
        pixels = simplejpeg.decode_jpeg(
            data, colours, min_height=size.height, min_width=size.width, buffer=room, strict=True
        )
    return _as_image(pixels, mode)


def read_scans(data: bytes, size: Size) -> None:
    """Decodes a file of that size for the warnings alone."""
    _decode(data, np.empty((*size, 1), np.uint8), "GRAY")


def _decode(data: bytes, pixels: Pixels, colours: str) -> None:
    with _translating():
        decoded = simplejpeg.decode_jpeg(data, colours, buffer=pixels, strict=True)
    if decoded.shape != pixels.shape:
        raise JpegWarningError("libjpeg and Pillow disagree about the header")


@contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError) as error:  # the latter for a subsampling that it cannot name
        raise JpegWarningError(str(error)) from error


def _as_image(pixels: Pixels, mode: str) -> Image.Image:
    height, width = pixels.shape[:2]
    image = Image.new(mode, (width, height), None)
    image.frombytes(pixels.data, "raw", _LAYOUTS[mode][2])
    return image


@functools.cache
def matches_pillow() -> bool:
    for data in _trial_files():
        right = Image.open(io.BytesIO(data))
        if decode(data, right.mode, Size(right.height, right.width)).tobytes() != right.tobytes():
            return False
    return True


def decodes_like_pillow(decode_rgb: Callable[[bytes], Pixels]) -> bool:
    """Whether a framework's decoder gives Pillow's RGB for colour and grey files."""
    for data in _trial_files():
        right = Image.open(io.BytesIO(data))
        if right.mode == "CMYK":
            continue
        if not np.array_equal(decode_rgb(data), np.asarray(right.convert("RGB"))):
            return False
    return True


def _trial_files() -> Iterator[bytes]:
    """A file for each step in which builds of libjpeg differ. Saturated noise hides nothing."""
    noise = np.random.default_rng(0).integers(-64, 320, (37, 43, 3)).clip(0, 255).astype(np.uint8)

    def saved(mode: str, **settings: object) -> bytes:
        Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), "JPEG", **settings)
        return file.getvalue()

    for subsampling in ("4:4:4", "4:2:2", "4:2:0"):
        yield saved("RGB", subsampling=subsampling)
    yield saved("L")
    yield saved("CMYK")
    progressive = saved("RGB", progressive=True)
    yield progressive
    yield progressive[: walk(progressive).scans[0].end] + END  # its blocks are smoothed
