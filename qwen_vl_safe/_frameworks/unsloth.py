"""unsloth, whose ``unsloth_zoo.vision_utils`` is a copy of an older ``qwen_vl_utils``.

It guards what it downloads, so URLs stay with its own downloader, whose every request we check.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._frameworks import access
from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe._frameworks.sources import is_data_url, is_http, stored_image
from qwen_vl_safe._loader import nesting

if TYPE_CHECKING:
    from qwen_vl_safe._frameworks.media import AnyVideo, WholeImage

_DECODERS = ("decord", "torchcodec", "torchvision")


def _decode_image(call: Call) -> Any:
    """Loads an image for ``fetch_image`` and the collator, in releases that share this function."""
    return _load_image(call.module, call["image"], lambda image: call(image=image))


def _fetch_image(call: Call) -> Any:
    part = call["ele"]
    key = "image" if "image" in part else "image_url"
    if hasattr(call.module, "_decode_image") or key not in part:
        return call()
    return _load_image(call.module, part[key], lambda image: call(ele={**part, "image": image}))


def _check_fetchable_url(call: Call) -> Any:
    """It calls this before each request, and so for each redirect."""
    access.check_next_request(call["url"])
    return call()


def _downloads_it_itself(module: ModuleType, source: object) -> bool:
    return is_http(source) and hasattr(module, "_check_fetchable_url")


def _load_image(module: ModuleType, source: Any, their_load: Callable[[object], Any]) -> Any:
    from qwen_vl_safe._frameworks.media import load_image
    from qwen_vl_safe._request.parts import unwrap

    def decode(file: WholeImage) -> Any:
        image = their_load(file.open())
        image.load()  # an RGB one has only been opened
        return image

    is_url = is_data_url(source) or (isinstance(source, str) and source.startswith("file:///"))
    stored = (source, None) if is_url else stored_image(source)
    if stored is not None:
        return load_image(stored[0], decode, stored[1])
    name = unwrap(source)
    if isinstance(name, str) and _downloads_it_itself(module, name):
        return load_image(module.fetch_remote_media_bytes(name).getvalue(), decode, name)
    if isinstance(name, str) and access.has_allow_list():
        return load_image(name, decode)
    return their_load(source)


def _fetch_video(call: Call) -> Any:
    from qwen_vl_safe._frameworks.frame_lists import grey_frames, load_frames
    from qwen_vl_safe._frameworks.media import load_item
    from qwen_vl_safe._sources.names import describe

    def fetch(video: object) -> Any:
        return call(ele={**call["ele"], "video": video})

    def load_frame(frame: object) -> Any:
        return _load_image(call.module, frame, lambda image: image)

    def load_file(*_: object) -> Any:
        video, item = read_file(), nesting.open_item()
        assert item is not None
        # They may name a temporary file.
        item.repairs[:] = [replace(each, source=describe(source)) for each in item.repairs]
        return video

    def read_file() -> Any:
        with ExitStack() as files:
            if access.has_allow_list() and _downloads_it_itself(call.module, source):
                # Its own temporary file would lie outside allowed_folders.
                content = call.module.fetch_remote_media_bytes(source).getvalue()
                return fetch(files.enter_context(access.private_file(content, source)))
            return fetch(access.vetted(source, "video", files))

    source = call["ele"]["video"]
    if isinstance(source, (list, tuple)):
        return fetch(load_frames(source, load_frame))
    if not isinstance(source, str):
        return call()
    # The framework tries a second reader after any error. As one item, that is one refusal.
    return load_item("video", source, load_file, lambda: fetch(grey_frames(())))


def _replace_readers(module: ModuleType) -> None:
    readers = module.VIDEO_READER_BACKENDS
    for name in readers.keys() & _DECODERS:
        readers[name] = functools.partial(_read_video, module, readers[name])


def _read_video(module: ModuleType, their_reader: Callable[..., Any], ele: dict[str, Any]) -> Any:
    import torch

    from qwen_vl_safe._frameworks.media import load_video

    decoder = module.get_video_reader_backend()
    if decoder == "torchvision" and ele.keys() & {"video_start", "video_end"}:
        return their_reader(ele)  # that reader has a rule of its own for a range

    def read(video: AnyVideo) -> tuple[torch.Tensor, float]:
        first, last, total = module.calculate_video_frame_range(ele, video.num_frames, video.fps)
        count = module.smart_nframes(ele, total_frames=total, video_fps=video.fps)
        indices = torch.linspace(first, last, count).round().long().tolist()
        return video.read(indices).data, count / total * video.fps

    return load_video(ele["video"], read, decoder)


HOOKS = (
    Hook(
        "unsloth_zoo.vision_utils",
        "_check_fetchable_url",
        ("url",),
        _check_fetchable_url,
        optional=True,
    ),
    Hook("unsloth_zoo.vision_utils", "_decode_image", ("image",), _decode_image, optional=True),
    Hook("unsloth_zoo.vision_utils", "fetch_image", ("ele",), _fetch_image),
    Hook(
        "unsloth_zoo.vision_utils",
        "fetch_video",
        ("ele",),
        _fetch_video,
        prepare=_replace_readers,
        uses=(
            "VIDEO_READER_BACKENDS",
            "calculate_video_frame_range",
            "get_video_reader_backend",
            "smart_nframes",
        ),
    ),
)
