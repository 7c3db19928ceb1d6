"""Notices a cut or corrupt PNG and rebuilds a well-formed one from its good rows."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from qwen_vl_safe._image.salvage import DETAIL_WEIGHT, Grid, Salvage
from qwen_vl_safe.errors import DecodeError

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf")
_LARGE_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_SPARE_CHUNKS = (
    *(b"bKGD", b"cHRM", b"cICP", b"cLLI", b"cLLi", b"gAMA", b"hIST", b"mDCV", b"mDCv"),
    *(b"oFFs", b"pHYs", b"sBIT", b"sPLT", b"sRGB", b"tIME"),
)
_ANIMATION_CHUNKS = {b"acTL", b"fcTL", b"fdAT"}
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_INFLATE_STEP = 1024
# Adam7: each pass's first column and row, and its steps across and down.
_PASSES = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)


class _Chunk(NamedTuple):
    kind: bytes
    payload: memoryview
    checksum: bytes

    @property
    def whole(self) -> bool:
        return len(self.checksum) == 4

    @property
    def checksum_matches(self) -> bool:
        return zlib.crc32(self.payload, zlib.crc32(self.kind)).to_bytes(4, "big") == self.checksum


def chunks_of(data: bytes) -> Iterator[_Chunk]:
    view, position = memoryview(data), len(SIGNATURE)
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        end = position + 8 + length
        yield _Chunk(kind, view[position + 8 : end], data[end : end + 4])
        if kind == b"IEND":
            return
        position = end + 4


def is_ordinary(chunks: list[_Chunk]) -> bool:
    """Whether it is one still that is not interlaced, with one unbroken run of pixel chunks."""
    kinds = [chunk.kind for chunk in chunks]
    if kinds[0] != b"IHDR" or kinds.count(b"IHDR") > 1 or kinds[-1] != b"IEND":
        return False
    if any(chunks[0].payload[12:13]):
        return False
    if b"IDAT" not in kinds or _ANIMATION_CHUNKS.intersection(kinds):
        return False
    first, count = kinds.index(b"IDAT"), kinds.count(b"IDAT")
    return set(kinds[first : first + count]) == {b"IDAT"}


def bits_per_pixel(description: memoryview) -> int:
    """From the payload of the IHDR chunk."""
    depth, colour = description[8:10]
    return depth * _CHANNELS[colour]


def _assemble(header_chunks: list[_Chunk], compressed: bytes) -> bytes:
    parts = [(chunk.kind, bytes(chunk.payload)) for chunk in header_chunks]
    return SIGNATURE + b"".join(
        struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in [*parts, (b"IDAT", compressed), (b"IEND", b"")]
    )


def without_refused_metadata(data: bytes) -> bytes:
    """Pillow refuses text and colour profiles over 1 MB, and any chunk with a wrong checksum.

    The pixels need none of those that are left out here.
    """
    kept, position = [SIGNATURE], len(SIGNATURE)
    for chunk in chunks_of(data):
        end = position + 12 + len(chunk.payload)
        is_spare = chunk.kind in _SPARE_CHUNKS and chunk.whole
        if not (chunk.kind in _LARGE_CHUNKS or (is_spare and not chunk.checksum_matches)):
            kept.append(data[position:end])
        position = end
    return b"".join(kept)


def salvage(data: bytes) -> Salvage | None:
    """What can be saved of a damaged PNG; None if it is whole.

    The caller must have checked its header against the limits.
    """
    chunks = list(chunks_of(data))
    pixel_chunks = [chunk for chunk in chunks if chunk.kind == b"IDAT"]
    ended = chunks[-1].kind == b"IEND" and chunks[-1].whole
    checksums_match = all(chunk.checksum_matches for chunk in pixel_chunks)
    if ended and checksums_match and is_ordinary(chunks):
        return None  # its rows are counted as they are decoded
    header = [chunk for chunk in chunks if chunk.kind in _PIXEL_CHUNKS and chunk.checksum_matches]
    width, height, interlaced = struct.unpack_from(">II4xB", header[0].payload)
    passes = []
    for x, y, across, down in _PASSES if interlaced else ((0, 0, 1, 1),):
        columns = len(range(x, width, across))
        stride = 1 + (columns * bits_per_pixel(header[0].payload) + 7) // 8
        passes.append((len(range(y, height, down)) if columns else 0, stride))
    expected = sum(rows * stride for rows, stride in passes)
    raw, verified = _inflate(b"".join(chunk.payload for chunk in pixel_chunks), expected)
    if (verified or checksums_match) and ended and len(raw) >= expected:
        return None  # zlib may vouch for the data under a careless writer's checksums
    if not verified:
        raw, _ = _inflate(_trusted_bytes(pixel_chunks, data), expected)
    good, whole_passes, rows_of_next = _whole_rows(len(raw), passes)
    rebuilt = _assemble(header, zlib.compress(raw[:good].ljust(expected, b"\0"), 0))
    missing = 1 - good / expected
    if not interlaced or not missing:
        return Salvage(rebuilt, missing, missing)
    if not whole_passes:
        raise DecodeError("the interlaced PNG is cut off before its first, coarsest pass ends")
    first_row = 2 * rows_of_next if whole_passes == len(_PASSES) - 1 else 0
    across, down = _PASSES[whole_passes][2:]  # the next pass would have filled in this grid
    grid = Grid(first_row, down, across)
    return Salvage(rebuilt, 0.0, DETAIL_WEIGHT * missing, grid)


def _whole_rows(byte_count: int, passes: list[tuple[int, int]]) -> tuple[int, int, int]:
    """The bytes that make whole rows, the passes they complete, and the rows of the next."""
    good = 0
    for number, (rows, stride) in enumerate(passes):
        present = min(rows, (byte_count - good) // stride)
        good += present * stride
        if present < rows:
            return good, number, present
    return good, len(passes), 0


def _trusted_bytes(pixel_chunks: list[_Chunk], data: bytes) -> bytes:
    """The pixel data up to the first corrupt chunk. A chunk that is only cut is kept."""
    trusted = []
    for chunk in pixel_chunks:
        if not chunk.checksum_matches:
            zero_tail = chunk is pixel_chunks[-1] and data.endswith(bytes(16))
            if zero_tail or not chunk.whole:
                trusted.append(bytes(chunk.payload).rstrip(b"\0"))
            break
        trusted.append(bytes(chunk.payload))
    return b"".join(trusted)


def _inflate(compressed: bytes, expected: int) -> tuple[bytes, bool]:
    """What inflates before any error, and whether the stream's own checksum was reached."""
    inflater, raw = zlib.decompressobj(), bytearray()
    for start in range(0, len(compressed), _INFLATE_STEP):
        try:
            raw += inflater.decompress(compressed[start : start + _INFLATE_STEP])
        except zlib.error:
            return bytes(raw), False
        if len(raw) > expected:
            break
    return bytes(raw), inflater.eof
