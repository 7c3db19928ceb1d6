"""LLaMA-Factory.

Its plugins call ``av.open`` in four places: three decode a video, and one counts its tokens without
decoding. All four get the same stand-in for the container, so they agree, and each keeps its rules.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe._frameworks.sources import local_path, stored_image

if TYPE_CHECKING:
    from qwen_vl_safe._frameworks.media import WholeImage


def _regularize_images(call: Call) -> Any:
    from qwen_vl_safe._frameworks.media import load_image

    def regularize(image: object) -> Any:
        return call(images=[image])["images"][0]

    def decode(file: WholeImage) -> Any:
        image = regularize(file.open())
        image.load()  # one that needs no resizing has only been opened
        return image

    def load(image: object) -> Any:
        stored = stored_image(image)
        return regularize(image) if stored is None else load_image(stored[0], decode, stored[1])

    return {"images": [load(image) for image in call["images"]]}


def _get_video_sample_indices(call: Call) -> Any:
    """The container is told which frames will be wanted, so that it decodes only those."""
    from qwen_vl_safe._frameworks.llamafactory.container import Stream

    stream = call["video_stream"]
    return stream.select(call()) if isinstance(stream, Stream) else call()


class _PyAV:
    """Takes the place of ``av`` in that one module."""

    def __init__(self, av: ModuleType) -> None:
        self._av = av

    def __getattr__(self, name: str) -> Any:
        return getattr(self._av, name)

    def open(self, file: object, *args: Any, **kwargs: Any) -> Any:
        from qwen_vl_safe._frameworks.llamafactory.container import Container

        path = local_path(file)
        if path is not None and not kwargs and args in ((), ("r",)):
            container = Container(path)
            if not container.streams[0].is_one_of_several:
                return container
            container.close()
        return self._av.open(file, *args, **kwargs)


def _replace_av(module: ModuleType) -> None:
    vars(module)["av"] = _PyAV(module.av)


HOOKS = (
    Hook(
        "llamafactory.data.mm_plugin",
        "MMPluginMixin._regularize_images",
        ("images",),
        _regularize_images,
    ),
    Hook(
        "llamafactory.data.mm_plugin",
        "MMPluginMixin._get_video_sample_indices",
        ("video_stream",),
        _get_video_sample_indices,
        prepare=_replace_av,
        uses=("av",),
    ),
)
