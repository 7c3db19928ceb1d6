"""One record of a dataset as a sheet: its text, and each image and video with its boxes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from qwen_vl_safe._engine.items import Item
from qwen_vl_safe._images.decode import image_header_size
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.parts import source_in
from qwen_vl_safe.check.datasets import open_table
from qwen_vl_safe.check.tasks import Chat, MediaTask
from qwen_vl_safe.check.trainers.base import Trainer
from qwen_vl_safe.cli import boxes, contact_sheet
from qwen_vl_safe.cli.contact_sheet import Sheet
from qwen_vl_safe.errors import InvalidElementError, MediaError, RequestError, safe_line
from qwen_vl_safe.training.part_defaults import checked, split_defaults, with_defaults

_LONGEST_TURN = 2000
_BOX_COLOUR = (0, 255, 120)
_QWEN_3_PATCH_SIZE = 16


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
    loader, defaults = contact_sheet.loader_for(patch_size), split_defaults(settings)[0]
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
            sheets.append(contact_sheet.item_sheet(item, loader, patch_size, mark))
        except MediaError as error:
            errors.append(f"{type(error).__name__}: {error}")
    heading = contact_sheet.text_sheet(list(map(safe_line, lines)), list(map(safe_line, errors)))
    sources = [source_in(task.part, task.kind) for task in tasks]
    return contact_sheet.stacked([heading, *sheets]), sources, not errors


def _record_at(path: Path, number: int) -> Any:
    try:
        row = next(islice(open_table(path, Trainer()).rows(), number, None), None)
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
    found = list(
        boxes.in_text(text, boxes.THOUSANDTHS if patch_size == _QWEN_3_PATCH_SIZE else size)
    )
    if objects:
        stored = image_header_size(source_in(item.part, "image"), job)
        found += boxes.in_objects(objects, number, stored)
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
