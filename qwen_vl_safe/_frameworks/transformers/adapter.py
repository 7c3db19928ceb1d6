"""transformers 4.57 and 5, and so TRL, axolotl and qwen-vl-finetune."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse

from qwen_vl_safe._frameworks.access import Reads, vetted_for
from qwen_vl_safe._frameworks.hooks import Call, Hook, guard
from qwen_vl_safe._frameworks.sources import is_data_url, is_http, local_path, stored_image
from qwen_vl_safe._frameworks.trl import has_online_trainer

if TYPE_CHECKING:
    from qwen_vl_safe._frameworks.media import AnyVideo, WholeImage
    from qwen_vl_safe._request.job import Job

_READ_BY_YT_DLP = ("www.youtube.com", "youtube.com")
_IMAGE, _IMAGE_CELL = Reads("image", "image"), Reads("value", "image", by_fsspec=True)
_TORCHVISION_DROPS_VIDEO_IN = (0, 26)
_IS_FOR_A_PROCESSOR = ContextVar("is_for_a_processor", default=False)


def _load_image(call: Call) -> Any:
    from qwen_vl_safe._frameworks.media import load_image

    def decode(file: WholeImage) -> Any:
        # The framework would copy the pixels twice: to turn them upright, and to make them RGB.
        return file.upright() or call(image=file.open())

    if not (_takes_image(call) and call.sets_only("image", "timeout")):
        return call()
    with _with_its_timeout(call):
        return load_image(call["image"], decode, reuse_as="load_image")


def _load_image_as_tensor(call: Call) -> Any:
    from qwen_vl_safe._frameworks.media import load_image
    from qwen_vl_safe._frameworks.transformers.tensors import decode_as
    from qwen_vl_safe._loader.cache.copies import seal

    stays_inside = _IS_FOR_A_PROCESSOR.get()

    def decode(file: WholeImage) -> Any:
        tensor = decode_as(call.function, file)
        if tensor is not None and stays_inside:
            seal(tensor)
        return tensor

    if not (_takes_image(call) and call.sets_only("image", "timeout")):
        return call()
    with _with_its_timeout(call):
        return load_image(call["image"], decode, reuse_as=("load_image_as_tensor", stays_inside))


def _takes_image(call: Call) -> bool:
    image = call["image"]
    return (
        is_http(image)
        or is_data_url(image)
        or (isinstance(image, str) and local_path(image) is not None)
    )


def _with_its_timeout(call: Call) -> AbstractContextManager[None]:
    if not (is_http(call["image"]) and isinstance(call["timeout"], (int, float))):
        return nullcontext()
    from qwen_vl_safe._sources.http_client import stalling_after

    return stalling_after(call["timeout"])


def _process_repeats_once(call: Call) -> Any:
    """What a processor loads never reaches its caller, so equal sources may share one tensor."""
    from qwen_vl_safe.options import default_options

    processor, images = call["self"], call["images"]
    if not hasattr(processor, "prepare_inputs_layout"):  # an older release loads them later
        return call()
    part = getattr(processor, "image_processor", None)
    are_theirs = all(
        type(each).__module__.startswith("transformers.") for each in (processor, part)
    )
    makes_a_grid = "image_grid_thw" in getattr(part, "model_input_names", ())
    if not (
        isinstance(images, list) and are_theirs and makes_a_grid and default_options().reuse_bytes
    ):
        return call()
    fetch = functools.cache(processor.image_processor.fetch_images)
    token = _IS_FOR_A_PROCESSOR.set(True)
    try:
        fetched = _with_sources_fetched(images, fetch)
    finally:
        _IS_FOR_A_PROCESSOR.reset(token)
    from qwen_vl_safe._frameworks.transformers.equal_rows import run_on_distinct_rows

    arguments = call.by_name() | {"images": fetched}
    return run_on_distinct_rows(processor, arguments, functools.partial(call, images=fetched))


def _with_sources_fetched(images: object, fetch: Callable[[str], object]) -> object:
    if isinstance(images, list):
        return [_with_sources_fetched(each, fetch) for each in images]
    return fetch(images) if isinstance(images, str) else images


def _decode_image_column(call: Call) -> Any:
    """TRL's images are decoded by ``datasets`` before any processor sees them."""
    if not (isinstance(call["value"], dict) and call["self"].decode):
        return call()
    stored = stored_image(call["value"]) or _downloaded_cell(call)
    if stored is None:
        return call()
    from PIL import ExifTags, ImageOps

    from qwen_vl_safe._frameworks.media import load_image
    from qwen_vl_safe._image.twins import twin_of
    from qwen_vl_safe._loader.cache.copies import is_self_contained
    from qwen_vl_safe.options import default_options

    mode = getattr(call["self"], "mode", None)

    def open_upright(file: WholeImage) -> Any:
        if file.jpeg is not None and ExifTags.Base.Orientation in file.header().getexif():
            return file.upright() or ImageOps.exif_transpose(file.open())
        image = file.open()
        image.load()  # a PNG's tag may come after its pixels
        if image.getexif().get(ExifTags.Base.Orientation) is not None:
            return ImageOps.exif_transpose(image)
        vars(image)["filename"] = file.path or ""
        return image

    def decode(file: WholeImage) -> Any:
        if file.jpeg is None and not file.is_png:
            return call(value={"path": file.path, "bytes": None if file.path else file.data})
        image = open_upright(file)
        if mode not in (None, image.mode):
            image = image.convert(mode)
        # TRL asks for an image once for each generation, copies each, and only a processor looks.
        if has_online_trainer() and default_options().reuse_bytes and is_self_contained(image):
            return twin_of(image)
        return image

    return load_image(stored[0], decode, name=stored[1], reuse_as=("Image column", mode))


def _downloaded_cell(call: Call) -> tuple[bytes, str] | None:
    """By the framework's own means, which have its tokens, unless an allow-list needs ours."""
    url = call["value"].get("path")
    if not isinstance(url, str):
        return None
    with ExitStack() as files:
        cell = vetted_for(_IMAGE_CELL, call["value"], files)
    assert isinstance(cell, dict)
    if cell.get("bytes") is not None:
        return cell["bytes"], url
    tokens = call["token_per_repo_id"] or {}
    repositories = [name for name in tokens if re.search(f"/{re.escape(name)}[/@]", url)]
    settings = call.module.DownloadConfig(token=tokens[repositories[0]] if repositories else None)
    with call.module.xopen(cell["path"], "rb", download_config=settings) as file:
        return file.read(), url


def _decode_nested_example(call: Call) -> Any:
    """``datasets`` decodes a list's first image twice, once only to see that it is encoded."""
    feature, images = getattr(call["schema"], "feature", None), call["obj"]
    if not (isinstance(feature, call.module.Image) and isinstance(images, list)):
        return call()
    return [call(schema=feature, obj=image) for image in images]


def _make_batched_videos(call: Call) -> Any:
    """Given each conversation's videos, the framework loses an empty frame list or fails on it.

    It also takes a list's frames for video files, unless that list is the first video of all.
    """
    return _with_frame_lists(call["videos"]) or call()


def _with_frame_lists(groups: object) -> list[Any] | None:
    """The videos of all the conversations, if there is a frame list among them."""
    if not (isinstance(groups, list) and all(isinstance(group, list) for group in groups)):
        return None
    videos = [video for group in groups for video in group]
    if groups and not videos:  # a processor without a video gets None, so this is one
        return [[]]
    return videos if any(map(_lists_sources, videos)) else None


def _lists_sources(video: object) -> bool:
    """Whether it is a frame list that has yet to be loaded, which an empty one counts as."""
    return isinstance(video, (list, tuple)) and all(isinstance(f, str | None) for f in video[:1])


def _decode_and_sample_videos(call: Call) -> Any:
    videos = _with_frame_lists(call["videos"])
    if videos is None:
        return call()
    if call["do_sample_frames"] and all(video for video in videos if _lists_sources(video)):
        return call()  # it says that it cannot sample a list
    from qwen_vl_safe._frameworks.transformers.tensors import stacked_frames

    def load(video: Any, metadata: Any) -> tuple[Any, Any]:
        if not _lists_sources(video):
            (frames,), (metadata,) = call(videos=[video], video_metadata=[metadata])
            return frames, metadata
        frames = stacked_frames(call["self"], video)
        if not video:  # then these are a placeholder's frames
            metadata.total_num_frames = len(frames)
            metadata.frames_indices = list(range(len(frames)))
        return frames, metadata

    metadata = call.module.make_batched_metadata(videos, video_metadata=call["video_metadata"])
    loaded, metadata = zip(*map(load, videos, metadata), strict=True)
    return list(loaded), list(metadata)


def _fetch_videos(call: Call) -> Any:
    """Loads a processor's videos. Its own method fails without a decoder that it knows."""
    from transformers import video_utils

    from qwen_vl_safe._frameworks.media import release_of

    source, sample = call["video_url_or_urls"], call["sample_indices_fn"]
    if not call.sets_only("self", "video_url_or_urls", "sample_indices_fn"):
        return call()
    if isinstance(source, list):
        fetched = [call["self"].fetch_videos(each, sample_indices_fn=sample) for each in source]
        return list(zip(*fetched, strict=True))
    if not _takes_video(source):
        return call()
    falls_back = () < release_of("torchvision") < _TORCHVISION_DROPS_VIDEO_IN
    decoder = "torchvision" if falls_back and not release_of("torchcodec") else "torchcodec"
    return _read(call, source, sample or video_utils.default_sample_indices_fn, decoder)


def _load_video(call: Call) -> Any:
    source, decoder, sample = call["video"], call["backend"], call["sample_indices_fn"]
    rate = {"num_frames": call["num_frames"], "fps": call["fps"]}
    contradictory = sample is None and None not in rate.values()
    if not (decoder in ("torchcodec", "pyav") and _takes_video(source)) or contradictory:
        return call()
    if not call.sets_only("video", "backend", "sample_indices_fn", *rate):
        return call()
    default = functools.partial(call.module.default_sample_indices_fn, **rate)
    return _read(call, source, sample or default, decoder)


def _takes_video(source: object) -> bool:
    if not isinstance(source, str):
        return False
    if is_http(source):
        return urlparse(source).netloc not in _READ_BY_YT_DLP
    return local_path(source) is not None


def _read(call: Call, source: str, sample: Callable[..., Any], decoder: str) -> Any:
    from transformers.video_utils import VideoMetadata

    from qwen_vl_safe._frameworks.media import GreyVideo, header_of, load_item, load_video
    from qwen_vl_safe._sources.resolve import open_source

    def read(video: AnyVideo, file: str | bytes = source) -> Any:
        fps, duration = video.fps, video.duration_s
        if decoder == "pyav":
            header = header_of(video, file)
            if header.is_one_of_several:
                return call()
            rate = header.average_rate
            # Matroska may claim a rate that the frames' times do not bear out.
            if abs(video.num_frames / rate - duration) * fps < 1:
                fps, duration = float(rate), float(video.num_frames / rate)
        metadata = VideoMetadata(
            total_num_frames=video.num_frames,
            fps=fps,
            duration=duration,
            video_backend="qwen_vl_safe",
            height=video.height,
            width=video.width,
        )
        sampled = sample(metadata=metadata)
        indices = [int(index) for index in sampled]
        if decoder == "pyav":  # it decodes up to the last index, and keeps each frame once
            reached = range(min(indices[-1] + 1, video.num_frames)) if indices else ()
            indices = sorted({index for index in indices if index in reached}) or indices
        frames = video.read(indices)
        metadata.frames_indices = sampled if frames.indices == indices else frames.indices
        if decoder == "pyav":
            return frames.data.permute(0, 2, 3, 1).numpy(), metadata
        return frames.data, metadata

    def read_whole(job: Job, _: object) -> Any:
        """PyAV's header is read apart from the frames, so one download serves both."""
        with open_source(source, job.options, job.deadline) as blob:
            content = blob.read()
        return load_video(content, lambda video: read(video, content), decoder)

    if decoder == "pyav" and is_http(source):
        return load_item("video", source, read_whole, lambda: read(GreyVideo()))
    return load_video(source, read, decoder)


def _preprocess_images(call: Call) -> Any:
    from qwen_vl_safe._frameworks.transformers import tensors

    twin = tensors.with_short_cuts(call["self"])
    return call() if twin is None else call(self=twin)


def _preprocess_videos(call: Call) -> Any:
    from qwen_vl_safe._frameworks.transformers import tensors

    settings = call.by_name()
    part, media = settings.pop("self"), settings.pop("videos", None)
    media = tensors.in_8_bits(call.function, part, media, settings)
    if not tensors.suits(part, media, settings):
        return call()
    return tensors.in_one_pass(call.function, part, media, settings)


# The class whose ``preprocess`` every image processor on torch calls, in 5 and in 4.57.
_IMAGE_PROCESSORS = {
    "image_processing_utils": "BaseImageProcessor",
    "image_processing_utils_fast": "BaseImageProcessorFast",
}
_VIDEO_PROCESSORS = {
    "qwen2_vl.video_processing_qwen2_vl": "Qwen2VLVideoProcessor",
    "qwen3_vl.video_processing_qwen3_vl": "Qwen3VLVideoProcessor",
}
HOOKS = (
    Hook("transformers.image_utils", "load_image", ("image",), _load_image, reads=_IMAGE),
    Hook(
        "transformers.image_utils",
        "load_image_as_tensor",
        ("image",),
        _load_image_as_tensor,
        optional=True,
        reads=_IMAGE,
    ),
    Hook(
        "transformers.video_utils",
        "load_video",
        ("video", "backend", "sample_indices_fn"),
        _load_video,
        uses=("VideoMetadata", "default_sample_indices_fn"),
        reads=Reads("video", "video"),
    ),
    *(
        guard("transformers.audio_utils", f"load_audio{suffix}", Reads("audio", "audio"))
        for suffix in ("", "_as", "_librosa", "_torchcodec")
    ),
    Hook(
        "transformers.video_processing_utils",
        "BaseVideoProcessor.fetch_videos",
        ("video_url_or_urls", "sample_indices_fn"),
        _fetch_videos,
    ),
    Hook("transformers.video_utils", "make_batched_videos", ("videos",), _make_batched_videos),
    Hook(
        "transformers.video_processing_utils",
        "BaseVideoProcessor._decode_and_sample_videos",
        ("videos", "video_metadata", "do_sample_frames"),
        _decode_and_sample_videos,
        uses=("make_batched_metadata",),
    ),
    # It only saves time. What it loads goes through the hooks above, which step aside themselves.
    Hook(
        "transformers.processing_utils",
        "ProcessorMixin.__call__",
        ("self", "images"),
        _process_repeats_once,
        optional=True,
        steps_aside=False,
    ),
    # Optional, since many projects have a package of their own by this name.
    Hook(
        "datasets.features.image",
        "Image.decode_example",
        ("self", "value"),
        _decode_image_column,
        optional=True,
        reads=_IMAGE_CELL,
    ),
    guard(
        "datasets.features.audio", "Audio.decode_example", Reads("value", "audio", by_fsspec=True)
    ),
    guard(
        "datasets.features.video", "Video.decode_example", Reads("value", "video", by_fsspec=True)
    ),
    Hook(
        "datasets.features.features",
        "decode_nested_example",
        ("schema", "obj"),
        _decode_nested_example,
        optional=True,
        uses=("Image",),
    ),
    # These only save time, so nothing is lost where the private method is gone.
    *(
        Hook(f"transformers.{module}", f"{name}.preprocess", (), _preprocess_images, optional=True)
        for module, name in _IMAGE_PROCESSORS.items()
    ),
    *(
        Hook(
            f"transformers.models.{module}",
            f"{name}._preprocess",
            (),
            _preprocess_videos,
            optional=True,
        )
        for module, name in _VIDEO_PROCESSORS.items()
    ),
)
