"""unsloth, whose ``unsloth_zoo.vision_utils`` is a copy of an older ``qwen_vl_utils``.

It guards what it downloads, so URLs stay with its own code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe._frameworks.sources import is_data_url, stored_image

if TYPE_CHECKING:
    from qwen_vl_safe._frameworks.media import AnyVideo, WholeImage

_DECODERS = ("decord", "torchcodec", "torchvision")


def _decode_image(call: Call) -> Any:
    """Loads an image for ``fetch_image`` and the collator, in releases that share this function."""
    return _load_image(call["image"], lambda image: call(image=image))


def _fetch_image(call: Call) -> Any:
    part = call["ele"]
    if hasattr(call.module, "_decode_image") or "image" not in part:
        return call()
    return _load_image(part["image"], lambda image: call(ele={**part, "image": image}))


def _load_image(source: Any, hosts_load: Callable[[object], Any]) -> Any:
    from qwen_vl_safe._frameworks.media import load_image

    def decode(file: WholeImage) -> Any:
        image = hosts_load(file.open())
        image.load()  # an RGB one has only been opened
        return image

    is_url = is_data_url(source) or (isinstance(source, str) and source.startswith("file:///"))
    stored = (source, None) if is_url else stored_image(source)
    return hosts_load(source) if stored is None else load_image(stored[0], decode, stored[1])


def _fetch_video(call: Call) -> Any:
    from qwen_vl_safe._frameworks.frame_lists import grey_frames, load_frames
    from qwen_vl_safe._frameworks.media import load_item

    def fetch(video: object) -> Any:
        return call(ele={**call["ele"], "video": video})

    source = call["ele"]["video"]
    if isinstance(source, (list, tuple)):
        return fetch(load_frames(source, lambda frame: _load_image(frame, lambda image: image)))
    if not isinstance(source, str):
        return call()
    # The host tries a second reader after any error. As one item, that is one refusal.
    return load_item("video", source, lambda *_: call(), lambda: fetch(grey_frames(())))


def _replace_readers(module: ModuleType) -> None:
    readers = module.VIDEO_READER_BACKENDS
    for name in readers.keys() & _DECODERS:
        readers[name] = functools.partial(_read_video, module, readers[name])


def _read_video(module: ModuleType, hosts_reader: Callable[..., Any], ele: dict[str, Any]) -> Any:
    import torch

    from qwen_vl_safe._frameworks.media import load_video

    decoder = module.get_video_reader_backend()
    if decoder == "torchvision" and ele.keys() & {"video_start", "video_end"}:
        return hosts_reader(ele)  # that reader has a rule of its own for a range

    def read(video: AnyVideo) -> tuple[torch.Tensor, float]:
        first, last, total = module.calculate_video_frame_range(ele, video.num_frames, video.fps)
        count = module.smart_nframes(ele, total_frames=total, video_fps=video.fps)
        indices = torch.linspace(first, last, count).round().long().tolist()
        return video.read(indices).data, count / total * video.fps

    return load_video(ele["video"], read, decoder)


HOOKS = (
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
