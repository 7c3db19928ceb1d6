"""From an image source to upright RGB pixels at the model's size, with any damage measured."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, Image

from qwen_vl_safe._image import jpeg, opening, png
from qwen_vl_safe._image.colour import changes_colours, in_srgb, to_rgb
from qwen_vl_safe._image.jpeg import decode_reduced, decode_resized, decode_to_array
from qwen_vl_safe._image.resize import image_kernel, image_resizer
from qwen_vl_safe._image.salvage import Salvage, fill_gaps
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import image_target
from qwen_vl_safe._request.orientation import UPRIGHT, Orientation, Pixels, from_exif
from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._request.requests import ImageRequest
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe._sources.blob import MemoryBlob
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe.errors import is_machine_fault, summary_of
from qwen_vl_safe.options import is_chosen
from qwen_vl_safe.repairs import Repair, refuse_past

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
    # With either of these, ``image`` holds only the header.
    pixels: Pixels | None = None  # upright RGBX
    resized: Image.Image | None = None

    @property
    def content(self) -> Image.Image | Pixels:
        return self.pixels if self.pixels is not None else self.resized or self.image


def decode_image(
    source: Any, job: Job, target_for: Callable[[Size], Size], for_resizing: bool = False
) -> Picture:
    """``target_for`` maps the upright size to the output's, and may refuse it.

    ``for_resizing`` lets a sound JPEG come in ``Picture.pixels`` or ``Picture.resized``.
    """
    turns = _turns_by_exif(source, job)
    with opening.opened(source, job) as (image, blob):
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
            image = opening.open_blob(blob := MemoryBlob(salvage.data), job.deadline)
        elif blob is not None and job.options.resize == "fast" and image.format in ("JPEG", "MPO"):
            sizes = orientation.size(size), orientation.size(target)
            image = decode_reduced(blob, *sizes, job.options.kernels) or image
        colour_managed = job.options.appearance == "displayed" and changes_colours(image)
        as_it_is = salvage is None and not colour_managed and job.rules.to_rgb is None
        if for_resizing and as_it_is and data and (kernel := image_kernel(job.options)):
            if orientation == UPRIGHT and (resized := decode_resized(image, data, target, kernel)):
                return Picture(image, target, resized=resized)
            if (pixels := decode_to_array(image, data)) is not None:
                _note_turning(orientation, job)
                return Picture(image, target, orientation, pixels=orientation.apply(pixels))
        if blob is not None:
            image = opening.load(image, blob, job.deadline)
        if image.format in ("PNG", "TIFF"):  # their orientation may come to light only now
            orientation, size = _upright(image, turns)
            target = target_for(size)
        image = in_srgb(image) if colour_managed else image
        image = to_rgb(image if job.rules.to_rgb is None else job.rules.to_rgb(image))
        if salvage is not None:
            image = fill_gaps(image, salvage)
        if orientation != UPRIGHT:
            image = image.transpose(_TRANSPOSITIONS[orientation])
        _note_turning(orientation, job)
        return Picture(image, target, orientation, salvage, damage)


def image_header_size(source: Any, job: Job) -> Size:
    """The upright size, read without decoding."""
    turns = _turns_by_exif(source, job)
    with opening.opened(source, job) as (image, _):
        return _upright(image, turns)[1]


def image_differences(source: Any, job: Job) -> list[str]:
    """How a viewer's picture differs from the stored pixels, read without decoding."""
    with opening.opened(source, job) as (image, _):
        found = {
            "turned by EXIF": _orientation(image) != UPRIGHT,
            "ICC profile": changes_colours(image),
        }
    return [name for name, applies in found.items() if applies]


def _turns_by_exif(source: Any, job: Job) -> bool:
    """A host that has opened an image may have scaled box labels by its stored size."""
    if job.hosted and isinstance(unwrap(source), Image.Image):
        return job.options.exif_orientation and is_chosen(job.options, "exif_orientation")
    return job.options.exif_orientation


def _note_turning(orientation: Orientation, job: Job) -> None:
    if orientation != UPRIGHT and not is_chosen(job.options, "exif_orientation"):
        warn_once(
            "an image was turned upright by its EXIF tag, so boxes drawn on its stored pixels "
            "will not fit; exif_orientation=False (QWEN_VL_SAFE_EXIF_ORIENTATION=0) keeps images "
            "as stored"
        )


def _upright(image: Image.Image, turns: bool) -> tuple[Orientation, Size]:
    orientation = _orientation(image) if turns else UPRIGHT
    return orientation, orientation.size(Size(image.height, image.width))


def drop_orientation(image: Image.Image) -> None:
    """Keep later code from turning an image whose orientation has been settled."""
    if any(key in image.info for key in _ORIENTATION_CARRIERS) and _orientation(image) != UPRIGHT:
        for key in _ORIENTATION_CARRIERS:
            image.info.pop(key, None)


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


def load_image(request: ImageRequest, job: Job) -> tuple[Image.Image, list[Repair]]:
    picture = decode_image(
        request.source,
        job,
        lambda size: image_target(request.sizing, size, job),
        for_resizing=True,
    )
    image = picture.resized or image_resizer(job.options).resize(picture.content, picture.target)
    image.info = picture.image.info.copy()
    drop_orientation(image)
    return image, truncation(picture, request.source)


def measure_image(request: ImageRequest, job: Job) -> Size:
    return image_target(request.sizing, image_header_size(request.source, job), job)


def truncation(picture: Picture, source: Any) -> list[Repair]:
    if picture.salvage is None:
        return []
    return [Repair("truncated", describe(source), picture.damage, picture.salvage.lost)]
