"""From an image source to upright RGB pixels at the model's size, with any damage measured."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from qwen_vl_safe._image import exif, jpeg_damage, opening, png
from qwen_vl_safe._image.colour import (
    changes_colours,
    grey_as_rgb,
    in_srgb,
    lay_on_white,
    narrow_grey,
    to_rgb,
)
from qwen_vl_safe._image.jpeg import JPEG_FORMATS, Jpeg
from qwen_vl_safe._image.jpeg_reduced import decode_reduced
from qwen_vl_safe._image.levels import WhiteFinder, find_white
from qwen_vl_safe._image.pages import has_more_pages
from qwen_vl_safe._image.png_rows import read_rows
from qwen_vl_safe._image.resize import image_kernel, image_resizer
from qwen_vl_safe._image.salvage import Salvage, fill_gaps
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import image_target
from qwen_vl_safe._request.orientation import UPRIGHT, Orientation, Pixels, from_exif
from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._request.requests import ImageRequest
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe._sources.blob import Blob, MemoryBlob
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe.repairs import Repair, refuse_past

if TYPE_CHECKING:
    from qwen_vl_safe._kernels.resize import ImageKernel

MORE_PAGES = "more pages"
_TRANSPOSITIONS = {
    from_exif(2): Image.Transpose.FLIP_LEFT_RIGHT,
    from_exif(3): Image.Transpose.ROTATE_180,
    from_exif(4): Image.Transpose.FLIP_TOP_BOTTOM,
    from_exif(5): Image.Transpose.TRANSPOSE,
    from_exif(6): Image.Transpose.ROTATE_270,
    from_exif(7): Image.Transpose.TRANSVERSE,
    from_exif(8): Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    image: Image.Image  # upright RGB, not yet resized
    target: Size
    orientation: Orientation = UPRIGHT
    salvage: Salvage | None = None
    damage: str = ""
    # With either of these, ``image`` holds only the header.
    pixels: Pixels | None = None  # upright RGB or RGBX
    resized: Image.Image | None = None

    @property
    def content(self) -> Image.Image | Pixels:
        return self.pixels if self.pixels is not None else self.resized or self.image


def decode_image(
    source: Any,
    job: Job,
    target_for: Callable[[Size], Size],
    for_resizing: bool = False,
    white_of: WhiteFinder = find_white,
    threads: int = 1,
) -> Picture:
    """``target_for`` maps the upright size to the output's, and may refuse it.

    ``for_resizing`` lets a sound JPEG or PNG come in ``Picture.pixels`` or ``Picture.resized``.
    ``threads`` is how many this one picture may use.
    """
    turns = _turns_by_exif(source, job)
    with opening.opened(source, job, white_of) as (image, blob):
        orientation, size = _upright(image, turns)
        picture = Picture(image, target_for(size), orientation)
        if blob is not None:
            _note_more_pages(source, image, blob, job)
            picture = _decode_file(picture, blob, job, for_resizing, threads)
        if picture.content is picture.image:
            if image.format in ("PNG", "TIFF"):  # their orientation may come to light only now
                orientation, size = _upright(picture.image, turns)
                picture = replace(picture, target=target_for(size), orientation=orientation)
            picture = replace(picture, image=_upright_rgb(picture, job, white_of))
        exif.warn_of_turning(image, picture.orientation, job.options)
        return picture


def _decode_file(
    header: Picture, blob: Blob, job: Job, for_resizing: bool, threads: int
) -> Picture:
    """The picture by the quickest way that suits it. Its ``image`` may still need converting."""
    image = header.image
    if image.format == "PNG":
        return _decode_png(header, blob, job, for_resizing)
    if image.format not in JPEG_FORMATS:
        return replace(header, image=opening.load(image, blob, job.deadline))

    jpeg = Jpeg(blob.read(), job, threads)
    if salvage := jpeg_damage.salvage(jpeg.data):
        return _salvaged(header, salvage, job)
    picture = _decode_jpeg(header, jpeg, job, for_resizing)
    if salvage := jpeg.scan_damage():
        return _salvaged(header, salvage, job)
    if picture.content is image:
        image.load()  # if it was left to Pillow
    return picture


def _decode_png(header: Picture, blob: Blob, job: Job, for_resizing: bool) -> Picture:
    image, data = header.image, blob.read()
    if salvage := png.salvage(data):
        return _salvaged(header, salvage, job)
    rows = read_rows(image, data)
    if not (rows and rows.is_plain and for_resizing and _kernel_for(image, job)):
        return replace(header, image=opening.load(image, blob, job.deadline, rows))
    pixels = rows.pixels()
    if image.mode == "RGBA":
        lay_on_white(pixels)
        image.info = {}  # as on the canvas that ``to_rgb`` makes
    return replace(header, pixels=header.orientation.apply(pixels))


def _kernel_for(image: Image.Image, job: Job) -> ImageKernel | None:
    """The resizing kernel, if it can take the pixels as a decoder gives them."""
    if image.mode == "CMYK" or job.rules.to_rgb is not None or _is_colour_managed(image, job):
        return None
    return image_kernel(job.options)


def _decode_jpeg(header: Picture, jpeg: Jpeg, job: Job, for_resizing: bool) -> Picture:
    image, orientation, target = header.image, header.orientation, header.target
    kernel = _kernel_for(image, job) if for_resizing else None
    if kernel and orientation == UPRIGHT and (resized := jpeg.resized(target, kernel)):
        return replace(header, resized=resized)
    is_exact = job.options.resize != "fast" or (kernel and jpeg.suits_kernel())
    if not is_exact and (reduced := decode_reduced(jpeg, image, orientation.size(target))):
        return replace(header, image=reduced)
    if kernel is None:
        jpeg.preload(image)
        return header
    is_grey = image.mode == "L"
    pixels = np.empty((image.height, image.width, 1 if is_grey else 4), np.uint8)
    if not jpeg.decode_into(pixels):
        return header
    if is_grey:
        pixels = grey_as_rgb(pixels)
    return replace(header, pixels=orientation.apply(pixels))


def _salvaged(header: Picture, salvage: Salvage, job: Job) -> Picture:
    damage = salvage.describe(header.image.format)
    refuse_past(job.options.max_damage, salvage.lost, damage)
    blob = MemoryBlob(salvage.data)
    image = opening.load(opening.open_blob(blob, job.deadline), blob, job.deadline)
    return replace(header, image=image, salvage=salvage, damage=damage)


def _is_colour_managed(image: Image.Image, job: Job) -> bool:
    return job.options.appearance == "displayed" and changes_colours(image)


def _upright_rgb(picture: Picture, job: Job, white_of: WhiteFinder) -> Image.Image:
    image = in_srgb(picture.image) if _is_colour_managed(picture.image, job) else picture.image
    image = image if job.rules.to_rgb is None else job.rules.to_rgb(image)
    image = to_rgb(narrow_grey(image, white_of))
    if picture.salvage is not None:
        image = fill_gaps(image, picture.salvage)
    if picture.orientation == UPRIGHT:
        return image
    return image.transpose(_TRANSPOSITIONS[picture.orientation])


def image_header(source: Any, job: Job) -> tuple[Orientation, Size]:
    """The turn that loading applies, and the upright size, read without decoding."""
    turns = _turns_by_exif(source, job)
    with opening.opened(source, job) as (image, _):
        return _upright(image, turns)


def image_header_size(source: Any, job: Job) -> Size:
    return image_header(source, job)[1]


def image_differences(source: Any, job: Job) -> list[str]:
    """How a viewer's picture differs from the stored pixels, read without decoding."""
    with opening.opened(source, job) as (image, blob):
        found = {
            "turned by EXIF": exif.orientation_of(image) != UPRIGHT,
            "ICC profile": changes_colours(image),
            MORE_PAGES: blob is not None and has_more_pages(image, blob, job.deadline),
        }
    return [name for name, applies in found.items() if applies]


def _turns_by_exif(source: Any, job: Job) -> bool:
    """Whether to apply the EXIF tag.

    A framework that opened the image may have scaled its boxes by the stored size.
    """
    if job.is_under_run and isinstance(unwrap(source), Image.Image):
        return job.options.exif_orientation is True
    return job.options.exif_orientation is not False


def _upright(image: Image.Image, turns: bool) -> tuple[Orientation, Size]:
    orientation = exif.orientation_of(image) if turns else UPRIGHT
    return orientation, orientation.size(Size(image.height, image.width))


def _note_more_pages(source: Any, image: Image.Image, blob: Blob, job: Job) -> None:
    if has_more_pages(image, blob, job.deadline):
        warn_once(
            f"{describe(source)} has more pages or frames, and only the first is used; "
            "give each page a part of its own, or give an animation as a video",
            topic=(MORE_PAGES, image.format),
        )


def load_image(request: ImageRequest, job: Job) -> tuple[Image.Image, list[Repair]]:
    picture = decode_image(
        request.source,
        job,
        lambda size: image_target(request.sizing, size, job),
        for_resizing=True,
        threads=job.threads,
    )
    image = picture.resized or image_resizer(job.options).resize(picture.content, picture.target)
    image.info = picture.image.info.copy()
    exif.drop_orientation(image)
    return image, _truncation(picture, request.source)


def _truncation(picture: Picture, source: Any) -> list[Repair]:
    if picture.salvage is None:
        return []
    return [Repair("truncated", describe(source), picture.damage, picture.salvage.lost)]
