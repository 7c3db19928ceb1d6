"""From an image source, file or array, to a Pillow image, with every failure in our own terms."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from traceback import walk_tb
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from qwen_vl_safe import errors
from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._formats.jpeg import SIGNATURE
from qwen_vl_safe._image import png
from qwen_vl_safe._image.levels import WhiteFinder, guess_white, to_8_bits
from qwen_vl_safe._image.png_rows import Rows
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import check_image_file, check_source_size
from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob, Cursor, MemoryBlob
from qwen_vl_safe._sources.download import copy_stream, sole_use_of
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe.errors import (
    InvalidElementError,
    LimitError,
    VisionError,
    is_machine_fault,
    is_raised_by,
    summary_of,
)

_TIFF = (b"II", b"MM")  # Pillow reads only the page that it shows


class DecodeError(errors.DecodeError, UnidentifiedImageError):
    """The file is not an image. Code written for upstream catches that as Pillow's error.

    It has its base's name because ledgers and reports give an error's kind by that.
    """


@contextmanager
def opened(
    source: Any, job: Job, white_of: WhiteFinder = guess_white
) -> Iterator[tuple[Image.Image, Blob | None]]:
    """The image and, unless it is the caller's own object, the bytes behind it."""
    job.deadline.check("loading an image")
    source = unwrap(source)
    with ExitStack() as stack, translating():
        blob = None
        if isinstance(source, Image.Image):
            image = source
            check_source_size(Size(image.height, image.width), job.options)
            with sole_use_of(source, job.deadline):
                blob = _bytes_behind(source, job)
                if blob is None:
                    source.load()
        elif hasattr(source, "__array__"):
            image = _from_array(_as_numpy(source), white_of)
        else:
            blob = open_source(source, job.options, job.deadline)
        if blob is not None:
            stack.enter_context(blob)
            if (reason := sniffing.why_not_media(blob)) is not None:
                raise DecodeError(reason)
            if not blob.read(0, 2).startswith(_TIFF):
                check_image_file(blob.size, job.options)
            image = open_blob(blob, job.deadline)
        check_source_size(Size(image.height, image.width), job.options)
        yield image, blob
    job.deadline.check("decoding an image")


@contextmanager
def translating() -> Iterator[None]:
    try:
        yield
    except VisionError:
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(f"Pillow refuses the size: {error}") from error
    except UnidentifiedImageError as error:
        raise DecodeError("not an image format that Pillow knows, or its header is cut") from error
    except Exception as error:
        if not is_pillows_verdict(error):
            raise
        raise errors.DecodeError(f"the image cannot be decoded ({summary_of(error)})") from error


def is_pillows_verdict(error: Exception) -> bool:
    """Whether it is about the file, and so neither a bug of ours nor a fault of the machine.

    Pillow and its plugins raise most builtin types on bad data, and so do the libraries that they
    call. They also call our own code, to read the file.
    """
    plugins = {opener.__module__.partition(".")[0] for opener, _ in Image.OPEN.values()}
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return (
        any(module.partition(".")[0] in {"PIL", "pillow_heif", *plugins} for module in modules)
        and not is_raised_by(error, ["qwen_vl_safe"])
        and not is_machine_fault(error)
    )


def open_blob(blob: Blob, deadline: Deadline) -> Image.Image:
    head, cursor = blob.read(0, 64), _WatchedCursor(blob, deadline)
    if sniffing.is_heif(head):
        return _open_heif(blob)
    if head.startswith(SIGNATURE):  # Pillow reads its header a few bytes at a time
        return Image.open(io.BufferedReader(cursor))
    try:
        image = Image.open(cursor)  # type: ignore[arg-type]
    except (UnidentifiedImageError, ValueError) as error:
        if sniffing.is_jpeg_xl(head):
            raise DecodeError("it is JPEG XL, which this Pillow cannot read") from error
        if not head.startswith(png.SIGNATURE):
            raise
        image = Image.open(io.BytesIO(png.without_refused_metadata(blob.read())))
    if image.format == "EPS":
        raise errors.DecodeError("it is PostScript, which would have to be run by Ghostscript")
    return image


def load(
    image: Image.Image, blob: Blob, deadline: Deadline, rows: Rows | None = None
) -> Image.Image:
    """Decode an image from ``open_blob``. A cut JPEG or PNG must have been salvaged by now."""
    cursor = getattr(image, "fp", None)
    if isinstance(cursor, _WatchedCursor):
        cursor.starved = False
    try:
        if rows is not None:
            rows.preload()
        image.load()
    except ValueError:
        if image.format != "PNG":
            raise
        image = open_blob(MemoryBlob(png.without_refused_metadata(blob.read())), deadline)
        image.load()
    overlooked = ImageFile.LOAD_TRUNCATED_IMAGES and image.format not in ("JPEG", "MPO", "PNG")
    if overlooked and getattr(cursor, "starved", False):
        raise errors.DecodeError(f"the {image.format} file is cut off")
    return image


def _bytes_behind(image: Image.Image, job: Job) -> Blob | None:
    """The file under a caller's lazily opened image, unless the caller has altered its decoding."""
    stream = getattr(image, "fp", None)
    pending = isinstance(image, ImageFile.ImageFile) and image.tile and stream is not None
    if not pending or image.tell() != 0 or getattr(image, "decoderconfig", None):
        return None
    return copy_stream(stream, job.options, job.deadline)


class _WatchedCursor(Cursor):
    """Pillow decodes as it reads, so this is where the deadline can stop it.

    It also notes a read past the end, which a program can tell Pillow to overlook.
    """

    def __init__(self, blob: Blob, deadline: Deadline) -> None:
        super().__init__(blob)
        self._deadline, self.starved = deadline, False

    def read(self, size: int | None = -1) -> bytes:
        self._deadline.check("decoding an image")
        data = super().read(size)
        self.starved |= not data and size != 0
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if not isinstance(offset, int):  # a TIFF's tag can hold any type
            raise errors.DecodeError("the image's header gives a position that is no whole number")
        return super().seek(offset, whence)


def _open_heif(blob: Blob) -> Image.Image:
    try:
        import pillow_heif
    except ImportError as error:
        raise DecodeError("it is a HEIF image; to read those, pip install pillow-heif") from error
    # The plugin's class is used directly, since registering it would change Pillow for everyone.
    image: Image.Image = pillow_heif.HeifImageFile(io.BytesIO(blob.read()))
    return image


def _from_array(values: NDArray[Any], white_of: WhiteFinder) -> Image.Image:
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4) and values.shape[0] in (1, 3, 4):
        values = np.moveaxis(values, 0, 2)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    is_picture = values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (3, 4))
    if not is_picture or not values.size or values.dtype.kind not in "buif":
        raise InvalidElementError(
            f"an array must hold numbers as HW, HWC or CHW, not {values.dtype} {values.shape}"
        )
    if values.dtype.kind == "b":
        values = values * np.uint8(255)
    elif values.dtype.kind == "f" and not np.isfinite([values.min(), values.max()]).all():
        raise InvalidElementError("an array's values must not be NaN or infinite")
    elif values.dtype.kind == "f" or values.dtype.str.endswith("u2"):
        values = to_8_bits(values, white_of(values, None if values.dtype.kind == "f" else 65535))
    elif values.dtype != np.uint8 and not 0 <= values.min() <= values.max() <= 255:
        raise InvalidElementError("an array's values must lie in 0 to 255, or in 0.0 to 1.0")
    return Image.fromarray(np.ascontiguousarray(values, np.uint8))


def _as_numpy(array: Any) -> NDArray[Any]:
    try:
        if hasattr(array, "detach"):
            array = array.detach().cpu()
            array = array.float() if array.is_floating_point() else array
        return np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:  # such as a sparse tensor
        if is_machine_fault(error):
            raise
        raise InvalidElementError(f"the array cannot be read ({summary_of(error)})") from error
