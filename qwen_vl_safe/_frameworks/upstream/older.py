"""``vision_process`` as releases 0.0.6 to 0.0.11 have it, for a program that has one installed.

Their functions take a factor where ours take a patch size, and a list of frames stays a list of
images. A call with an argument that they lack was written for 0.0.14, and is answered as by that.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from PIL import Image

from qwen_vl_safe import vision_process as ours
from qwen_vl_safe._frameworks.frame_lists import load_frames
from qwen_vl_safe._frameworks.upstream.releases import Generation
from qwen_vl_safe._loader.handlers import Item
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._request.parts import is_pair, kind_of, source_in

Part = Mapping[str, Any]

_OWN_SIGNATURES = ("fetch_image", "fetch_video", "process_vision_info")
_LIST_FPS = 2.0


class OlderVisionProcess(ModuleType):
    """Every name but these functions is read from, and set on, our own module."""

    _generation: Generation
    _named_size_pixels: tuple[float, float]
    _factor: int
    _unpatched: dict[str, Any]

    def __init__(self, name: str, generation: Generation) -> None:
        super().__init__(name)
        vars(self).update(
            __spec__=ModuleSpec(name, None),
            __all__=[each for each in vars(ours) if not each.startswith("_")],
            _generation=generation,
            # They are the defaults of its smart_resize, so setting a constant later leaves them.
            _named_size_pixels=(ours.MIN_PIXELS, ours.MAX_PIXELS),
            _factor=ours.IMAGE_FACTOR,
            _unpatched=dict(vars(ours)),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(ours, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in (*_OWN_SIGNATURES, "smart_resize", "smart_nframes"):
            vars(self)[name] = value
        if name not in _OWN_SIGNATURES:
            setattr(ours, name, value)

    def __delattr__(self, name: str) -> None:
        """``mock.patch`` undoes itself so, since it did not find the name in ``vars``."""
        vars(self).pop(name, None)
        if name in self._unpatched:
            setattr(ours, name, self._unpatched[name])

    def __reduce__(self) -> tuple[Any, ...]:
        """Its functions are methods, and a program may send one to a worker."""
        return importlib.import_module, (self.__name__,)

    def smart_resize(
        self,
        height: int,
        width: int,
        factor: int | None = None,
        min_pixels: float | None = None,
        max_pixels: float | None = None,
    ) -> tuple[int, int]:
        least, most = self._named_size_pixels
        if max_pixels is None:
            max_pixels = max(most, min_pixels or 0)
        if min_pixels is None:
            min_pixels = min(least, max_pixels)
        resize = ours._ORIGINALS["smart_resize"]
        size: tuple[int, int] = resize(
            height, width, factor or self._factor, min_pixels, max_pixels
        )
        return size

    def smart_nframes(self, ele: Part, total_frames: int, video_fps: float) -> int:
        if self._generation is Generation.V0_0_6 and ele.get("nframes") is None:
            # Ours rounds down, so half a step more rounds to the nearest.
            wanted = total_frames / video_fps * float(ele.get("fps") or ours.FPS)
            rounded = ours.round_by_factor(wanted, ours.FRAME_FACTOR) + ours.FRAME_FACTOR / 2
            ele = {**ele, "fps": rounded * video_fps / total_frames}
        count: int = ours._ORIGINALS["smart_nframes"](ele, total_frames, video_fps)
        return count

    def fetch_image(self, ele: Part, size_factor: int | None = None, **newer: Any) -> Any:
        if newer:
            return ours.fetch_image(ele, size_factor=size_factor, **newer)
        return self._load([Item("image", ele)], size_factor)[0]

    def fetch_video(
        self,
        ele: Part,
        image_factor: int | None = None,
        return_video_sample_fps: bool = False,
        **newer: Any,
    ) -> Any:
        if newer:
            newer["return_video_sample_fps"] = return_video_sample_fps
            return ours.fetch_video(ele, image_factor=image_factor, **newer)
        source = source_in(ele, "video")
        if isinstance(source, (list, tuple)) and not is_pair(source):
            video, sample_fps = self._images_of(source, ele, image_factor), ele.get("fps")
        else:
            clip = self._load_file(ele, image_factor)
            video, sample_fps = clip.frames, clip.sample_fps
        return (video, sample_fps or _LIST_FPS) if return_video_sample_fps else video

    def process_vision_info(
        self, conversations: Any, return_video_kwargs: bool = False, *more: Any, **newer: Any
    ) -> tuple[Any, ...]:
        if more or newer:
            return ours.process_vision_info(conversations, return_video_kwargs, *more, **newer)
        parts = ours.extract_vision_info(conversations)
        stills = [part for part in parts if kind_of(part) != "video"]
        if "fetch_image" in vars(self):  # the program has replaced it
            images = [self.fetch_image(part) for part in stills]
        else:
            images = self._load([Item("image", part) for part in stills], None)
        clips = [part for part in parts if kind_of(part) == "video"]
        pairs = [self.fetch_video(part, return_video_sample_fps=True) for part in clips]
        videos, rates = [video for video, _ in pairs], [rate for _, rate in pairs]
        if return_video_kwargs:
            return images or None, videos or None, {"fps": rates}
        return images or None, videos or None

    def _images_of(self, frames: Sequence[object], ele: Part, factor: int | None) -> list[Any]:
        sizing = {key: value for key, value in ele.items() if key not in ("type", "video")}

        def load_frame(frame: object) -> Image.Image:
            part = {"image": frame, **sizing}
            image: Image.Image = self.fetch_image(part, size_factor=factor or self._factor)
            return image

        images = load_frames(frames, load_frame)
        padding = ours.ceil_by_factor(len(images), ours.FRAME_FACTOR) - len(images)
        return [*images, *[images[-1]] * padding]

    def _load_file(self, ele: Part, factor: int | None) -> Any:
        changes: dict[str, Any] = {}
        if self._generation is Generation.V0_0_6:
            changes["smart_nframes"] = self.smart_nframes
            if isinstance(ele, Mapping) and ele.get("max_pixels") is not None:
                changes.update(video_max_pixels=math.inf, video_total_pixels=math.inf)
                ele = {**ele, "total_pixels": None}
        return self._load([Item("video", ele)], factor, **changes)[0]

    def _load(self, items: list[Item], factor: int | None, **changes: Any) -> list[Any]:
        """Its limits are in pixels, whatever the factor."""
        loader = make_loader(factor=factor or self._factor, can_drop=False)
        least, most = self._named_size_pixels
        limits = {name.lower(): getattr(ours, name) for name in ours._SUCCESSORS}
        limits["image_min_token_num"] = least / loader.factor**2
        limits["image_max_token_num"] = most / loader.factor**2
        loader = replace(loader, rules=replace(loader.rules, **(limits | changes)))
        return [loaded.value for loaded in loader.load(items)]
