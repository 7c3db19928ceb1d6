"""The picture that ``preview`` draws: an item's frames, or a record's text, media and boxes."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from qwen_vl_safe._check.media import TURNED
from qwen_vl_safe._datasets.records import Chat, MediaTask
from qwen_vl_safe._datasets.tables import open_table
from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._frameworks.rules import Trainer
from qwen_vl_safe._image.decode import image_header_size
from qwen_vl_safe._inputs.sizing import checked, split_defaults, with_defaults
from qwen_vl_safe._loader.handlers import Item, differences
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.parts import source_in
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe.errors import (
    InvalidElementError,
    MediaError,
    RequestError,
    naming,
    safe_line,
    summary_of,
)
from qwen_vl_safe.options import Options

_SHEET_WIDTH, _MARGIN, _LINE, _FONT_SIZE = 1280, 8, 22, 15
_MOST_TILES = 96
_BACKGROUND, _INK, _ALERT = (24, 24, 28), (235, 235, 235), (255, 150, 50)


_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_IN_JSON = re.compile(r'\{[^{}]*?"(?:bbox|point)_2d"\s*:\s*\[([^\[\]{}]*)\][^{}]*\}')
_LABEL = re.compile(r'"label"\s*:\s*"([^"]*)"')
_IN_TOKENS = re.compile(
    r"(?:<\|object_ref_start\|>([^<]*)<\|object_ref_end\|>)?<\|box_start\|>([^<]*)<\|box_end\|>"
)
THOUSANDTHS = Size(1000, 1000)


_LONGEST_TURN = 2000
_BOX_COLOUR = (0, 255, 120)
_QWEN_3_PATCH_SIZE = 16


class _Tile(NamedTuple):
    picture: Image.Image
    label: str = ""
    repaired: bool = False


class Sheet(NamedTuple):
    picture: Image.Image
    lines: list[str]  # the text in it


def loader_for(patch_size: int) -> Loader:
    return make_loader(patch_size, replace(Options(), dtype="uint8"))


def preview(files: list[str], settings: dict[str, Any], patch_size: int) -> Sheet:
    loader = loader_for(patch_size)
    item = Item("video", {"video": files if len(files) > 1 else files[0], **settings})
    if len(files) == 1:
        with (
            naming(describe(files[0])),
            open_source(files[0], loader.options, loader.job(1).deadline) as blob,
        ):
            if sniffing.is_image(blob.read(0, 64)) or sniffing.is_heif(blob.read(0, 64)):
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
        reasons = differences(item, loader.job(1))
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


class Box(NamedTuple):
    corners: list[float]  # x and y of one point, or of two opposite corners
    label: str


def boxes_in_text(text: str, json_units: Size) -> Iterator[Box]:
    """Qwen2-VL's tokens are in thousandths. The units of ``bbox_2d`` depend on the model."""
    found = [(each[2], each[1] or "", THOUSANDTHS) for each in _IN_TOKENS.finditer(text)]
    for each in _IN_JSON.finditer(text):
        found.append((each[1], next(iter(_LABEL.findall(each[0])), ""), json_units))
    for numbers, label, units in found:
        if len(values := list(map(float, _NUMBER.findall(numbers)))) in (2, 4):
            yield Box(_shares(values, units), label)


def boxes_in_objects(objects: Mapping[str, Any], image: int, stored: Size) -> list[Box]:
    """ms-swift's column, which is in pixels of the stored image unless it says "norm1"."""
    try:
        units = Size(1, 1) if objects.get("bbox_type") == "norm1" else stored
        boxes, names = objects["bbox"], objects.get("ref") or []
        owners = [*(objects.get("image_id") or []), *[0] * len(boxes)]
        return [
            Box(_shares(box, units), str(names[number]) if len(names) == len(boxes) else "")
            for number, box in enumerate(boxes)
            if owners[number] == image
        ]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InvalidElementError(f"its objects are malformed ({summary_of(error)})") from error


def _shares(values: Sequence[float], units: Size) -> list[float]:
    if len(values) not in (2, 4) or any(map(math.isnan, values)):
        raise ValueError("a box must have 2 or 4 numbers")
    sides = (units.width, units.height) * 2
    return [value / side for value, side in zip(values, sides, strict=False)]


def preview_record(
    path: Path, number: int, root: Path | None, settings: dict[str, Any], patch_size: int
) -> tuple[Sheet, list[Any], bool]:
    """The sheet, the sources that it shows, and whether the record has no error."""
    record = _record_at(path, number)
    reading = Trainer().layout(path, root)(record)
    turns = list(_turn_texts(reading.chat())) if reading.chat else []
    lines = [f"{path}, record {number}", *(text[:_LONGEST_TURN] for _, text in turns)]
    errors = [f"{kind}: {detail}" for kind, detail in reading.faults]
    objects = record.get("objects") if isinstance(record, Mapping) else None
    loader, defaults = loader_for(patch_size), split_defaults(settings)[0]
    if objects:  # ms-swift, whose column this is, does not turn images
        loader = replace(loader, options=replace(loader.options, exif_orientation=False))
    tasks, sheets, images = [t for t in reading.tasks if isinstance(t, MediaTask)], [], 0
    for task in tasks:
        part = with_defaults(task.part, checked(defaults[task.kind], task.kind))
        item = Item(task.kind, part)
        # Text does not say which image a box is on, so it goes on the last one before it.
        text = "\n".join(text for latest, text in turns if latest == images)
        mark = partial(_mark, item, images, text, objects, loader.job(1), patch_size)
        images += task.kind == "image"
        try:
            sheets.append(item_sheet(item, loader, patch_size, mark))
        except MediaError as error:
            errors.append(f"{type(error).__name__}: {error}")
    heading = text_sheet(list(map(safe_line, lines)), list(map(safe_line, errors)))
    sources = [source_in(task.part, task.kind) for task in tasks]
    return stacked([heading, *sheets]), sources, not errors


def _record_at(path: Path, number: int) -> Any:
    try:
        row = next(islice(open_table(path).rows(), number, None), None)
    except (OSError, EOFError) as error:
        raise RequestError(f"cannot read {path} as a table: {error}") from error
    if row is None:
        raise RequestError(f"{path} has no readable record {number}; they are counted from 0")
    if row.error is not None:
        raise InvalidElementError(f"record {number} (line {row.line}) is {row.error}")
    return row.value


def _turn_texts(chat: Chat) -> Iterator[tuple[int, str]]:
    """Each turn's text, and the number of the latest image by its end."""
    images = 0
    for message in chat.messages:
        content = message["content"]
        if not isinstance(content, str):
            images += sum(part["type"] == "image" for part in content)
            content = "".join(part.get("text", f"<{part['type']}>") for part in content)
        yield max(images - 1, 0), f"{message['role']}: {content}"


def _mark(
    item: Item, number: int, text: str, objects: Any, job: Job, patch_size: int, image: Image.Image
) -> list[str]:
    """Draws the boxes on the image, and says where they are."""
    size = Size(image.height, image.width)
    found = list(boxes_in_text(text, THOUSANDTHS if patch_size == _QWEN_3_PATCH_SIZE else size))
    if objects:
        stored = image_header_size(source_in(item.part, "image"), job)
        found += boxes_in_objects(objects, number, stored)
    pen, thickness, lines = ImageDraw.Draw(image), max(2, max(size) // 250), []
    for corners, label in found:
        inside = [min(max(share, 0.0), 1.0) for share in corners]
        xs = sorted(round(share * image.width) for share in inside[::2])
        ys = sorted(round(share * image.height) for share in inside[1::2])
        margin = 2 * thickness if len(corners) == 2 else 0
        outline = (xs[0] - margin, ys[0] - margin, xs[-1] + margin, ys[-1] + margin)
        pen.rectangle(outline, outline=_BOX_COLOUR, width=thickness)
        label = safe_line(label[:80])
        corner = (xs[0] + 2 * thickness, ys[0] + thickness)
        pen.text(corner, label, _BOX_COLOUR, font_size=6 * thickness)
        where = f"({xs[0]}, {ys[0]})" + (f" to ({xs[-1]}, {ys[-1]})" if len(xs) > 1 else "")
        outside = "; it reaches outside the image" if inside != corners else ""
        lines.append(f"box {label!r} at {where}{outside}")
    return lines
