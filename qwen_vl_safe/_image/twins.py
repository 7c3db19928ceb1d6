"""Copies of an image that cost nothing until their pixels are used.

A twin starts without the attribute that holds the pixels. Whatever reads or writes them has to ask
for that attribute, and the twin then takes a copy and becomes an ordinary image. Until then it is
known to equal its original, which no one else may hold. A format's tables are left out likewise.
"""

from __future__ import annotations

import copy
import functools
from typing import Any, SupportsIndex

from PIL import Image

_PIXELS = "_im" if hasattr(Image.Image, "im") else "im"  # a property from Pillow 11 on
_ORIGINAL = "_qwen_vl_safe_original"


class _Twin(Image.Image):
    def __getattr__(self, name: str) -> object:
        if name in vars(vars(self).get(_ORIGINAL, self)):
            _settled(self)
        return object.__getattribute__(self, name)

    def __deepcopy__(self, memo: object) -> Image.Image:
        return copy_of(self)

    # These two go by the class.

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return _settled(self).__reduce_ex__(protocol)

    def __eq__(self, other: object) -> bool:
        return _settled(self) == (_settled(other) if isinstance(other, _Twin) else other)


def twin_of(original: Image.Image) -> Image.Image:
    """The caller gives up the original, which must be loaded."""
    return _with_pixels_of(original, original)


def original_of(image: Image.Image) -> Image.Image:
    """The image whose pixels this one still shares, only to be read; or else itself."""
    attributes = vars(image)
    original: Image.Image = attributes.get(_ORIGINAL, image)
    return image if _PIXELS in attributes else original


def copy_of(image: Image.Image) -> Image.Image:
    """Pillow's own ``copy`` loses the class, the format and the file's name. A twin gets a twin."""
    original = original_of(image)
    if original is not image:
        return _with_pixels_of(original, image)
    return _settled(_with_pixels_of(_settled(image), image))


def _with_pixels_of(original: Image.Image, image: Image.Image) -> Image.Image:
    twin = object.__new__(_twin_class(type(original)))  # type: ignore[arg-type]
    for name, value in vars(image).items():
        if not (image is original and _is_copied_late(name, value)):
            vars(twin)[name] = _copied(value)
    vars(twin)[_ORIGINAL] = original
    twin.readonly = 0
    twin.palette = image.palette and image.palette.copy()
    twin._exif = None  # it is read from ``info`` again
    return twin


def _is_copied_late(name: str, value: object) -> bool:
    return name == _PIXELS or (isinstance(value, (dict, list)) and name not in ("info", "tile"))


def _copied(value: object) -> object:
    return copy.deepcopy(value) if isinstance(value, (dict, list)) else value


@functools.cache
def _twin_class(ordinary: type[Image.Image]) -> type[_Twin]:
    attributes = {"__module__": ordinary.__module__}
    return type(ordinary.__name__, (_Twin, ordinary), attributes)


def _settled(twin: Image.Image) -> Image.Image:
    """The same object, as an ordinary image. Several threads may be at this together."""
    attributes = vars(twin)
    original = attributes.get(_ORIGINAL)
    if original is not None:
        if _PIXELS not in attributes:
            attributes.setdefault(_PIXELS, original.im.copy())
        for name in vars(original).keys() - attributes.keys():
            attributes.setdefault(name, _copied(vars(original)[name]))
        twin.__class__ = type(original)
        attributes.pop(_ORIGINAL, None)
    return twin
