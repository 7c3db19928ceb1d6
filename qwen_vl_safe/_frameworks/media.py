"""Images and videos from the loader, in the forms that hosts ask for.

A host gets a whole image file, the stored one or a mended one, and decodes it in its own way. A
video is opened so that its frames look as the host's own decoder would give them. Each load runs as
one of the loader's items, and so is named, timed, logged and recorded.
"""

from __future__ import annotations

import functools
import importlib.metadata
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple, TypeVar

import av
import torch
from PIL import Image

from qwen_vl_safe._formats.jpeg import SIGNATURE
from qwen_vl_safe._image import jpeg, png
from qwen_vl_safe._image.decode import decode_image, image_header_size
from qwen_vl_safe._image.jpeg import preload
from qwen_vl_safe._image.salvage import NEUTRAL_GREY
from qwen_vl_safe._kernels.jpeg import BaselineJpeg, baseline_jpeg
from qwen_vl_safe._loader.handlers import Item
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._loader.open_video import Frames, Video, open_video
from qwen_vl_safe._request.job import Job, Rendering
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe._request.limits import check_image_file, check_source_size
from qwen_vl_safe._runtime.threads import thread_budget
from qwen_vl_safe._sources.names import describe, is_inline, is_remote
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video.pyav.versions import open_container
from qwen_vl_safe.errors import DecodeError, MediaError, cause_of, is_machine_fault, summary_of
from qwen_vl_safe.repairs import Repair

PLACEHOLDER_SIDE = 224

_Value = TypeVar("_Value")


_Decoded = TypeVar("_Decoded")
_SALVAGERS = {SIGNATURE: jpeg.salvage, png.SIGNATURE: png.salvage}


BARE_PYAV = Rendering(upright=False, pyavs_own_colours=True)
_TORCHCODEC_TURNS_FROM = (0, 11)


def load_item(
    kind: Kind,
    source: object,
    load: Callable[[Job, list[Repair]], _Value],
    placeholder: Callable[[], _Value] | None,
    rendering: Rendering | None = None,
    counted: bool = True,
) -> _Value:
    """``load`` adds its own repairs to the list; those of our public calls inside it are heard.

    A host cannot take a part out of its prompt, so ``on_unreadable="drop"`` raises here.
    """
    loader = make_loader()
    if rendering is not None:
        loader = replace(loader, rendering=rendering)
    item = Item(kind, {kind: source})
    continued = None if counted else loader.job(thread_budget(loader.options.threads))
    with loader.single(item, continued) as (job, repairs):
        try:
            return load(job, repairs)
        except MediaError as error:
            if placeholder is None or job.options.on_unreadable != "placeholder":
                raise
            cause = f"{type(error).__name__}: {cause_of(error)}"
            repairs[:] = [Repair("placeholder", item.source, cause, 1.0)]
            return placeholder()


class WholeImage(NamedTuple):
    data: bytes
    path: str | None = None  # set if the file there holds just this
    plain: BaselineJpeg | None = None  # set if the kernel may decode it, which pays for our checks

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
        failure, plain = "", baseline_jpeg(data)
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


def _is_cut(data: bytes, plain: BaselineJpeg | None, job: Job) -> bool:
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


def _hold_to_limits(data: bytes, plain: BaselineJpeg | None, job: Job) -> None:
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


class GreyVideo(NamedTuple):
    """The placeholder for a video. It has frames enough for a host that asks for a fixed number."""

    height: int = PLACEHOLDER_SIDE
    width: int = PLACEHOLDER_SIDE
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
    """The fields of a PyAV stream from which hosts work out their sampling."""

    frames: int  # 0 if the container does not say
    duration: int | Fraction | None  # in units of time_base
    time_base: Fraction
    average_rate: Fraction
    is_one_of_several: bool = False  # PyAV's users then take the first video stream; we, the best


def load_video(source: str, use: Callable[[AnyVideo], _Value], decoder: str) -> _Value:
    """What ``use`` makes of the open video. ``decoder`` is the one that the host would use."""

    def load(*_: object) -> _Value:
        with open_video(source) as video:
            return use(video)

    return load_item("video", source, load, lambda: use(GreyVideo()), rendering_of(decoder))


@functools.cache
def rendering_of(decoder: str) -> Rendering:
    if decoder in ("pyav", "torchvision", "video_reader"):
        return BARE_PYAV
    if decoder == "torchcodec" and (release := release_of("torchcodec")):
        return Rendering(upright=release >= _TORCHCODEC_TURNS_FROM)
    return Rendering()


@functools.cache
def release_of(distribution: str) -> tuple[int, ...]:
    """Its major and minor version, or nothing if it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version(distribution))[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def header_of(video: AnyVideo, path: str) -> Header:
    """What PyAV would tell the host, unless the frames that are really there contradict it."""
    claimed = _claimed_header(path) if isinstance(video, Video) else None
    if claimed is not None:
        agrees = claimed.frames == video.num_frames and claimed.duration
        if agrees or claimed.frames == 0 or claimed.is_one_of_several:
            return claimed
    return Header(video.num_frames, Fraction(video.duration_s), Fraction(1), Fraction(video.fps))


def _claimed_header(path: str) -> Header | None:
    try:
        with open(path, "rb") as file, open_container(file) as container:
            rated = [stream for stream in container.streams.video if stream.average_rate]
            if rated:  # cover art has no rate
                first = rated[0]
                base, rate = Fraction(first.time_base or 1), Fraction(first.average_rate or 1)
                return Header(first.frames, first.duration, base, rate, len(rated) > 1)
    except (av.FFmpegError, OSError) as error:  # then another backend has opened the video
        if is_machine_fault(error):
            raise
    return None
