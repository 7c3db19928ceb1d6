"""transformers 4.57 and 5, and so TRL, axolotl and qwen-vl-finetune."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse

from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe._frameworks.sources import is_data_url, is_http, local_path, stored_image

if TYPE_CHECKING:
    from qwen_vl_safe._frameworks.media import AnyVideo, WholeImage

_READ_BY_YT_DLP = ("www.youtube.com", "youtube.com")
_TORCHVISION_DROPS_VIDEO_IN = (0, 26)


def _load_image(call: Call) -> Any:
    from qwen_vl_safe._frameworks.media import load_image

    if not _takes_image(call):
        return call()
    return load_image(call["image"], lambda file: call(image=file.open()))


def _load_image_as_tensor(call: Call) -> Any:
    from qwen_vl_safe._frameworks.media import load_image
    from qwen_vl_safe._frameworks.transformers.tensors import decode_as

    if not (_takes_image(call) and call.sets_only("image", "timeout")):
        return call()
    return load_image(call["image"], functools.partial(decode_as, call.function))


def _takes_image(call: Call) -> bool:
    image = call["image"]
    if is_http(image):
        return call["timeout"] is None  # it limits each wait, which no option of ours does
    return isinstance(image, str) and (is_data_url(image) or local_path(image) is not None)


def _decode_image_column(call: Call) -> Any:
    """TRL's images are decoded by ``datasets`` before any processor sees them."""
    stored = stored_image(call["value"]) if isinstance(call["value"], dict) else None
    if stored is None or not call["self"].decode:
        return call()
    from PIL import ExifTags, Image

    from qwen_vl_safe._frameworks.media import load_image
    from qwen_vl_safe._image.jpeg import preload

    def decode(file: WholeImage) -> Any:
        if file.plain and getattr(call["self"], "mode", None) in (None, "RGB"):
            image = Image.open(io.BytesIO(file.data))
            # Without that tag, all that the host does is load it.
            if ExifTags.Base.Orientation not in image.getexif() and preload(image, file.plain):
                image.filename = file.path or ""
                return image
        return call(value={"path": file.path, "bytes": None if file.path else file.data})

    return load_image(stored[0], decode, name=stored[1])


def _fetch_videos(call: Call) -> Any:
    """A processor's way in. The host's refuses to work without a decoder that it knows."""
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
    known = decoder == "torchcodec" or (decoder == "pyav" and not is_http(source))
    contradictory = sample is None and None not in rate.values()
    if not (known and _takes_video(source)) or contradictory:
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

    from qwen_vl_safe._frameworks.media import header_of, load_video

    def read(video: AnyVideo) -> Any:
        fps, duration = video.fps, video.duration_s
        if decoder == "pyav":
            header = header_of(video, source)
            if header.is_one_of_several:
                return call()
            rate = header.average_rate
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
        frames = video.read(indices)
        metadata.frames_indices = sampled if frames.indices == indices else frames.indices
        if decoder == "pyav":
            return frames.data.permute(0, 2, 3, 1).numpy(), metadata
        return frames.data, metadata

    return load_video(source, read, decoder)


def _preprocess(call: Call) -> Any:
    if not hasattr(call["self"], "rescale_and_normalize"):  # a processor that needs no torch
        return call()
    from qwen_vl_safe._frameworks.transformers import tensors

    settings = call.by_name()
    part, media = settings.pop("self"), settings.pop("images", settings.pop("videos", None))
    if not tensors.suits(part, media, settings):
        return call()
    return tensors.in_one_pass(call.function, part, media, settings)


_QWEN_PROCESSORS = {
    "qwen2_vl.image_processing_qwen2_vl": "Qwen2VLImageProcessor",
    "qwen2_vl.image_processing_qwen2_vl_fast": "Qwen2VLImageProcessorFast",
    "qwen2_vl.video_processing_qwen2_vl": "Qwen2VLVideoProcessor",
    "qwen3_vl.video_processing_qwen3_vl": "Qwen3VLVideoProcessor",
}
HOOKS = (
    Hook("transformers.image_utils", "load_image", ("image",), _load_image),
    Hook(
        "transformers.image_utils",
        "load_image_as_tensor",
        ("image",),
        _load_image_as_tensor,
        optional=True,
    ),
    Hook(
        "transformers.video_utils",
        "load_video",
        ("video", "backend", "sample_indices_fn"),
        _load_video,
        uses=("VideoMetadata", "default_sample_indices_fn"),
    ),
    Hook(
        "transformers.video_processing_utils",
        "BaseVideoProcessor.fetch_videos",
        ("video_url_or_urls", "sample_indices_fn"),
        _fetch_videos,
    ),
    # Optional, since many projects have a package of their own by this name.
    Hook(
        "datasets.features.image",
        "Image.decode_example",
        ("self", "value"),
        _decode_image_column,
        optional=True,
    ),
    # These only save time, so nothing is lost where the private method is gone.
    *(
        Hook(f"transformers.models.{module}", f"{name}._preprocess", (), _preprocess, optional=True)
        for module, name in _QWEN_PROCESSORS.items()
    ),
)
