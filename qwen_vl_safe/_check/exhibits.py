"""A record as the model gets it: its text, what of that is learned, its frames and its boxes.

``preview`` draws one as a picture, and the page shows many.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image, ImageDraw

from qwen_vl_safe._check.counting import count_tokens
from qwen_vl_safe._check.media import TURNED, examine_audio
from qwen_vl_safe._check.passages import Passage, prompt_passages, turn_passages
from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._check.viewing import View, view
from qwen_vl_safe._datasets.tasks import AudioTask, LengthTask, Measure, MediaTask, Workload
from qwen_vl_safe._image.decode import MORE_PAGES
from qwen_vl_safe._loader.handlers import Item, differences
from qwen_vl_safe._records.boxes import BoxSpace, as_shares, oddities
from qwen_vl_safe._records.record import Box
from qwen_vl_safe._request import geometry
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe.errors import MediaError

BOX_COLOUR = (0, 255, 120)


class Detail(NamedTuple):
    """How much of a record's media is kept. All of it is loaded, to count its tokens."""

    most_figures: int | None = None
    most_frames: int = 96
    image_side: int | None = None
    frame_side: int | None = None


class ExhibitTask(NamedTuple):
    record: Workload
    detail: Detail
    loads_media: bool = True


class Tile(NamedTuple):
    picture: Image.Image
    label: str = ""
    repaired: bool = False


class Mark(NamedTuple):
    """A box or a point, in sorted shares of its image's width and height."""

    xs: list[float]
    ys: list[float]
    label: str
    description: str


@dataclass
class Figure:
    """An image, a video or a sound."""

    kind: str
    source: str
    caption: list[str]
    alerts: list[str] = field(default_factory=list)
    tiles: list[Tile] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    has_error: bool = False


@dataclass
class Exhibit:
    errors: list[str]
    remarks: list[str] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    figures_left_out: int = 0
    tokens: int | None = None
    learned: int | None = None


def exhibit_of(task: ExhibitTask, settings: CheckSettings) -> Exhibit:
    record, detail, loads_media = task
    exhibit = Exhibit([f"{kind}: {why}" for kind, why in record.faults], list(record.remarks))
    measures = []
    if not loads_media:
        exhibit.figures_left_out = len(record.tasks)
    for item in record.tasks if loads_media else ():
        assert isinstance(item, (MediaTask, AudioTask))
        figure, measure = _shown(item, detail, settings, exhibit.errors)
        if measure is not None and item.counts:
            measures.append(measure)
        if figure is not None and len(exhibit.figures) == detail.most_figures:
            exhibit.figures_left_out += 1
        elif figure is not None:
            exhibit.figures.append(figure)
    if record.chat is None:
        return exhibit
    exhibit.passages = turn_passages(record.chat, record.records, measures, settings.family)
    if settings.model is not None and loads_media and not exhibit.errors:
        try:
            counted = count_tokens(LengthTask(record.chat, measures, record.records), settings)
        except MediaError as error:
            exhibit.errors.append(f"{type(error).__name__}: {error}")
        else:
            exhibit.passages = prompt_passages(counted, settings.model)
            exhibit.tokens = counted.verdict.tokens
            exhibit.learned = counted.verdict.learned
            exhibit.remarks += counted.verdict.remarks
    return exhibit


def _shown(
    task: MediaTask | AudioTask, detail: Detail, settings: CheckSettings, errors: list[str]
) -> tuple[Figure | None, Measure | None]:
    try:
        if isinstance(task, AudioTask):
            return _sound(task, settings)
        seen = view(task, settings)
        return figure_of(task, seen, detail, settings), seen.measure
    except MediaError as error:
        if (line := f"{type(error).__name__}: {error}") not in errors:
            errors.append(line)
    if isinstance(task, MediaTask) and task.boxes:  # the fault may be a box's, and not the image's
        return _shown(task._replace(boxes=()), detail, settings, errors)
    return None, None


def _sound(task: AudioTask, settings: CheckSettings) -> tuple[Figure, Measure | None]:
    verdict = examine_audio(task, settings, settings.job(1))
    seconds = verdict.measure and verdict.measure.shape.duration_s
    what = f"sound of {seconds:.1f} s" if seconds else "sound"
    repairs = [f"{problem.kind}: {problem.detail}" for problem in verdict.problems]
    return Figure("audio", Item("audio", task.part).source, [what], repairs), verdict.measure


def figure_of(task: MediaTask, seen: View, detail: Detail, settings: CheckSettings) -> Figure:
    loader, item, shape = settings.loader, Item(task.kind, task.part), seen.measure.shape
    size, marks = f"{shape.size.width}x{shape.size.height}", []
    if isinstance(seen.media, Clip):
        tiles = list(_tiles(seen.media, detail))
        what = f"{shape.frames} frames of {size} at {seen.media.sample_fps:.2f} a second"
        if len(tiles) < len(seen.media.frames):
            what += f" ({len(tiles)} are shown)"
    else:
        assert isinstance(seen.media, Image.Image)
        image = _within(seen.media.resize(shape.size[::-1]), detail.image_side)
        if seen.measure.frame is not None:
            marks = [_mark(box, seen.measure.frame) for box in task.boxes]
        _draw_outlines(image, marks)
        what, tiles = f"image of {size}", [Tile(image, "", bool(seen.repairs))]
    tokens = geometry.token_count(loader.rules, shape, loader.factor)
    caption = [f"{what}; {tokens:,} tokens at patch size {settings.patch_size}"]
    caption += _appearance_lines(item, settings)
    repairs = [f"{each.kind} ({each.lost:.0%} lost): {each.detail}" for each in seen.repairs]
    errors = [f"{p.kind}: {p.detail}" for p in seen.verdict.problems if p.severity == "error"]
    return Figure(task.kind, item.source, caption, repairs + errors, tiles, marks, bool(errors))


def _tiles(clip: Clip, detail: Detail) -> Iterator[Tile]:
    count = len(clip.frames)
    shown = min(count, detail.most_frames)
    for position in range(shown):
        slot = math.ceil(position * (count - 1) / max(shown - 1, 1))
        picture = Image.fromarray(clip.frames[slot].permute(1, 2, 0).numpy())
        is_repaired = slot in clip.repaired_slots
        label = f"{clip.seconds[slot]:.2f} s, frame {clip.metadata['frames_indices'][slot]:g}"
        label += ", repaired" * is_repaired
        yield Tile(_within(picture, detail.frame_side), label, is_repaired)


def _within(picture: Image.Image, side: int | None) -> Image.Image:
    if side is not None:
        picture.thumbnail((side, side))
    return picture


def _mark(box: Box, frame: BoxSpace) -> Mark:
    inside = [min(max(share, 0.0), 1.0) for share in as_shares(box, frame)]
    xs, ys, label = sorted(inside[::2]), sorted(inside[1::2]), box.label[:80]
    height, width = frame.size
    corners = (f"({round(x * width)}, {round(y * height)})" for x, y in zip(xs, ys, strict=True))
    odd = "".join(f"; it {each}" for each in oddities(box, frame))
    return Mark(xs, ys, label, f"box {label!r} at {' to '.join(corners)}{odd}")


def line_width(image: Image.Image) -> int:
    return max(2, max(image.size) // 250)


def _draw_outlines(image: Image.Image, marks: Sequence[Mark]) -> None:
    pen, thickness = ImageDraw.Draw(image), line_width(image)
    for mark in marks:
        xs = [round(share * image.width) for share in mark.xs]
        ys = [round(share * image.height) for share in mark.ys]
        margin = 2 * thickness if len(xs) == 1 else 0
        left, top, right, bottom = xs[0] - margin, ys[0] - margin, xs[-1] + margin, ys[-1] + margin
        rim = (left - 1, top - 1, right + 1, bottom + 1)  # so that it shows on green too
        pen.rectangle(rim, outline="black", width=thickness + 2)
        pen.rectangle((left, top, right, bottom), outline=BOX_COLOUR, width=thickness)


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
