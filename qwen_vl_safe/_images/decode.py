"""From an image source to upright RGB pixels, with any damage measured."""

from __future__ import annotations

import functools
import io
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from qwen_vl_safe._images import jpeg, png
from qwen_vl_safe._images.arrays import from_array
from qwen_vl_safe._images.colour import to_rgb
from qwen_vl_safe._images.direct import decode_to_array
from qwen_vl_safe._images.reduced import decode_reduced
from qwen_vl_safe._images.salvage import Salvage, fill_gaps
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import check_source_size
from qwen_vl_safe._request.orientation import UPRIGHT, Orientation, Pixels, from_exif
from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._sources import identify
from qwen_vl_safe._sources.blob import Blob, Cursor, MemoryBlob
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._sources.streams import copy_stream, sole_use_of
from qwen_vl_safe.errors import (
    DecodeError,
    LimitError,
    VisionError,
    is_machine_fault,
    summary_of,
)
from qwen_vl_safe.options import is_chosen
from qwen_vl_safe.repairs import refuse_past

_logger = logging.getLogger("qwen_vl_safe")

_SALVAGERS = {"JPEG": jpeg.salvage, "MPO": jpeg.salvage, "PNG": png.salvage}
_TRANSPOSITIONS = {
    from_exif(2): Image.Transpose.FLIP_LEFT_RIGHT,
    from_exif(3): Image.Transpose.ROTATE_180,
    from_exif(4): Image.Transpose.FLIP_TOP_BOTTOM,
    from_exif(5): Image.Transpose.TRANSPOSE,
    from_exif(6): Image.Transpose.ROTATE_270,
    from_exif(7): Image.Transpose.TRANSVERSE,
    from_exif(8): Image.Transpose.ROTATE_90,
}
_ORIENTATION_CARRIERS = ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif")


@dataclass(frozen=True)
class Picture:
    image: Image.Image  # upright RGB, not yet resized
    target: Size
    orientation: Orientation = UPRIGHT
    salvage: Salvage | None = None
    damage: str = ""
    pixels: Pixels | None = None  # upright RGBX; with these, ``image`` holds only the header

    @property
    def content(self) -> Image.Image | Pixels:
        return self.image if self.pixels is None else self.pixels


def decode_image(
    source: Any, job: Job, target_for: Callable[[Size], Size], as_array: bool = False
) -> Picture:
    """``target_for`` maps the upright size to the output's, and may refuse it.

    With ``as_array``, a sound JPEG comes in ``Picture.pixels``.
    """
    turns = _turns_by_exif(source, job)
    with _opened(source, job) as (image, blob):
        orientation, size = _upright(image, turns)
        target = target_for(size)
        salvage, damage, data = None, "", b""
        if blob is not None and image.format in _SALVAGERS:
            salvage = _SALVAGERS[image.format](data := blob.read())
        if salvage is not None:
            damage = (
                f"the {image.format} is cut off or corrupt; {salvage.lost_rows:.0%} of its rows"
            )
            damage += " are missing" + (", and detail" if salvage.lost > salvage.lost_rows else "")
            refuse_past(job.options.max_damage, salvage.lost, damage)
            image = _open(MemoryBlob(salvage.data))
        elif blob is not None and job.options.resize == "fast" and image.format in ("JPEG", "MPO"):
            image = decode_reduced(blob, orientation.size(size), orientation.size(target)) or image
        pixels = decode_to_array(image, data) if as_array and data and salvage is None else None
        if pixels is not None:
            _note_turning(orientation, job)
            return Picture(image, target, orientation, pixels=orientation.apply(pixels))
        image = _load(image, blob if salvage is None else MemoryBlob(salvage.data))
        if image.format in ("PNG", "TIFF"):  # their orientation may come to light only now
            orientation, size = _upright(image, turns)
            target = target_for(size)
        image = to_rgb(image)
        if salvage is not None:
            image = fill_gaps(image, salvage)
        if orientation != UPRIGHT:
            image = image.transpose(_TRANSPOSITIONS[orientation])
        _note_turning(orientation, job)
        return Picture(image, target, orientation, salvage, damage)


def image_header_size(source: Any, job: Job) -> Size:
    """The upright size, read without decoding."""
    turns = _turns_by_exif(source, job)
    with _opened(source, job) as (image, _):
        return _upright(image, turns)[1]


def _turns_by_exif(source: Any, job: Job) -> bool:
    """A host that has opened an image may have scaled box labels by its stored size."""
    if job.hosted and isinstance(unwrap(source), Image.Image):
        return job.options.exif_orientation and is_chosen(job.options, "exif_orientation")
    return job.options.exif_orientation


def _note_turning(orientation: Orientation, job: Job) -> None:
    if orientation != UPRIGHT and not is_chosen(job.options, "exif_orientation"):
        _warn_once_of_turning()


@functools.cache
def _warn_once_of_turning() -> None:
    _logger.warning(
        "an image was turned upright by its EXIF tag, so boxes drawn on its stored pixels will not "
        "fit; exif_orientation=False (QWEN_VL_SAFE_EXIF_ORIENTATION=0) keeps images as stored"
    )


def _upright(image: Image.Image, turns: bool) -> tuple[Orientation, Size]:
    orientation = _orientation(image) if turns else UPRIGHT
    return orientation, orientation.size(Size(image.height, image.width))


def drop_orientation(image: Image.Image) -> None:
    """Keep later code from turning an image whose orientation has been settled."""
    if any(key in image.info for key in _ORIENTATION_CARRIERS) and _orientation(image) != UPRIGHT:
        for key in _ORIENTATION_CARRIERS:
            image.info.pop(key, None)


@contextmanager
def _opened(source: Any, job: Job) -> Iterator[tuple[Image.Image, Blob | None]]:
    """The image and, unless it is the caller's own object, the bytes behind it."""
    job.deadline.check("loading an image")
    source = unwrap(source)
    with ExitStack() as stack, _translating():
        blob = None
        if isinstance(source, Image.Image):
            image = source
            check_source_size(Size(image.height, image.width), job.options)
            with sole_use_of(source, job.deadline):
                blob = _bytes_behind(source, job)
                if blob is None:
                    source.load()
        elif hasattr(source, "__array__"):
            image = from_array(source)
        else:
            blob = open_source(source, job.options, job.deadline)
        if blob is not None:
            identify.refuse_non_media(stack.enter_context(blob))
            image = _open(blob)
        check_source_size(Size(image.height, image.width), job.options)
        yield image, blob


@contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except VisionError:
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(f"Pillow refuses the size: {error}") from error
    except UnidentifiedImageError as error:
        raise DecodeError("not an image format that Pillow knows, or its header is cut") from error
    except Exception as error:  # Pillow's plugins raise most builtin types on bad data
        if is_machine_fault(error):
            raise
        raise DecodeError(f"the image cannot be decoded ({summary_of(error)})") from error


def _bytes_behind(image: Image.Image, job: Job) -> Blob | None:
    """The file under a caller's lazily opened image, unless the caller has altered its decoding."""
    stream = getattr(image, "fp", None)
    pending = isinstance(image, ImageFile.ImageFile) and image.tile and stream is not None
    if not pending or image.tell() != 0 or getattr(image, "decoderconfig", None):
        return None
    return copy_stream(stream, job.options, job.deadline)


class _WatchedCursor(Cursor):
    """Notes a read past the end, which a host program can tell Pillow to overlook."""

    starved = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self.starved |= not data and size != 0
        return data


def _open(blob: Blob) -> Image.Image:
    head = blob.read(0, 64)
    if identify.is_heif(head):
        return _open_heif(blob)
    if head.startswith(b"\xff\xd8\xff"):  # Pillow reads a JPEG's header a few bytes at a time
        return Image.open(io.BufferedReader(blob.cursor()))
    try:
        image = Image.open(_WatchedCursor(blob))  # type: ignore[arg-type]
    except ValueError:
        if not head.startswith(png.SIGNATURE):
            raise
        image = Image.open(io.BytesIO(png.without_large_metadata(blob.read())))
    if image.format == "EPS":
        raise DecodeError("it is PostScript, which would have to be run by Ghostscript")
    return image


def _open_heif(blob: Blob) -> Image.Image:
    try:
        import pillow_heif
    except ImportError as error:
        raise DecodeError("it is a HEIF image; to read those, pip install pillow-heif") from error
    # The plugin's class is used directly, since registering it would change Pillow for everyone.
    image: Image.Image = pillow_heif.HeifImageFile(io.BytesIO(blob.read()))
    return image


def _load(image: Image.Image, blob: Blob | None) -> Image.Image:
    if blob is None:
        return image
    cursor = getattr(image, "fp", None)
    if isinstance(cursor, _WatchedCursor):
        cursor.starved = False
    try:
        image.load()
    except ValueError:
        if image.format != "PNG":
            raise
        image = _open(MemoryBlob(png.without_large_metadata(blob.read())))
        image.load()
    overlooked = ImageFile.LOAD_TRUNCATED_IMAGES and image.format not in _SALVAGERS
    if overlooked and getattr(cursor, "starved", False):
        raise DecodeError(f"the {image.format} file is cut off")
    return image


def _orientation(image: Image.Image) -> Orientation:
    if image.format == "TIFF":  # Pillow turns these itself
        return UPRIGHT
    # Asking the image itself would decode a PNG, and leave a cached answer on it.
    carrier = Image.Image()
    carrier.info = image.info
    try:
        return from_exif(carrier.getexif().get(ExifTags.Base.Orientation))
    except Exception as error:  # Pillow raises most builtin types on a bad block
        if is_machine_fault(error):
            raise
        _logger.info("unreadable EXIF, so no orientation, as in a viewer: %s", summary_of(error))
        return UPRIGHT
