"""Loads one item and lays its frames out as a captioned sheet."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from qwen_vl_safe import vision_process
from qwen_vl_safe._engine import appearance
from qwen_vl_safe._engine.items import Item
from qwen_vl_safe._engine.loader import Loader
from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._sources import identify
from qwen_vl_safe._sources.describe import describe
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe.check.media import TURNED
from qwen_vl_safe.errors import MediaError, naming, safe_line
from qwen_vl_safe.options import Options

_SHEET_WIDTH, _MARGIN, _LINE, _FONT_SIZE = 1280, 8, 22, 15
_MOST_TILES = 96
_BACKGROUND, _INK, _ALERT = (24, 24, 28), (235, 235, 235), (255, 150, 50)


class _Tile(NamedTuple):
    picture: Image.Image
    label: str = ""
    repaired: bool = False


class Sheet(NamedTuple):
    picture: Image.Image
    lines: list[str]  # the text in it


def loader_for(patch_size: int) -> Loader:
    return vision_process._loader(patch_size, replace(Options(), dtype="uint8"))


def preview(files: list[str], settings: dict[str, Any], patch_size: int) -> Sheet:
    loader = loader_for(patch_size)
    item = Item("video", {"video": files if len(files) > 1 else files[0], **settings})
    if len(files) == 1:
        with (
            naming(describe(files[0])),
            open_source(files[0], loader.options, loader.job(1).deadline) as blob,
        ):
            if identify.is_image(blob.read(0, 64)) or identify.is_heif(blob.read(0, 64)):
                item = Item("image", {"image": files[0], **settings})
    return item_sheet(item, loader, patch_size)


def item_sheet(
    item: Item,
    loader: Loader,
    patch_size: int,
    mark: Callable[[Image.Image], list[str]] | None = None,
) -> Sheet:
    """``mark`` may draw on an image, and returns lines for its caption."""
    loaded, marks = loader.load([item])[0], []
    if isinstance(clip := loaded.value, Clip):
        size, frames = Size(*clip.frames.shape[2:]), len(clip.frames)
        what = f"{frames} frames of {size.width}x{size.height} at {clip.sample_fps:.2f} a second"
        tiles = _tiles(clip)
        what += f" ({len(tiles)} are shown)" if len(tiles) < frames else ""
    else:
        assert clip is not None
        size, frames = Size(clip.height, clip.width), None
        marks = mark(clip) if mark else []
        what, tiles = (
            f"image of {size.width}x{size.height}",
            [_Tile(clip, "", bool(loaded.repairs))],
        )
    tokens = geometry.token_count(loader.rules, Shape(size, frames), loader.factor)
    caption = [item.source, f"{what}; {tokens:,} tokens at patch size {patch_size}", *marks]
    caption += _appearance_lines(item, loader)
    repairs = [
        f"{repair.kind} ({repair.lost:.0%} lost): {repair.detail}" for repair in loaded.repairs
    ]
    return stacked([text_sheet(caption, list(map(safe_line, repairs))), Sheet(_grid(tiles), [])])


def _appearance_lines(item: Item, loader: Loader) -> list[str]:
    try:
        reasons = appearance.differences(item, loader.job(1))
    except MediaError:  # a list's first frame is unreadable, which is shown as a repair
        return []
    lines = []
    if TURNED in reasons:
        reasons.remove(TURNED)
        is_applied = loader.options.exif_orientation
        lines.append(TURNED if is_applied else "shown as stored, though a viewer turns it by EXIF")
    if reasons and loader.options.appearance == "stored":
        lines.append(
            f"it would look different when displayed ({', '.join(reasons)}); "
            "QWEN_VL_SAFE_APPEARANCE=displayed loads it that way"
        )
    return lines


def text_sheet(plain: list[str], alerts: list[str]) -> Sheet:
    lines = [
        (line, colour)
        for texts, colour in ((plain, _INK), (alerts, _ALERT))
        for text in texts
        for line in textwrap.wrap(text, 160)
    ]
    picture = Image.new("RGB", (_SHEET_WIDTH, 2 * _MARGIN + _LINE * len(lines)), _BACKGROUND)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(_FONT_SIZE)
    for number, (line, colour) in enumerate(lines):
        pen.text((_MARGIN, _MARGIN + number * _LINE), line, colour, font)
    return Sheet(picture, plain + alerts)


def stacked(sheets: list[Sheet]) -> Sheet:
    whole, top = Image.new("RGB", (_SHEET_WIDTH, sum(each.picture.height for each in sheets))), 0
    for each in sheets:
        whole.paste(each.picture, (0, top))
        top += each.picture.height
    return Sheet(whole, [line for each in sheets for line in each.lines])


def _tiles(clip: Clip) -> list[_Tile]:
    return [
        _Tile(
            Image.fromarray(clip.frames[slot].permute(1, 2, 0).numpy()),
            f"{clip.seconds[slot]:.2f} s, frame {clip.metadata['frames_indices'][slot]:g}"
            + (", repaired" if slot in clip.repaired_slots else ""),
            slot in clip.repaired_slots,
        )
        for slot in range(0, len(clip.frames), math.ceil(len(clip.frames) / _MOST_TILES))
    ]


def _grid(tiles: list[_Tile]) -> Image.Image:
    columns = min(6, math.ceil(math.sqrt(len(tiles))))
    first = tiles[0].picture
    width = min(first.width, (_SHEET_WIDTH - _MARGIN) // columns - _MARGIN)
    height = max(1, round(first.height * width / first.width))
    step, row_height = (_SHEET_WIDTH - _MARGIN) // columns, height + _LINE + _MARGIN
    sheet = Image.new(
        "RGB", (_SHEET_WIDTH, row_height * math.ceil(len(tiles) / columns)), _BACKGROUND
    )
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    for number, tile in enumerate(tiles):
        x, y = _MARGIN + number % columns * step, number // columns * row_height
        sheet.paste(tile.picture.resize((width, height)), (x, y))
        if tile.repaired:
            pen.rectangle((x, y, x + width - 1, y + height - 1), outline=_ALERT, width=4)
        pen.text((x, y + height + 2), tile.label, _ALERT if tile.repaired else _INK, font)
    return sheet
