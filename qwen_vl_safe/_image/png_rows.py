"""Decodes a sound PNG to Pillow's pixels, in a little over half of Pillow's time.

A PNG's rows are filtered and then deflated. libdeflate is the quickest to inflate them, and FFmpeg
the quickest to undo the filters. So FFmpeg gets the inflated rows, band by band, as PNGs that are
not compressed. It is told nothing of colours: what the bytes mean is left to Pillow.

Any file that is out of the ordinary is declined. Pillow then decodes it, or says what is wrong.
"""

from __future__ import annotations

import logging
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import av
import deflate
import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from qwen_vl_safe._image import png
from qwen_vl_safe._image.colour import grey_as_rgb
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe.errors import DecodeError, is_machine_fault, summary_of

_MOST_BYTES = 1 << 28  # a deadline cannot stop this way of decoding
_NO_FILTER, _FILTERS = 0, set(range(5))
# Filters work on whole bytes. For so many of them to a pixel: a bit depth and a colour type.
_CARRIERS = {1: (8, 0), 2: (8, 4), 3: (8, 2), 4: (8, 6), 6: (16, 2), 8: (16, 6)}
_PLAIN_LAYOUTS = ("L", "RGB", "RGBA")  # Pillow's names
_BAND_BYTES, _LEAST_BAND_ROWS = 1 << 19, 8  # a band's copies stay in the processor's cache
_NO_CHECKSUM = bytes(4)

_logger = logging.getLogger("qwen_vl_safe")


@dataclass(frozen=True)
class Rows:
    """The unfiltered rows of the file that Pillow has opened as ``header``."""

    header: PngImagePlugin.PngImageFile
    values: NDArray[np.uint8]  # height x bytes
    is_plain: bool  # 8-bit grey, RGB or RGBA, of which the header says all that there is to say

    def pixels(self) -> Pixels:
        """A plain file's RGB or RGBA, in the rows' own memory. Grey is a view of one plane."""
        pixels = self.values.reshape(self.header.height, self.header.width, -1)
        return grey_as_rgb(pixels) if self.header.mode == "L" else pixels

    def preload(self) -> None:
        """Has Pillow load the header from these rows. It still reads the other chunks itself."""
        (tile,) = self.header.tile
        raw_tile = ("raw", *tile[1:])
        bands = (self.values[band].tobytes() for band in _bands(*self.values.shape))
        attributes = vars(self.header)
        attributes["tile"] = [raw_tile if type(tile) is tuple else type(tile)(*raw_tile)]
        attributes["load_read"] = lambda _: next(bands)
        try:
            self.header.load()
        finally:
            del attributes["load_read"]


def read_rows(header: Image.Image, data: bytes, only_plain: bool = False) -> Rows | None:
    """``header`` was just opened on ``data``, and is within the job's limits."""
    if not isinstance(header, PngImagePlugin.PngImageFile):
        return None
    if [tile[1] for tile in header.tile] != [(0, 0, *header.size)]:
        return None
    chunks = list(png.chunks_of(data))
    if not png.is_ordinary(chunks):
        return None
    is_plain = (
        header.tile[0][3] in _PLAIN_LAYOUTS
        and "transparency" not in header.info
        and chunks[-2].kind == b"IDAT"  # a chunk after the pixels may hold an orientation
    )
    if only_plain and not is_plain:
        return None
    bits = png.bits_per_pixel(chunks[0].payload)
    compressed = b"".join(chunk.payload for chunk in chunks if chunk.kind == b"IDAT")
    row_bytes, pixel_bytes = (header.width * bits + 7) // 8, (bits + 7) // 8
    try:
        values = _decode(compressed, header.height, row_bytes, pixel_bytes)
    except (deflate.DeflateError, av.FFmpegError) as error:
        if is_machine_fault(error):
            raise
        _logger.debug("a PNG is left to Pillow: %s", summary_of(error))
        return None
    return None if values is None else Rows(header, values, is_plain)


def _decode(
    compressed: bytes, height: int, row_bytes: int, pixel_bytes: int
) -> NDArray[np.uint8] | None:
    stride = 1 + row_bytes  # a row starts with its filter's number
    if height * stride > _MOST_BYTES:
        return None
    filtered = deflate.zlib_decompress(compressed, height * stride)  # this verifies the checksum
    filters = set(filtered[::stride])
    # The checksums hold, so it was written like this. Pillow may leave the rest black, unnoticed.
    if len(filtered) < height * stride:
        raise DecodeError(f"the PNG holds only {len(filtered) // stride} of its {height} rows")
    if not filters <= _FILTERS:
        raise DecodeError(f"a row of the PNG has the unknown filter {max(filters)}")
    if filters == {_NO_FILTER}:  # as is usual with a palette
        return np.frombuffer(filtered, np.uint8).reshape(height, stride)[:, 1:]
    return _unfiltered(filtered, row_bytes, pixel_bytes)


def _unfiltered(filtered: bytearray, row_bytes: int, pixel_bytes: int) -> NDArray[np.uint8]:
    stride = 1 + row_bytes
    height = len(filtered) // stride
    # The rows take the place of the filtered ones, since fresh memory costs as much as decoding.
    rows = np.frombuffer(filtered, np.uint8, height * row_bytes).reshape(height, row_bytes)
    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count = 1
    above = bytes(row_bytes)  # a filter may refer to the row above, so that leads each band
    for band in _bands(height, row_bytes):
        own_rows = memoryview(filtered)[band.start * stride : band.stop * stride]
        packet = _stored_png(bytes([_NO_FILTER]) + above + own_rows, row_bytes, pixel_bytes)
        (frame,) = decoder.decode(packet)
        plane: Any = frame.planes[0]
        rows[band] = np.frombuffer(plane, np.uint8).reshape(frame.height, -1)[1:, :row_bytes]
        above = rows[band][-1].tobytes()
    return rows


def _bands(height: int, row_bytes: int) -> Iterator[slice]:
    count = max(_LEAST_BAND_ROWS, _BAND_BYTES // row_bytes)
    return (slice(top, top + count) for top in range(0, height, count))


def _stored_png(filtered: bytes, row_bytes: int, pixel_bytes: int) -> Any:
    """A packet for FFmpeg, which does not look at the chunks' checksums."""
    size = row_bytes // pixel_bytes, len(filtered) // (1 + row_bytes)
    description = struct.pack(">IIBB3x", *size, *_CARRIERS[pixel_bytes])
    stream = deflate.zlib_compress(filtered, 0)
    pieces: list[bytes | bytearray] = [png.SIGNATURE]
    for kind, body in ((b"IHDR", description), (b"IDAT", stream), (b"IEND", b"")):
        pieces += struct.pack(">I4s", len(body), kind), body, _NO_CHECKSUM
    packet = av.Packet(b"".join(pieces))
    packet.is_keyframe = True  # or FFmpeg would add the band before to it
    return packet
