"""Hands a host a whole image file to decode in its own way: the stored one, or a mended one."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from PIL import Image

from qwen_vl_safe._images import jpeg, jpeg_structure, png
from qwen_vl_safe._images.decode import decode_image, image_header_size
from qwen_vl_safe._images.direct import preload
from qwen_vl_safe._images.jpeg_kernel import PlainJpeg, plain_jpeg
from qwen_vl_safe._images.salvage import NEUTRAL_GREY
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import check_image_file, check_source_size
from qwen_vl_safe._sources.describe import describe
from qwen_vl_safe._sources.forms import is_inline, is_remote
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe.errors import DecodeError, is_machine_fault, summary_of
from qwen_vl_safe.hosts.media.items import PLACEHOLDER_SIDE, load_item
from qwen_vl_safe.repairs import Repair

_Decoded = TypeVar("_Decoded")
_SALVAGERS = {jpeg_structure.SIGNATURE: jpeg.salvage, png.SIGNATURE: png.salvage}


class WholeImage(NamedTuple):
    data: bytes
    path: str | None = None  # set if the file there holds just this
    plain: PlainJpeg | None = None  # set if the kernel may decode it, which pays for our checks

    def open(self) -> Image.Image:
        """As Pillow opens it, and already loaded if the kernel can do that."""
        image = Image.open(io.BytesIO(self.data))
        if self.plain is not None:
            preload(image, self.plain)
        return image


def load_image(
    source: str | bytes,
    decode: Callable[[WholeImage], _Decoded],
    name: str | None = None,
    counted: bool = True,
) -> _Decoded:
    """What the host's ``decode`` makes of the source. ``name`` is for a source that is bytes."""
    label = {"bytes": source, "path": name} if isinstance(source, bytes) else source

    def load(job: Job, repairs: list[Repair]) -> _Decoded:
        with open_source(source, job.options, job.deadline) as blob:
            data = blob.read()
        failure, plain = "", plain_jpeg(data)
        if not _is_cut(data, plain, job):
            try:
                return decode(
                    WholeImage(data, _path_of(source), plain if job.options.kernels else None)
                )
            except Exception as error:  # decoders raise most builtin types on bad data
                if is_machine_fault(error):
                    raise
                failure = summary_of(error)
        mended, repair = _mend(data, job, describe(label), failure)
        decoded = decode(mended)
        repairs.append(repair)
        return decoded

    def placeholder() -> _Decoded:
        grey = Image.new("RGB", (PLACEHOLDER_SIDE, PLACEHOLDER_SIDE), (NEUTRAL_GREY,) * 3)
        return decode(_as_png(grey))

    return load_item("image", label, load, placeholder, counted=counted)


def _path_of(source: str | bytes) -> str | None:
    if isinstance(source, bytes) or is_remote(source) or is_inline(source):
        return None
    return None if source.startswith("file://") else source


def _is_cut(data: bytes, plain: PlainJpeg | None, job: Job) -> bool:
    """Asked first, since some decoders fill a cut file's missing rows and say nothing."""
    for signature, salvage in _SALVAGERS.items():
        if data.startswith(signature):
            _hold_to_limits(data, plain, job)
            try:
                return salvage(data) is not None
            except (OSError, ValueError, SyntaxError) as error:
                if isinstance(error, DecodeError) or is_machine_fault(error):
                    raise
                return True  # mending it gives the typed error
    return False


def _hold_to_limits(data: bytes, plain: PlainJpeg | None, job: Job) -> None:
    if plain is None:
        image_header_size(data, job)
    else:
        job.deadline.check("loading an image")
        check_image_file(len(data), job.options)
        check_source_size(plain.size, job.options)


def _mend(data: bytes, job: Job, name: str, hosts_failure: str) -> tuple[WholeImage, Repair]:
    """It keeps its stored orientation and its EXIF tag, which the host obeys or not, as ever."""
    as_stored = replace(job.options, exif_orientation=False, resize="exact")
    picture = decode_image(data, replace(job, options=as_stored), lambda size: size)
    if picture.salvage is None:
        detail = f"decoded by this package, since the host could not ({hosts_failure})"
        whole = _as_png(picture.image, picture.image.info.get("exif"))
        return whole, Repair("backend_fallback", name, detail)
    whole = _as_png(picture.image, Image.open(io.BytesIO(picture.salvage.data)).info.get("exif"))
    return whole, Repair("truncated", name, picture.damage, picture.salvage.lost)


def _as_png(image: Image.Image, exif: bytes | None = None) -> WholeImage:
    image.save(buffer := io.BytesIO(), "PNG", compress_level=0, exif=exif, icc_profile=None)
    return WholeImage(buffer.getvalue())
