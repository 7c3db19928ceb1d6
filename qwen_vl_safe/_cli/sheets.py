"""The picture that ``preview`` draws: an item's frames, or a record's text, media and boxes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from qwen_vl_safe._check.datasets import Table
from qwen_vl_safe._check.exhibits import (
    BOX_COLOUR,
    Detail,
    ExhibitTask,
    Figure,
    Tile,
    exhibit_of,
    figure_of,
    line_width,
)
from qwen_vl_safe._check.inputs import Inputs, holds_media, refusing_unreadable
from qwen_vl_safe._check.passages import Passage
from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._check.viewing import view
from qwen_vl_safe._cli.lettering import Colour, draw_text, without_a_font, wrapped
from qwen_vl_safe._datasets.sources import Shard
from qwen_vl_safe._datasets.tables import open_table
from qwen_vl_safe._datasets.tasks import MediaTask, Workload
from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._request.parts import source_in
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe.errors import RequestError, naming, safe_line

_SHEET_WIDTH, _MARGIN, _LINE, _FONT_SIZE = 1280, 8, 22, 15
_LONGEST_SPAN, _MOST_LINES_OF_A_SPAN = 2000, 60
_BACKGROUND, _INK, _ALERT = (24, 24, 28), (235, 235, 235), (255, 150, 50)
_LEARNED = (125, 211, 252)
_LEARNED_MARK, _NO_MARK = "* ", "  "


class Sheet(NamedTuple):
    picture: Image.Image
    lines: list[str]  # the text in it
    has_error: bool = False


def files_sheet(files: list[str], settings: CheckSettings) -> Sheet:
    """The sheet for one image or video. Several files are taken as the frames of one video."""
    task = MediaTask("video", {"video": files if len(files) > 1 else files[0]})
    if len(files) == 1:
        job = settings.job(1)
        with naming(describe(files[0])), open_source(files[0], job.options, job.deadline) as blob:
            if sniffing.is_image(blob.read(0, 64)) or sniffing.is_heif(blob.read(0, 64)):
                task = MediaTask("image", {"image": files[0]})
    figure = figure_of(task, view(task, settings), Detail(), settings)
    return _with_note_on_fonts(_figure_sheet(figure))


def record_sheet(
    inputs: Inputs, dataset: str | None, number: int, settings: CheckSettings
) -> tuple[Sheet, list[Any]]:
    """The sheet, and the sources that it shows."""
    shard, record = _record_at(inputs, dataset, number, settings)
    exhibit = exhibit_of(ExhibitTask(record, Detail()), settings)
    title = f"{shard.name}, record {record.number}"
    if settings.trainer.name:
        title += f", as {settings.trainer.title} reads it"
    lines = [(title, _INK), *(line for each in exhibit.passages for line in _lines_of(each))]
    if any(span.is_learned for each in exhibit.passages for span in each.spans):
        lines.append((f"Lines that start with {_LEARNED_MARK}are learned.", _LEARNED))
    if exhibit.tokens is not None:
        learned = "" if exhibit.learned is None else f", {exhibit.learned:,} of them learned"
        lines.append((f"{exhibit.tokens:,} tokens in all{learned}", _INK))
    alerts = [*exhibit.errors, *(f"It is among the {remark}." for remark in exhibit.remarks)]
    heading = _text_sheet(lines, alerts)._replace(has_error=bool(exhibit.errors))
    sources = [source_in(t.part, t.kind) for t in record.tasks if isinstance(t, MediaTask)]
    return _with_note_on_fonts(_stacked([heading, *map(_figure_sheet, exhibit.figures)])), sources


def _record_at(
    inputs: Inputs, dataset: str | None, number: int, settings: CheckSettings
) -> tuple[Shard, Workload]:
    shards = [s for s in inputs.shards.values() if dataset in (None, s.name, s.source.name)]
    if not shards:
        names = [source.name for source, _ in inputs.by_source()]
        raise RequestError(f"no dataset is named {dataset!r}; there are {names!r:.300}")
    left = number
    for shard in shards:
        if holds_media(shard.path, inputs.convert):
            raise RequestError(f"{shard.name} holds no records with conversations")
        with refusing_unreadable(shard.path):
            table = Table(shard, open_table(shard.path), settings)
        for record, _ in table.in_full([left]):
            return shard, record
        left -= table.count()
    raise RequestError(
        f"there is no readable record {number}, only {number - left:,}; they are counted from 0"
    )


def _lines_of(passage: Passage) -> Iterator[tuple[str, Colour]]:
    lead = f"{passage.role}: " if passage.role else ""
    for span in passage.spans:
        lines = (lead + span.text[:_LONGEST_SPAN]).removesuffix("\n").split("\n")
        if len(span.text) > _LONGEST_SPAN or len(lines) > _MOST_LINES_OF_A_SPAN:
            lines = [*lines[:_MOST_LINES_OF_A_SPAN], "[the rest of this text is not shown]"]
        if span.is_learned:
            yield from ((_LEARNED_MARK + line, _LEARNED) for line in lines)
        elif lines != [""]:  # the line break after a learned span
            yield from ((_NO_MARK + line, _INK) for line in lines)
        lead = ""


def _figure_sheet(figure: Figure) -> Sheet:
    caption = [figure.source, *figure.caption, *(mark.description for mark in figure.marks)]
    text = _text_sheet([(line, _INK) for line in caption], figure.alerts)
    if not figure.tiles:
        return text
    image = figure.tiles[0].picture
    thickness = line_width(image)
    for mark in figure.marks:
        at = (mark.xs[0] * image.width + 2 * thickness, mark.ys[0] * image.height + thickness)
        draw_text(image, at, safe_line(mark.label), BOX_COLOUR, 6 * thickness)
    return _stacked([text, Sheet(_grid(figure.tiles), [], figure.has_error)])


def _with_note_on_fonts(sheet: Sheet) -> Sheet:
    if not (lacking := without_a_font("".join(sheet.lines))):
        return sheet
    note = (
        f"No installed font has characters such as {lacking[:3]}, so they are drawn as escapes. "
        "For Chinese, install a font such as Noto Sans CJK (apt install fonts-noto-cjk)."
    )
    return _stacked([sheet, _text_sheet([], [note])])


def _text_sheet(plain: list[tuple[str, Colour]], alerts: list[str]) -> Sheet:
    texts = [(safe_line(text), colour) for text, colour in plain]
    texts += [(safe_line(alert), _ALERT) for alert in alerts]
    lines = [
        (line, colour)
        for text, colour in texts
        for line in wrapped(text, _FONT_SIZE, _SHEET_WIDTH - 2 * _MARGIN)
    ]
    picture = Image.new("RGB", (_SHEET_WIDTH, 2 * _MARGIN + _LINE * len(lines)), _BACKGROUND)
    for number, (line, colour) in enumerate(lines):
        draw_text(picture, (_MARGIN, _MARGIN + number * _LINE), line, colour, _FONT_SIZE)
    return Sheet(picture, [text for text, _ in texts])


def _stacked(sheets: list[Sheet]) -> Sheet:
    whole, top = Image.new("RGB", (_SHEET_WIDTH, sum(each.picture.height for each in sheets))), 0
    for each in sheets:
        whole.paste(each.picture, (0, top))
        top += each.picture.height
    lines = [line for each in sheets for line in each.lines]
    return Sheet(whole, lines, any(each.has_error for each in sheets))


def _grid(tiles: list[Tile]) -> Image.Image:
    columns = min(6, math.ceil(math.sqrt(len(tiles))))
    first = tiles[0].picture
    width = min(first.width, (_SHEET_WIDTH - _MARGIN) // columns - _MARGIN)
    height = max(1, round(first.height * width / first.width))
    step, row_height = (_SHEET_WIDTH - _MARGIN) // columns, height + _LINE + _MARGIN
    sheet = Image.new(
        "RGB", (_SHEET_WIDTH, row_height * math.ceil(len(tiles) / columns)), _BACKGROUND
    )
    pen = ImageDraw.Draw(sheet)
    for number, tile in enumerate(tiles):
        x, y = _MARGIN + number % columns * step, number // columns * row_height
        sheet.paste(tile.picture.resize((width, height)), (x, y))
        if tile.repaired:
            pen.rectangle((x, y, x + width - 1, y + height - 1), outline=_ALERT, width=4)
        colour = _ALERT if tile.repaired else _INK
        draw_text(sheet, (x, y + height + 2), tile.label, colour, _FONT_SIZE)
    return sheet
