"""JPEGs: salvaging a damaged one, and the short cuts for decoding a sound one.

Salvage notices a cut or zeroed file and recovers its good part, whatever Pillow's globals say. A
sound colour file can be decoded straight into the memory where its pixels are wanted, or, with
``resize="fast"``, at a half, quarter or eighth of its size.
"""

from __future__ import annotations

import functools
import io
import logging
import math
import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, JpegImagePlugin

from qwen_vl_safe._formats.jpeg import END, JpegScan, first_scan_start, walk
from qwen_vl_safe._image.salvage import DETAIL_WEIGHT, Salvage
from qwen_vl_safe._kernels.jpeg import BaselineJpeg, baseline_jpeg, matches_pillow
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe.errors import DecodeError

if TYPE_CHECKING:
    from qwen_vl_safe._kernels.resize import ImageKernel


_FILLER = bytes(range(37, 251, 3)) * 8
_BLOCK_ROWS = 16
_HEAD_BYTES, _MOST_RESTARTS = 256, 16
_ZEROS, _ZEROS_IF_FLAT = bytes(32), bytes(512)
_NOT_ZERO = re.compile(rb"[^\0]")
_ANY_MARKER = re.compile(rb"\xff[^\0]")
_LAST_BYTES = 64
_MOST_SCANS_EXAMINED = 32  # each can cost a few decodes


_logger = logging.getLogger("qwen_vl_safe")


def salvage(data: bytes) -> Salvage | None:
    """None if the file reaches its end marker, and nothing shows damage before that."""
    size = len(data)
    for _ in range(_MOST_RESTARTS):
        if not (restart := _restart(data)):
            break
        data = data[restart:]
    return _salvage(data) or (Salvage(data, 0.0, 0.0) if len(data) < size else None)


def _salvage(data: bytes) -> Salvage | None:
    has_zeroed_scan = _ZEROS in data and data.find(_ZEROS, first_scan_start(data)) >= 0
    if data.endswith(END) and not has_zeroed_scan:
        return None
    data = data.rstrip(b"\0")  # what a pre-allocated download leaves
    structure = walk(data)
    for scan in structure.scans[:_MOST_SCANS_EXAMINED]:
        if (zeroed := _zeroed_from(data, scan)) is not None:
            data = data[:zeroed]
            structure = walk(data)
            break
    if structure.is_complete:
        return None
    if not structure.scans:
        raise DecodeError("the JPEG is cut off inside its header, before any pixels")
    # A cut between scans leaves half a table behind, which would fail the whole decode.
    usable = data[: structure.scans[-1].end].rstrip(b"\xff")
    image = _decode(usable + END)
    unfinished = _unfinished_rows(image, usable) if structure.scans[-1].end == len(data) else 0.0
    if not structure.progressive:
        return Salvage(usable + END, unfinished, unfinished)
    lost_rows = unfinished if len(structure.scans) == 1 else 0.0
    refined = [scan.components * scan.coefficients * scan.is_last_bit for scan in structure.scans]
    detail = 1 - (sum(refined) - refined[-1] * unfinished) / (64 * len(image.getbands()))
    lost = lost_rows + (1 - lost_rows) * DETAIL_WEIGHT * min(max(detail, 0.0), 1.0)
    return Salvage(usable + END, lost_rows, lost)


def _restart(data: bytes) -> int:
    """Where the file starts again, if a download was appended to its own first part; else 0."""
    again = data.find(data[:_HEAD_BYTES], _HEAD_BYTES, len(data) // 2 + _HEAD_BYTES)
    if again < 0 or data.endswith(END, 0, again):
        return 0
    return again if data.startswith(data[:again], again) else 0


def _zeroed_from(data: bytes, scan: JpegScan) -> int | None:
    """Where the scan is overwritten with zeros, which decode as well as any other bits.

    Zeros spell the first code of a Huffman table over and over. With most tables, no picture does
    that. With one that was fitted to a flat picture they mean "the same block again", and then
    only the count of blocks can tell.
    """
    if scan.zeros == "anything":
        return None
    run = _ZEROS_IF_FLAT if scan.zeros == "flat" else _ZEROS
    end = scan.start
    while (start := data.find(run, end, scan.end)) >= 0:
        after = _NOT_ZERO.search(data, start)
        end = after.start() if after else len(data)
        if not _ANY_MARKER.match(data, end):  # before a marker, they are padding
            is_wrong = scan.zeros == "nothing" or _miscounts_blocks(data, scan)
            return start if is_wrong else None
    return None


def _miscounts_blocks(data: bytes, scan: JpegScan) -> bool:
    """Whether the scan's bytes and the picture's blocks fail to end together.

    bytes    |--------------|          noise in place of the last bytes changes the picture,
    blocks   |--------------|          and noise after them does not
    blocks   |---------|               the last bytes are never reached
    blocks   |-------------------|     noise after the last bytes is decoded
    """
    coded = data[: scan.end]
    noisy_end = coded[: max(scan.start, len(coded.rstrip(b"\0")) - _LAST_BYTES)].rstrip(b"\xff")
    if scan.zeros == "flat":  # nothing codes in fewer bits, so there can only be too many blocks
        return all(_look_alike(coded, noisy_end + _FILLER, scale) for scale in (8, 1))
    runs_out = scan.end < len(data) and not _look_alike(coded, coded + _FILLER)
    return runs_out or _look_alike(coded, noisy_end + _FILLER)


def _look_alike(one: bytes, other: bytes, scale: int = 1) -> bool:
    return _decode(one + END, scale).tobytes() == _decode(other + END, scale).tobytes()


def _decode(data: bytes, scale: int = 1) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    if scale > 1:
        image.draft(None, (max(1, image.width // scale), max(1, image.height // scale)))
    image.load()
    return image


def _unfinished_rows(image: Image.Image, usable: bytes) -> float:
    """The share of rows that the last scan did not reach.

    Decoded again with noise in place of the missing bytes, those rows come out differently.
    """
    rows = np.asarray(image).reshape(image.height, -1)
    noisy = np.asarray(_decode(usable + _FILLER + END)).reshape(image.height, -1)
    reached = (rows == noisy).all(axis=1)
    if reached.all():  # also so when the cut falls just before a restart marker
        filled = np.flatnonzero((rows[:, -len(image.getbands()) :] != 128).any(axis=1))
        first_lost = int(filled[-1]) + 1 if len(filled) else 0
        if first_lost == image.height:
            return 0.0
    else:
        first_lost = int(reached.argmin()) + 1  # chroma smoothing reaches one row up
    return 1 - first_lost // _BLOCK_ROWS * _BLOCK_ROWS / image.height


# Decodes a sound colour JPEG straight into the memory where its pixels are wanted.
#
# Pillow's own images are cleared first, come in blocks that must be copied out again, and are
# turned upright by another copy. For a camera's photo that is nearly as much work as the decoding.


def decode_to_array(image: Image.Image, data: bytes) -> Pixels | None:
    """RGBX pixels, as stored, of the ``image`` that was opened on ``data`` and not yet loaded.

    None for any other image, and after any trouble: loading it as usual then says what is wrong.
    """
    if not _is_pending_jpeg(image):
        return None
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    if (plain := baseline_jpeg(data)) and plain.decode_into(pixels):
        return pixels
    return _decoded(image.size, data, pixels) if _decodes_in_place() else None


def decode_resized(
    image: Image.Image, data: bytes, size: Size, kernel: ImageKernel
) -> Image.Image | None:
    """As ``decode_to_array`` and then the ``kernel``, in one pass. None if that cannot be."""
    from qwen_vl_safe._kernels.pillow_memory import shared_pixels

    plain = baseline_jpeg(data) if _is_pending_jpeg(image) else None
    if (
        plain is None
        or plain.size != (image.height, image.width)
        or max(size) > kernel.longest_side
    ):
        return None
    resized = Image.new("RGB", (size.width, size.height), None)
    if (pixels := shared_pixels(resized)) is None:
        return None
    return resized if plain.resize_into(pixels, kernel.down_first(plain.size, size)) else None


def preload(image: Image.Image, plain: BaselineJpeg) -> bool:
    """Load, by the kernel, an ``image`` that was just opened on that file. False if it is not."""
    if not (type(image) is JpegImagePlugin.JpegImageFile and matches_pillow()):
        return False
    from qwen_vl_safe._kernels.pillow_memory import shared_pixels

    decoded = Image.new("RGB", image.size, None)
    if (pixels := shared_pixels(decoded)) is None or not plain.decode_into(pixels):
        return False
    image.im, image.tile, image.readonly = decoded.im, [], 0  # as any format's plugin leaves them
    return True


def _is_pending_jpeg(image: Image.Image) -> bool:
    return (
        isinstance(image, JpegImagePlugin.JpegImageFile)
        and image.mode == "RGB"
        and bool(image.tile)
    )


def _decoded(size: tuple[int, int], data: bytes, pixels: Pixels) -> Pixels | None:
    try:
        view = Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", 0, 1)
        view.frombytes(data, "jpeg", "RGB", "")
    except (ValueError, OSError) as error:
        _logger.debug("a JPEG is left to Pillow's usual way of loading: %s", error)
        return None
    return pixels


@functools.cache
def _decodes_in_place() -> bool:
    """Pillow does not promise to write into the buffer under an image, rather than a copy."""
    noise = np.random.default_rng(0).integers(0, 256, (11, 13, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    pixels = _decoded((13, 11), file.getvalue(), np.zeros((11, 13, 4), np.uint8))
    return pixels is not None and np.array_equal(pixels[..., :3], np.asarray(Image.open(file)))


class _Reduction(NamedTuple):
    """Fitted on photographs, rendered film, text and noise."""

    scale: int
    least_margin: float  # the pixels a side that must remain for each one of the output
    error_per_detail: float  # the mean error that a unit of fine detail causes
    detail_per_density: float  # a high guess at that detail, from the file's size

    def error(self, detail: float, margin: float) -> float:
        return self.error_per_detail * (detail + _ROUNDING_AS_DETAIL) / margin


_REDUCTIONS = (
    _Reduction(8, 2.5, 0.09, 3.3),
    _Reduction(4, 2.5, 0.08, 3),
    _Reduction(2, 1.7, 0.066, 2.3),
)
_ROUNDING_AS_DETAIL = 4.0
_MOST_ERROR = 0.5
_MOST_COLOUR_DETAIL = 2.5  # sharp coloured edges suffer more, as chroma is no longer smoothed
_MOST_DENSITY = 10  # photographs have about 6; past this, unpacking the bits is most of the work
_SAMPLED_ROWS = 48


def decode_reduced(
    blob: Blob, stored: Size, target: Size, kernels: bool = False
) -> Image.Image | None:
    """None if the picture has to be decoded in full to stay within fast mode's error.

    A reduced decode that proves too coarse wastes more time than a good one saves. So one is begun
    only if the file's size says that it will pass.
    """
    shrink = min(stored.height / target.height, stored.width / target.width)
    # A partial last pixel would shift the picture when it is resized.
    possible = [
        each
        for each in _REDUCTIONS
        if shrink / each.scale >= each.least_margin and math.gcd(*stored) % each.scale == 0
    ]
    # The kernel decodes in full as fast as Pillow does at an eighth.
    if not possible or (kernels and matches_pillow() and baseline_jpeg(blob.read())):
        return None
    image = Image.open(blob.cursor())  # type: ignore[arg-type]
    density = _density(image, blob.size)
    if density > _MOST_DENSITY:
        return None
    for reduction in possible:
        margin = shrink / reduction.scale
        if reduction.error(reduction.detail_per_density * density, margin) < _MOST_ERROR:
            image.draft(None, (stored.width // reduction.scale, stored.height // reduction.scale))
            image.load()
            detail, colour_detail = _fine_detail(image)
            passes = reduction.error(detail, margin) < _MOST_ERROR
            return image if passes and colour_detail / margin < _MOST_COLOUR_DETAIL else None
    return None


def _density(image: Image.Image, file_bytes: int) -> float:
    """Bits a pixel, scaled so that a picture gives about the same at any JPEG quality."""
    steps = getattr(image, "quantization", {}).get(0) or [255]
    return 8 * file_bytes / (image.width * image.height) * math.sqrt(sum(steps) / len(steps))


def _fine_detail(image: Image.Image) -> tuple[float, float]:
    """The mean size of second differences, in all channels and between them, on some rows."""
    tops = np.linspace(0, image.height - 3, _SAMPLED_ROWS).astype(int).tolist()
    crops = [image.crop((0, top, image.width, top + 3)).convert("RGB") for top in tops]
    strips = np.array([np.asarray(crop) for crop in crops], np.int16)
    both = [np.diff(strips, 2, axis=1), np.diff(strips[:, 1], 2, axis=1)]
    detail = sum(np.abs(each).mean() for each in both) / 2
    return float(detail), float(sum(np.abs(np.diff(each)).mean() for each in both) / 2)
