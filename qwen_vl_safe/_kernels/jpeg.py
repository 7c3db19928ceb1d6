"""Baseline JPEGs by the compiled kernel, and the self-test that it gives Pillow's pixels.

Headers are read here, so that C sees only tables and coded bits. Whatever is unusual or wrong in
them is left to Pillow, which therefore decides every error.
"""

from __future__ import annotations

import functools
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from qwen_vl_safe._formats.jpeg import (
    AC_TABLE,
    HUFFMAN_TABLES,
    METADATA,
    QUANTISATION_TABLES,
    RESTART_INTERVAL,
    SEQUENTIAL_HUFFMAN,
    SIGNATURE,
    START_OF_SCAN,
    header,
    huffman_tables,
)
from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels

Tables = tuple[bytes, bytes, bytes]  # a component's quantisation steps, DC codes and AC codes

_ADOBE = 0xEE
_TABLE_NUMBERS = frozenset(kind | number for kind in (0, AC_TABLE) for number in range(4))
_ADOBE_TRANSFORM_AT, _ADOBE_YCC = 11, b"\1"
_EVERY_COEFFICIENT = b"\0\x3f\0"  # how the header of a sequential scan ends
_LUMA_SAMPLINGS = {0x11: (1, 1), 0x21: (2, 1), 0x22: (2, 2)}
_FULL_MCU = 0x11  # the sampling of a component with one block in each MCU
_LONGEST_SIDE = 65500  # libjpeg's limit


class _KernelArguments(NamedTuple):
    start: int
    size: Size
    luma: Tables
    cb: Tables
    cr: Tables
    sampling: tuple[int, int]
    restart_interval: int


class BaselineJpeg(NamedTuple):
    """A file with a header that the kernel can take. Its coded bits may still be damaged."""

    data: bytes
    scan: _KernelArguments

    @property
    def size(self) -> Size:
        return self.scan.size

    def decode_into(self, pixels: Pixels) -> bool:
        """Fill an RGB or RGBX array of its size. False if that is left to Pillow."""
        return pixels.shape[:2] == self.size and matches_pillow() and _run_kernel(self, pixels)

    def resize_into(self, rgbx: Pixels, down_first: bool) -> bool:
        """Decodes and resizes in one pass, so that the rows stay in the processor's cache."""
        return matches_pillow() and _run_kernel(self, rgbx, down_first)


@functools.cache
def matches_pillow() -> bool:
    """Whether the kernel gives Pillow's pixels. It does not if Pillow uses another libjpeg.

    Saturated noise hides no difference.
    """
    if why_unavailable():
        return False
    noise = np.random.default_rng(0).integers(-64, 320, (37, 43, 3)).clip(0, 255).astype(np.uint8)
    for subsampling in ("4:4:4", "4:2:2", "4:2:0"):
        Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        jpeg, pixels = baseline_jpeg(file.getvalue()), np.empty_like(noise)
        right = np.asarray(Image.open(file))
        if not (jpeg and _run_kernel(jpeg, pixels) and np.array_equal(pixels, right)):
            return False
    return True


def _run_kernel(jpeg: BaselineJpeg, pixels: Pixels, down_first: bool = False) -> bool:
    from qwen_vl_safe._kernels import _native

    return _native.decode_jpeg(jpeg.data, *jpeg.scan, pixels, down_first)


def baseline_jpeg(data: bytes) -> BaselineJpeg | None:
    """The file's parsed header, or None if it is not a baseline JPEG that the kernel can take."""
    if not data.startswith(SIGNATURE):
        return None
    steps: dict[int, bytes] = {}
    codes: dict[int, bytes] = {}
    frame, interval, expected = b"", 0, 2
    for marker, position, start, end in header(data):
        payload = data[start:end]
        if position != expected:
            return None
        expected = end
        if marker == QUANTISATION_TABLES and len(payload) % 65 == 0:
            steps |= {payload[at]: payload[at + 1 : at + 65] for at in range(0, len(payload), 65)}
        elif marker == HUFFMAN_TABLES and (tables := _whole_huffman_tables(payload)):
            codes |= tables
        elif marker == RESTART_INTERVAL and len(payload) == 2:
            interval = int.from_bytes(payload, "big")
        elif marker in SEQUENTIAL_HUFFMAN and not frame and _is_ycc(payload):
            frame = payload
        elif marker == START_OF_SCAN and frame and _covers(payload, frame):
            if (ycc := _tables(frame, payload, steps, codes)) is None:
                return None
            scan = _KernelArguments(end, _size(frame), *ycc, _LUMA_SAMPLINGS[frame[7]], interval)
            return BaselineJpeg(data, scan)
        elif marker not in METADATA or _names_other_colours(marker, payload):
            return None
    return None


@functools.lru_cache(maxsize=16)  # most files have the standard's tables
def _whole_huffman_tables(payload: bytes) -> dict[int, bytes] | None:
    tables = list(huffman_tables(payload))
    is_whole = all(16 < len(table) == 16 + sum(table[:16]) <= 16 + 256 for _, table in tables)
    return dict(tables) if is_whole else None


def _size(frame: bytes) -> Size:
    return Size(int.from_bytes(frame[1:3], "big"), int.from_bytes(frame[3:5], "big"))


def _is_ycc(frame: bytes) -> bool:
    """|bits|height|width|components|, and then |name|sampling|table| for each component."""
    return (
        len(frame) == 15
        and (frame[0], frame[5]) == (8, 3)
        and all(0 < side <= _LONGEST_SIDE for side in _size(frame))
        and frame[6::3] in (b"\1\2\3", b"\0\1\2")
        and frame[7] in _LUMA_SAMPLINGS
        and frame[10] == frame[13] == _FULL_MCU
    )


def _covers(scan: bytes, frame: bytes) -> bool:
    """|components|, then |name|DC table, AC table| for each, and then the coefficients."""
    return scan[:1] == b"\3" and scan[1:7:2] == frame[6::3] and scan[7:] == _EVERY_COEFFICIENT


def _tables(
    frame: bytes, scan: bytes, steps: dict[int, bytes], codes: dict[int, bytes]
) -> tuple[Tables, Tables, Tables] | None:
    """A missing table is given as an empty one, which the kernel declines."""
    if max(steps, default=0) > 3 or not codes.keys() <= _TABLE_NUMBERS:  # 16-bit steps, or nonsense
        return None
    luma, cb, cr = (
        (
            steps.get(step_table, b""),
            codes.get(both >> 4, b""),
            codes.get(AC_TABLE | both & 15, b""),
        )
        for step_table, both in zip(frame[8::3], scan[2:7:2], strict=True)
    )
    return luma, cb, cr


def _names_other_colours(marker: int, payload: bytes) -> bool:
    is_adobes = marker == _ADOBE and payload.startswith(b"Adobe")
    return is_adobes and not payload.startswith(_ADOBE_YCC, _ADOBE_TRANSFORM_AT)
