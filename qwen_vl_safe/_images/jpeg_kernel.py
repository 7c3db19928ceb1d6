"""The usual kind of JPEG by the compiled kernel, and the self-test that it gives Pillow's pixels.

Headers are read here, so that C sees only tables and coded bits. Whatever is unusual or wrong in
them is left to Pillow, which therefore decides every error.
"""

from __future__ import annotations

import functools
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from qwen_vl_safe._images import jpeg_structure
from qwen_vl_safe._images.jpeg_structure import (
    AC_TABLE,
    HUFFMAN_TABLES,
    SEQUENTIAL_HUFFMAN,
    START_OF_SCAN,
)
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._resize.extension import why_unavailable

Tables = tuple[bytes, bytes, bytes]  # a component's quantisation steps, DC codes and AC codes

_QUANTISATION_TABLES, _RESTART_INTERVAL, _ADOBE = 0xDB, 0xDD, 0xEE
_METADATA = frozenset((*range(0xE0, 0xF0), 0xFE))
_TABLE_NUMBERS = frozenset(kind | number for kind in (0, AC_TABLE) for number in range(4))
_ADOBE_TRANSFORM_AT, _ADOBE_YCC = 11, b"\1"
_EVERY_COEFFICIENT = b"\0\x3f\0"  # how the header of a sequential scan ends
_LUMA_SAMPLINGS = {0x11: (1, 1), 0x21: (2, 1), 0x22: (2, 2)}
_FULL_MCU = 0x11  # the sampling of a component with one block in each MCU
_LONGEST_SIDE = 65500  # libjpeg's limit


class _Scan(NamedTuple):
    """The kernel's arguments."""

    start: int
    luma: Tables
    cb: Tables
    cr: Tables
    sampling: tuple[int, int]
    restart_interval: int


def decode_into(pixels: Pixels, data: bytes) -> bool:
    """Fill an RGBX array of the JPEG's size. False if that is left to Pillow."""
    return matches_pillow() and _decode_into(pixels, data)


@functools.cache
def matches_pillow() -> bool:
    """Not so if Pillow is built on another libjpeg. Saturated noise hides no difference."""
    if why_unavailable():
        return False
    noise = np.random.default_rng(0).integers(-64, 320, (37, 43, 3)).clip(0, 255).astype(np.uint8)
    pixels = np.empty((37, 43, 4), np.uint8)
    for subsampling in ("4:4:4", "4:2:2", "4:2:0"):
        Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        right = np.asarray(Image.open(file))
        if not (_decode_into(pixels, file.getvalue()) and np.array_equal(pixels[..., :3], right)):
            return False
    return True


def _decode_into(pixels: Pixels, data: bytes) -> bool:
    from qwen_vl_safe._resize import _kernels

    scan = _plain_scan(data, *pixels.shape[:2])
    return scan is not None and _kernels.decode_jpeg(data, *scan, pixels)


def _plain_scan(data: bytes, height: int, width: int) -> _Scan | None:
    steps: dict[int, bytes] = {}
    codes: dict[int, bytes] = {}
    frame, interval, expected = b"", 0, 2
    for marker, position, start, end in jpeg_structure.header(data):
        payload = data[start:end]
        if position != expected:
            return None
        expected = end
        if marker == _QUANTISATION_TABLES and len(payload) % 65 == 0:
            steps |= {payload[at]: payload[at + 1 : at + 65] for at in range(0, len(payload), 65)}
        elif marker == HUFFMAN_TABLES and (tables := _whole_huffman_tables(payload)):
            codes |= tables
        elif marker == _RESTART_INTERVAL and len(payload) == 2:
            interval = int.from_bytes(payload, "big")
        elif marker in SEQUENTIAL_HUFFMAN and not frame and _is_ycc(payload, height, width):
            frame = payload
        elif marker == START_OF_SCAN and frame and _covers(payload, frame):
            ycc = _tables(frame, payload, steps, codes)
            return ycc and _Scan(end, *ycc, _LUMA_SAMPLINGS[frame[7]], interval)
        elif marker not in _METADATA or _names_other_colours(marker, payload):
            return None
    return None


def _whole_huffman_tables(payload: bytes) -> dict[int, bytes] | None:
    tables = list(jpeg_structure.huffman_tables(payload))
    is_whole = all(16 < len(table) == 16 + sum(table[:16]) <= 16 + 256 for _, table in tables)
    return dict(tables) if is_whole else None


def _is_ycc(frame: bytes, height: int, width: int) -> bool:
    """|bits|height|width|components|, and then |name|sampling|table| for each component."""
    return (
        len(frame) == 15
        and max(height, width) <= _LONGEST_SIDE
        and frame[:6] == bytes((8, *divmod(height, 256), *divmod(width, 256), 3))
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
