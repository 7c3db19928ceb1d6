"""LLaMA-Factory's images, resized by the kernels, or only measured while it tokenises."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from qwen_vl_safe._frameworks.media import WholeImage, load_image
from qwen_vl_safe._frameworks.sources import stored_image
from qwen_vl_safe._image.colour import is_opaque
from qwen_vl_safe._image.png_rows import read_rows
from qwen_vl_safe._image.resize import image_kernel
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe.options import default_options

PluginsWay = Callable[[object], Image.Image]  # the plugin's own, from an entry to its image

_FINISHED = "_is_regularized"  # an attribute, and not in ``info``, so that copies do not have it
_SIZED_BY_HEADER = ("JPEG", "MPO", "PNG", "WEBP")  # loading may turn a TIFF


@dataclass(frozen=True)
class _Outline:
    """Stands for an image in the plugin's ``_preprocess_image``, and notes how that resizes it."""

    width: int
    height: int
    resizes: tuple[Size, ...] = ()
    mode = "RGB"

    def resize(self, size: tuple[int, int]) -> _Outline:
        return _Outline(*size, (*self.resizes, Size(*size[::-1])))


@dataclass(frozen=True)
class Regularizer:
    """What one plugin does to each image and frame, under one call's pixel budgets."""

    plugin: Any
    settings: Mapping[str, Any]

    def resizes(self, size: Size) -> tuple[Size, ...] | None:
        """The sizes that it takes an image through. None if it may do more than resize."""
        preprocess = self.plugin._preprocess_image
        if not preprocess.__module__.startswith("llamafactory."):  # a user's may do anything
            return None
        try:
            outline = preprocess(_Outline(size.width, size.height), **self.settings)
        except (AttributeError, TypeError, ZeroDivisionError):  # the real call decides
            return None
        resizes: tuple[Size, ...] = outline.resizes
        return resizes if all(map(min, resizes)) else None

    def load(self, image: object, by_plugin: PluginsWay) -> Image.Image:
        """Loads and resizes one entry of a list of images or frames."""
        if isinstance(image, Image.Image) and hasattr(image, _FINISHED):
            return image
        if (stored := stored_image(image)) is None:
            return by_plugin(image)

        def decode(file: WholeImage) -> Image.Image:
            image = self._by_kernel(file, by_plugin) or by_plugin(file.open())
            image.load()  # one that needs no resizing has only been opened
            return image

        return load_image(stored[0], decode, stored[1])

    def _by_kernel(self, file: WholeImage, by_plugin: PluginsWay) -> Image.Image | None:
        header, kernel = file.header(), image_kernel(default_options())
        if kernel is None or header.mode not in ("RGB", "RGBA"):
            return None
        if header.format not in _SIZED_BY_HEADER or "transparency" in header.info:
            return None
        if not (resizes := self.resizes(Size(header.height, header.width))):
            return None
        image = None
        if file.jpeg is not None:
            image = file.jpeg.resized(resizes[0], kernel)
            if image is None:
                file.jpeg.preload(header)
        elif (rows := read_rows(header, file.data)) is not None:
            if rows.is_plain and is_opaque(rows.pixels()):
                image = kernel.resize(rows.pixels(), resizes[0])
            else:
                rows.preload()
        if image is None:
            # Pillow weighs colours by their alpha, which in most screenshots is opaque.
            if header.mode == "RGBA" and header.getchannel("A").getextrema() != (255, 255):
                return by_plugin(header)
            rgb = header if header.mode == "RGB" else header.convert("RGB")
            image = kernel.resize(rgb, resizes[0])
        for size in resizes[1:]:
            image = kernel.resize(image, size)
        image.info = header.info.copy()
        return image

    def final_size(self, source: object) -> Size | None:
        """The size that ``load`` would give. The file is checked for a cut, but not decoded."""
        if (stored := stored_image(source)) is None:
            return None

        def measure(file: WholeImage) -> Size:
            if (header := file.header()).format not in _SIZED_BY_HEADER:
                header.load()
            return Size(header.height, header.width)

        size = load_image(stored[0], measure, stored[1], needs_pixels=False)
        resizes = self.resizes(size)
        return None if resizes is None else (size, *resizes)[-1]


def finished(image: Image.Image) -> Image.Image:
    """Marks a frame as regularized, since a second pass by the plugin could resize it again."""
    setattr(image, _FINISHED, True)
    return image


def image_grids(plugin: Any, images: Sequence[object], processor: Any) -> torch.Tensor | None:
    """The ``image_grid_thw`` that the plugin would get from the pixels. None if it needs them."""
    from qwen_vl_safe._frameworks.transformers import tensors

    budgets = {
        key: getattr(processor, key, None) for key in ("image_max_pixels", "image_min_pixels")
    }
    part, regularizer = processor.image_processor, Regularizer(plugin, budgets)
    is_known = type(part).__name__.startswith("Qwen2VLImageProcessor") and tensors.takes_kernels(
        part
    )
    if not is_known or None in budgets.values():
        return None
    sizes = [size for size in map(regularizer.final_size, images) if size is not None]
    return tensors.image_grids(part, sizes) if len(sizes) == len(images) else None
