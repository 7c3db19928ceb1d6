"""Images and videos from the loader, in the forms that frameworks ask for.

A framework gets a whole image file, the stored one or a mended one, and decodes it in its own way.
A video is opened so that its frames look as the framework's own decoder would give them. Each load
runs as one of the loader's items, and so is named, timed, logged and recorded.
"""

from __future__ import annotations

import functools
import importlib.metadata
import io
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import BinaryIO, NamedTuple, TypeVar

import av
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps

from qwen_vl_safe._formats.jpeg import SIGNATURE
from qwen_vl_safe._formats.sniffing import is_plain_mp4
from qwen_vl_safe._image import jpeg_damage, png
from qwen_vl_safe._image.decode import decode_image, image_header_size
from qwen_vl_safe._image.jpeg import Jpeg, is_thorough
from qwen_vl_safe._image.png_rows import read_rows
from qwen_vl_safe._image.salvage import NEUTRAL_GREY, Salvage
from qwen_vl_safe._loader.cache.lookup import reused
from qwen_vl_safe._loader.handlers import PLACEHOLDER_SOURCE, Item
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._loader.open_video import Frames, Video, open_for_sampling
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job, Rendering
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe._request.limits import check_image_file, check_source_size
from qwen_vl_safe._request.orientation import from_exif
from qwen_vl_safe._runtime.signals import keeping_interrupts
from qwen_vl_safe._runtime.threads import thread_budget
from qwen_vl_safe._sources.names import describe, is_inline, is_remote
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video.pyav.versions import open_container
from qwen_vl_safe.errors import MediaError, is_machine_fault, is_raised_by, summary_of
from qwen_vl_safe.repairs import Repair

_Value = TypeVar("_Value")

_HEAD_BYTES = 4096


def load_item(
    kind: Kind,
    source: object,
    load: Callable[[Job, list[Repair]], _Value],
    placeholder: Callable[[], _Value],
    rendering: Rendering | None = None,
    counted: bool = True,
) -> _Value:
    """``load`` adds its own repairs to the list; those of our public calls inside it are heard.

    A framework cannot take a part out of its prompt, so ``on_unreadable="drop"`` raises here.
    """
    loader = replace(make_loader(can_drop=False), rendering=rendering)
    item, takes_placeholder = Item(kind, {kind: source}), loader.goes_on_without_it()
    continued = None if counted else loader.job(thread_budget(loader.options.threads))
    with keeping_interrupts(), loader.single(item, continued) as (job, repairs):
        try:
            return load(job, repairs)
        except MediaError as error:
            if not takes_placeholder:
                raise
            repairs[:] = [loader.unreadable_repair(item, error)]
            return placeholder()


@dataclass
class WholeImage:
    """An image file for a framework to decode, with our short cuts to the same pixels.

    Those check a JPEG's scans as they go. One that the framework decodes must be read again.
    """

    data: bytes
    path: str | None = None  # set if the file there holds just this
    jpeg: Jpeg | None = None

    def header(self) -> ImageFile.ImageFile:
        """The image as Pillow opens it. Nothing is decoded yet."""
        return Image.open(io.BytesIO(self.data))

    def open(self) -> Image.Image:
        """The image as Pillow opens it. A sound JPEG or PNG is already decoded."""
        image = self.header()
        if self.jpeg is not None:
            self.jpeg.preload(image)
        elif (rows := read_rows(image, self.data)) is not None:
            rows.preload()
        return image

    @property
    def is_png(self) -> bool:
        return self.data.startswith(png.SIGNATURE)

    def upright(self) -> Image.Image | None:
        """What ``ImageOps.exif_transpose`` gives for an RGB JPEG, if there is a short cut to it."""
        if self.jpeg is None:
            return None
        header = self.header()
        if header.mode != "RGB":
            return None
        orientation = from_exif(header.getexif().get(ExifTags.Base.Orientation))
        image = self.jpeg.decode("RGB", Size(header.height, header.width), orientation)
        if image is not None:
            carrier = Image.new("RGB", (1, 1))
            carrier.info = header.info
            image.info = ImageOps.exif_transpose(carrier).info  # now without the tag
        return image


def load_image(
    source: str | bytes,
    decode: Callable[[WholeImage], _Value],
    name: str | None = None,
    counted: bool = True,
    needs_pixels: bool = True,
    reuse_as: Hashable | None = None,
) -> _Value:
    """What the framework's ``decode`` makes of the source. ``name`` is for a source that is bytes.

    If ``decode`` raises or returns None, or the file is damaged, it gets a mended file next.
    Unless it ``needs_pixels``, a JPEG's scans are left for the load that does.
    ``reuse_as`` names what ``decode`` does, if it gives the same for the same file each time.
    """
    label = {"bytes": source, "path": name} if isinstance(source, bytes) else source

    def load(job: Job, repairs: list[Repair]) -> _Value:
        if reuse_as is None:
            decoded, made = load_from(source, job)
        else:
            what = (reuse_as, describe(label), _path_of(source))
            decoded, made = reused(source, what, job, lambda opened: load_from(opened, job))
        repairs += made
        return decoded

    def load_from(opened: object, job: Job) -> tuple[_Value, list[Repair]]:
        with open_source(opened, job.options, job.deadline) as blob:
            data = blob.read()
        jpeg = Jpeg(data, job, job.threads) if data.startswith(SIGNATURE) else None
        file, failure = WholeImage(data, _path_of(source), jpeg), "it gives no single picture"
        _hold_to_limits(file, job)
        try:
            decoded = decode(file)
            # Some decoders fill in what a file has lost, and say nothing.
            if decoded is not None and not _find_damage(file, needs_pixels or is_thorough(job)):
                return decoded, []
        except Exception as error:  # decoders raise most builtin types on bad data
            if is_machine_fault(error) or is_raised_by(error, ("qwen_vl_safe",)):
                raise  # our own verdict on the file, or our own bug
            failure = summary_of(error)
        mended, repair = _mend(data, job, describe(label), failure)
        return decode(mended), [repair]

    return load_item("image", label, load, lambda: decode(_as_png(grey_image())), counted=counted)


def _find_damage(file: WholeImage, reads_scans: bool) -> Salvage | None:
    if file.is_png:
        return png.salvage(file.data)
    if file.jpeg is None:
        return None
    salvage = jpeg_damage.salvage(file.data)
    if salvage is None and reads_scans:
        return file.jpeg.scan_damage()
    return salvage


def grey_image() -> Image.Image:
    return Image.new("RGB", PLACEHOLDER_SOURCE[::-1], (NEUTRAL_GREY,) * 3)


def _path_of(source: str | bytes) -> str | None:
    if isinstance(source, bytes) or is_remote(source) or is_inline(source):
        return None
    return None if source.startswith("file://") else source


def _hold_to_limits(file: WholeImage, job: Job) -> None:
    data = file.data
    if file.jpeg is not None and (baseline := file.jpeg.baseline) is not None:
        job.deadline.check("loading an image")
        check_image_file(len(data), job.options)
        check_source_size(baseline.size, job.options)
    elif data.startswith((SIGNATURE, png.SIGNATURE)):  # a framework may know formats that we do not
        image_header_size(data, job)


def _mend(data: bytes, job: Job, name: str, their_failure: str) -> tuple[WholeImage, Repair]:
    """Makes an intact file.

    It keeps the stored orientation and the EXIF tag, so that the framework turns it exactly as it
    would the original.
    """
    as_stored = replace(job.options, exif_orientation=False, resize="exact")
    job = replace(job, options=as_stored, verifies_jpegs=True)
    picture = decode_image(data, job, lambda size: size)
    if picture.salvage is None:
        detail = f"decoded by this package, since the framework could not ({their_failure})"
        whole = _as_png(picture.image, picture.image.info.get("exif"))
        return whole, Repair("backend_fallback", name, detail)
    whole = _as_png(picture.image, Image.open(io.BytesIO(picture.salvage.data)).info.get("exif"))
    return whole, Repair("truncated", name, picture.damage, picture.salvage.lost)


def _as_png(image: Image.Image, exif: bytes | None = None) -> WholeImage:
    image.save(buffer := io.BytesIO(), "PNG", compress_level=0, exif=exif, icc_profile=None)
    return WholeImage(buffer.getvalue())


class GreyVideo(NamedTuple):
    """A video's placeholder, with frames enough for a framework that asks for a fixed number."""

    height: int = PLACEHOLDER_SOURCE.height
    width: int = PLACEHOLDER_SOURCE.width
    num_frames: int = 64
    fps: float = 32.0
    duration_s: float = 2.0

    def read(self, indices: Sequence[int]) -> Frames:
        shape = (len(indices), 3, self.height, self.width)
        data = torch.full(shape, NEUTRAL_GREY, dtype=torch.uint8)
        return Frames(data, [index / self.fps for index in indices], list(indices))

    def close(self) -> None:
        pass


AnyVideo = Video | GreyVideo


class Header(NamedTuple):
    """The fields of a PyAV stream from which frameworks work out their sampling."""

    frames: int  # 0 if the container does not say
    duration: int | Fraction | None  # in units of time_base
    time_base: Fraction
    average_rate: Fraction
    is_one_of_several: bool = False  # PyAV's users then take the first video stream; we, the best


def load_video(source: str | bytes, use: Callable[[AnyVideo], _Value], decoder: str) -> _Value:
    """What ``use`` makes of the open video. ``decoder`` is the one that the framework would use."""

    def load(*_: object) -> _Value:
        with open_for_sampling(source) as video:
            return use(video)

    return load_item("video", source, load, lambda: use(GreyVideo()), rendering_of(decoder))


def rendering_of(decoder: str) -> Rendering:
    """That decoder's colours. A rotated video is upright, though most leave it on its side."""
    return Rendering(pyavs_own_colours=decoder in ("pyav", "torchvision", "video_reader"))


@functools.cache
def release_of(distribution: str) -> tuple[int, ...]:
    """A package's major and minor version, or an empty tuple if it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version(distribution))[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def header_of(video: AnyVideo, source: str | bytes) -> Header:
    """What PyAV would tell the framework, unless the frames that are really there contradict it."""
    claimed = _claimed_header(source) if isinstance(video, Video) else None
    if claimed is not None:
        agrees = claimed.frames == video.num_frames and claimed.duration
        if agrees or claimed.frames == 0 or claimed.is_one_of_several:
            return claimed
    return Header(video.num_frames, Fraction(video.duration_s), Fraction(1), Fraction(video.fps))


def _claimed_header(source: str | bytes) -> Header | None:
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: SIM115
        with file, keeping_interrupts(), _open_for_header(file) as container:
            rated = [stream for stream in container.streams.video if stream.average_rate]
            if rated:  # cover art has no rate
                first = rated[0]
                base, rate = Fraction(first.time_base or 1), Fraction(first.average_rate or 1)
                return Header(first.frames, first.duration, base, rate, len(rated) > 1)
    except (av.FFmpegError, OSError) as error:  # then another backend has opened the video
        if is_machine_fault(error):
            raise
    return None


def _open_for_header(file: BinaryIO) -> av.container.InputContainer:
    """FFmpeg decodes a frame on opening, unless no decoder is allowed.

    Only an MP4's header reads the same without that: a Matroska stream would gain a duration.
    """
    is_mp4 = is_plain_mp4(file.read(_HEAD_BYTES))
    file.seek(0)
    return open_container(file, options={"codec_whitelist": "none"} if is_mp4 else {})
