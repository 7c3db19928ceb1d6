"""The picture that ``preview`` draws: an item's frames, or a record's text, media and boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from qwen_vl_safe._check.counting import count_tokens
from qwen_vl_safe._check.media import TURNED
from qwen_vl_safe._check.reading import reader_for, turn_texts
from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._check.viewing import View, view
from qwen_vl_safe._check.worker import examine
from qwen_vl_safe._cli.lettering import draw_text, without_a_font, wrapped
from qwen_vl_safe._datasets.tables import open_table
from qwen_vl_safe._datasets.tasks import AudioTask, Chat, LengthTask, MediaTask, Verdict
from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._image.decode import MORE_PAGES
from qwen_vl_safe._loader.handlers import Item, differences
from qwen_vl_safe._records.boxes import Frame, as_shares, oddities
from qwen_vl_safe._records.record import Box
from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.parts import source_in
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe.errors import InvalidElementError, MediaError, RequestError, naming, safe_line

_SHEET_WIDTH, _MARGIN, _LINE, _FONT_SIZE = 1280, 8, 22, 15
_MOST_TILES, _LONGEST_TURN = 96, 2000
_BACKGROUND, _INK, _ALERT = (24, 24, 28), (235, 235, 235), (255, 150, 50)
_BOX_COLOUR = (0, 255, 120)


class _Tile(NamedTuple):
    picture: Image.Image
    label: str = ""
    repaired: bool = False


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
    return _with_note_on_fonts(_item_sheet(task, view(task, settings), settings))


def record_sheet(
    path: Path, number: int, root: Path | None, settings: CheckSettings
) -> tuple[Sheet, list[Any]]:
    """The sheet, and the sources that it shows."""
    row = _record_at(path, number)
    found = reader_for(settings, path, root)(row)
    errors, remarks = [f"{kind}: {detail}" for kind, detail in found.faults], found.remarks
    sheets, measures = [], []
    for task in found.tasks:
        if isinstance(task, AudioTask):  # it is not drawn, but it has tokens and can fail
            verdict = examine(task, settings)
            errors += [f"{p.kind}: {p.detail}" for p in verdict.problems if p.severity == "error"]
            measures += [verdict.measure] if verdict.measure and task.counts else []
            continue
        try:
            seen = view(task, settings)
        except MediaError as error:
            errors.append(f"{type(error).__name__}: {error}")
            continue
        sheets.append(_item_sheet(task, seen, settings))
        measures += [seen.measure] if task.counts else []
    lines = _turn_lines(found.chat) if found.chat else []
    if found.chat and settings.processor and not errors:
        try:
            lines, verdict = _prompt_lines(
                LengthTask(found.chat, measures, found.records), settings
            )
            remarks = [*remarks, *verdict.remarks]
        except MediaError as error:
            errors.append(f"{type(error).__name__}: {error}")
    title = f"{path}, record {number}"
    title += f", as {settings.trainer.title} reads it" if settings.trainer.name else ""
    alerts = [*errors, *(f"It is among the {remark}." for remark in remarks)]
    heading = _text_sheet([title, *lines], alerts)._replace(has_error=bool(errors))
    sources = [source_in(t.part, t.kind) for t in found.tasks if isinstance(t, MediaTask)]
    return _with_note_on_fonts(_stacked([heading, *sheets])), sources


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


def _turn_lines(chat: Chat) -> list[str]:
    turns = (turn for each in (chat, *chat.packed_with) for turn in turn_texts(each))
    return [f"{role}: {text}"[:_LONGEST_TURN] for role, text, _ in turns]


def _prompt_lines(task: LengthTask, settings: CheckSettings) -> tuple[list[str], Verdict]:
    """The text as the template writes it, a turn to a line, and then the record's length."""
    (prompt, verdict), start = count_tokens(task, settings), settings.family.markup.turn_start
    first, *turns = prompt.split(start)
    lines = filter(None, [first, *(start + turn for turn in turns)])
    return [*(line[:_LONGEST_TURN] for line in lines), f"{verdict.tokens:,} tokens in all"], verdict


def _item_sheet(task: MediaTask, seen: View, settings: CheckSettings) -> Sheet:
    loader, item, shape = settings.loader, Item(task.kind, task.part), seen.measure.shape
    size, marks = shape.size, []
    if isinstance(clip := seen.media, Clip):
        tiles = _tiles(clip)
        what = (
            f"{shape.frames} frames of {size.width}x{size.height} at {clip.sample_fps:.2f} a second"
        )
        what += f" ({len(tiles)} are shown)" if len(tiles) < len(clip.frames) else ""
    else:
        assert isinstance(clip, Image.Image)  # a record's sound is not drawn
        image = clip.resize((size.width, size.height))
        if seen.measure.frame is not None:
            marks = _draw_boxes(image, task.boxes, seen.measure.frame)
        what, tiles = f"image of {size.width}x{size.height}", [_Tile(image, "", bool(seen.repairs))]
    tokens = geometry.token_count(loader.rules, shape, loader.factor)
    patch_size = loader.factor // loader.rules.spatial_merge_size
    caption = [item.source, f"{what}; {tokens:,} tokens at patch size {patch_size}", *marks]
    caption += _appearance_lines(item, settings)
    repairs = [f"{each.kind} ({each.lost:.0%} lost): {each.detail}" for each in seen.repairs]
    errors = [f"{p.kind}: {p.detail}" for p in seen.verdict.problems if p.severity == "error"]
    return _stacked([_text_sheet(caption, repairs + errors), Sheet(_grid(tiles), [], bool(errors))])


def _appearance_lines(item: Item, settings: CheckSettings) -> list[str]:
    try:
        reasons = differences(item, settings.job(1))
    except MediaError:  # a list's first frame is unreadable, which is shown as a repair
        return []
    lines, options = [], settings.loader.options
    if TURNED in reasons:
        reasons.remove(TURNED)
        is_applied = options.exif_orientation is not False
        lines.append(TURNED if is_applied else "shown as stored, though a viewer turns it by EXIF")
    if MORE_PAGES in reasons:
        reasons.remove(MORE_PAGES)
        lines.append("it has more pages or frames, and only the first is used")
    if reasons:
        remedy = "; QWEN_VL_SAFE_APPEARANCE=displayed loads it that way"
        lines.append(
            f"it would look different when displayed ({', '.join(reasons)})"
            + (remedy if settings.trainer.name is None else "")
        )
    return lines


def _draw_boxes(image: Image.Image, boxes: Sequence[Box], frame: Frame) -> list[str]:
    """Draws the boxes, and returns a line of text for each that says where it is."""
    pen, thickness, lines = ImageDraw.Draw(image), max(2, max(image.size) // 250), []
    for box in boxes:
        inside = [min(max(share, 0.0), 1.0) for share in as_shares(box, frame)]
        xs = sorted(round(share * image.width) for share in inside[::2])
        ys = sorted(round(share * image.height) for share in inside[1::2])
        margin = 2 * thickness if len(xs) == 1 else 0
        outline = (xs[0] - margin, ys[0] - margin, xs[-1] + margin, ys[-1] + margin)
        pen.rectangle(outline, outline=_BOX_COLOUR, width=thickness)
        label = safe_line(box.label[:80])
        draw_text(
            image, (xs[0] + 2 * thickness, ys[0] + thickness), label, _BOX_COLOUR, 6 * thickness
        )
        where = f"({xs[0]}, {ys[0]})" + (f" to ({xs[-1]}, {ys[-1]})" if len(xs) > 1 else "")
        odd = "".join(f"; it {each}" for each in oddities(box, frame))
        lines.append(f"box {label!r} at {where}{odd}")
    return lines


def _with_note_on_fonts(sheet: Sheet) -> Sheet:
    if not (lacking := without_a_font("".join(sheet.lines))):
        return sheet
    note = (
        f"No installed font has characters such as {lacking[:3]}, so they are drawn as escapes. "
        "For Chinese, install a font such as Noto Sans CJK (apt install fonts-noto-cjk)."
    )
    return _stacked([sheet, _text_sheet([], [note])])


def _text_sheet(plain: list[str], alerts: list[str]) -> Sheet:
    plain, alerts = list(map(safe_line, plain)), list(map(safe_line, alerts))
    lines = [
        (line, colour)
        for texts, colour in ((plain, _INK), (alerts, _ALERT))
        for text in texts
        for line in wrapped(text, _FONT_SIZE, _SHEET_WIDTH - 2 * _MARGIN)
    ]
    picture = Image.new("RGB", (_SHEET_WIDTH, 2 * _MARGIN + _LINE * len(lines)), _BACKGROUND)
    for number, (line, colour) in enumerate(lines):
        draw_text(picture, (_MARGIN, _MARGIN + number * _LINE), line, colour, _FONT_SIZE)
    return Sheet(picture, plain + alerts)


def _stacked(sheets: list[Sheet]) -> Sheet:
    whole, top = Image.new("RGB", (_SHEET_WIDTH, sum(each.picture.height for each in sheets))), 0
    for each in sheets:
        whole.paste(each.picture, (0, top))
        top += each.picture.height
    lines = [line for each in sheets for line in each.lines]
    return Sheet(whole, lines, any(each.has_error for each in sheets))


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
    pen = ImageDraw.Draw(sheet)
    for number, tile in enumerate(tiles):
        x, y = _MARGIN + number % columns * step, number // columns * row_height
        sheet.paste(tile.picture.resize((width, height)), (x, y))
        if tile.repaired:
            pen.rectangle((x, y, x + width - 1, y + height - 1), outline=_ALERT, width=4)
        colour = _ALERT if tile.repaired else _INK
        draw_text(sheet, (x, y + height + 2), tile.label, colour, _FONT_SIZE)
    return sheet
