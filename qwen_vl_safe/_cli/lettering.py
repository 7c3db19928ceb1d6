"""Draws text in any script that an installed font has. Pillow's own font has only Latin letters."""

from __future__ import annotations

import functools
import shutil
import subprocess
from collections.abc import Iterator
from itertools import groupby

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]

_PILLOWS_OWN = ""
# For systems without fontconfig. Pillow looks for these names in the system's folders of fonts.
_USUAL_FONTS = (
    *("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc", "DejaVuSans.ttf"),
    *("Hiragino Sans GB.ttc", "Arial Unicode.ttf", "msyh.ttc"),
)
_NO_CHARACTER = "\uffff"  # a font draws it as it draws every character that it lacks
_SAMPLE_SIZE = 16
_fonts_in_use = [_PILLOWS_OWN]


def without_a_font(text: str) -> str:
    """The characters of the text that no installed font has, each listed once."""
    return "".join(each for each in dict.fromkeys(text) if _font_with(each) is None)


def draw_text(
    picture: Image.Image, at: tuple[float, float], text: str, colour: Colour, size: int
) -> None:
    """``at`` is the line's top left corner."""
    pen, x = ImageDraw.Draw(picture), at[0]
    for name, characters in groupby(_drawable(text), _font_with):
        run, font = "".join(characters), _font(name, size)
        pen.text((x, at[1] + size), run, colour, font, anchor="ls")
        x += font.getlength(run)


def wrapped(text: str, size: int, width: int) -> Iterator[str]:
    """Lines of at most ``width`` pixels. They end at a space if there is one; Chinese has none."""
    line = ""
    used = 0.0
    for character in _drawable(text):
        if used + _width(character, size) > width:
            before, _, after = line.rpartition(" ")
            full, line = (before, after) if len(before) > len(after) else (line, "")
            used = sum(_width(each, size) for each in line)
            yield full
        line, used = line + character, used + _width(character, size)
    yield line


def _drawable(text: str) -> str:
    """A character that no font has becomes its escape, which says more than an empty box."""
    return "".join(each if _font_with(each) is not None else ascii(each)[1:-1] for each in text)


@functools.cache
def _width(character: str, size: int) -> float:
    return _font(_font_with(character), size).getlength(character)


@functools.cache
def _font(name: str | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)


@functools.cache
def _font_with(character: str) -> str | None:
    if character.isascii():
        return _PILLOWS_OWN
    for name in _candidates(character):
        sample = _sample(name, character)
        if sample is not None and sample != _sample(name, _NO_CHARACTER):
            if name not in _fonts_in_use:
                _fonts_in_use.append(name)
            return name
    return None


def _candidates(character: str) -> Iterator[str]:
    yield from _fonts_in_use
    if shutil.which("fc-list"):
        command = ["fc-list", "--format", "%{file}\n", f":charset={ord(character):x}"]
        listed = subprocess.run(
            command, capture_output=True, text=True, errors="surrogateescape", check=False
        )
        yield from sorted(listed.stdout.splitlines(), key=lambda path: ("Bold" in path, len(path)))
    else:
        yield from _USUAL_FONTS


def _sample(name: str, character: str) -> bytes | None:
    try:
        font = _font(name, _SAMPLE_SIZE)
    except OSError:  # it is not installed, or has no such size, as a font of coloured emoji
        return None
    picture = Image.new("L", (2 * _SAMPLE_SIZE, 2 * _SAMPLE_SIZE))
    ImageDraw.Draw(picture).text((0, 0), character, 255, font)
    return picture.tobytes()
