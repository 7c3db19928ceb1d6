"""Fills the page's templates.

Note [Under 10 MB]: the frame cuts each text and each list to a fixed length, and stays under 2 MB.
The records' cards share ``_BYTES_FOR_CARDS``, and a card's pictures shrink until it fits.
"""

from __future__ import annotations

import base64
import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup
from PIL import Image

from qwen_vl_safe._check import overview
from qwen_vl_safe._check.exhibits import Exhibit
from qwen_vl_safe._check.gallery import Entry, Selection, record_of
from qwen_vl_safe._check.inputs import Inputs
from qwen_vl_safe._check.page.histograms import histogram_of
from qwen_vl_safe._check.passages import Passage, Span
from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._datasets.findings import RecordId, Totals, place_of_record
from qwen_vl_safe.errors import without_secrets

_PACKAGE = "qwen_vl_safe._check.page"
_BYTES_FOR_CARDS = 8_000_000
_SCALES = (1.0, 0.7, 0.5, 0.3, 0.15, 0)
_MOST_PASSAGES, _MOST_SPANS, _CHARACTERS_IN_A_CARD, _LONGEST_SPAN = 24, 12, 6000, 1600
# Controls but for the line break and the tab, halves of surrogate pairs, and what reorders text.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


class Card(NamedTuple):
    html: Markup
    error: str  # which it shows, so that the page need not repeat it


def page_of(
    inputs: Inputs,
    settings: CheckSettings,
    totals: Totals,
    shown: Selection,
    exhibits: Iterable[tuple[Entry, Exhibit]],
) -> bytes:
    templates = _templates()
    cards = _cards(templates.get_template("card.html.jinja"), shown, exhibits)
    style = (files(_PACKAGE) / "page.css").read_text("utf-8")
    rows = overview.dataset_rows(inputs, totals)
    page = templates.get_template("page.html.jinja").render(
        title=_title(inputs),
        style=Markup(style),
        style_hash=Markup(base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()),
        totals=totals,
        notes=[*_notes(settings), *overview.advice(rows, totals)],
        headings=overview.headings(settings),
        rows=[(row, overview.cells_of(row, settings)) for row in rows],
        histograms=[histogram_of(*each) for each in overview.spreads(totals).items()],
        shown=shown,
        cards=cards,
        has_processor=settings.processor is not None,
        trainer=settings.trainer.name and settings.trainer.title,
    )
    return page.encode()


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_showable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        brief=_brief,
        number="{:,}".format,
        picture=_data_url,
        place=overview.place_of,
        record=record_of,
    )
    return templates


def _showable(value: object) -> object:
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], value)


def _brief(text: str, length: int = 300) -> str:
    """A name or a message. The middle goes, since a path's end and a message's say the most."""
    text = without_secrets(text)
    if len(text) <= length:
        return text
    return f"{text[: length // 2]} … {text[-length // 2 :]}"


def _title(inputs: Inputs) -> str:
    if isinstance(inputs.given, Mapping):
        return "A mix of datasets"
    return ", ".join(Path(name).absolute().name for name in inputs.given)


def _notes(settings: CheckSettings) -> Iterator[str]:
    if settings.trainer.name is not None:
        yield settings.trainer.basis()
    if settings.processor is None and settings.trainer.counts_tokens:
        yield overview.note_on_patch_size(settings.patch_size)
    if settings.depth == "quick":
        yield "This was a quick check, which reads only headers and misses most damage."


def _cards(
    template: jinja2.Template, shown: Selection, exhibits: Iterable[tuple[Entry, Exhibit]]
) -> dict[RecordId, Card]:
    """See Note [Under 10 MB]. At a scale of 0, a card has only its text."""
    findings = [finding for group in shown.groups for finding in group.examples]
    unusable = {record_of(each) for each in findings if each.severity == "error"}
    uses = len(findings) + len(shown.remarks) + sum(map(len, shown.sample.values()))
    cards = {}
    for entry, exhibit in exhibits:
        for scale in _SCALES:
            html = template.render(
                place=place_of_record(entry.id),
                line=entry.task.record.line,
                row=entry.row,
                exhibit=exhibit,
                passages=_shortened(exhibit.passages),
                is_usable=not (exhibit.errors or entry.id in unusable),
                scale=scale,
            )
            if len(html.encode()) <= _BYTES_FOR_CARDS // uses:
                break
        cards[entry.id] = Card(Markup(html), "\n".join(exhibit.errors[:1]))
    return cards


def _shortened(passages: Sequence[Passage]) -> list[Passage]:
    """Long texts lose their middle, so that the last answer is always shown."""
    if len(passages) > _MOST_PASSAGES:
        half = _MOST_PASSAGES // 2
        gap = Passage("", [Span(f"[… {len(passages) - _MOST_PASSAGES:,} turns are not shown …]")])
        passages = [*passages[:half], gap, *passages[-half:]]
    lengths = [len(span.text) for each in passages for span in each.spans[:_MOST_SPANS]]
    limit = _LONGEST_SPAN
    while sum(min(length, limit) for length in lengths) > _CHARACTERS_IN_A_CARD:
        limit = limit * 3 // 4
    shortened = []
    for passage in passages:
        spans = [_cut(span, limit) for span in passage.spans[:_MOST_SPANS]]
        if len(passage.spans) > _MOST_SPANS:
            spans.append(Span("[… the rest of this turn is not shown]"))
        spans[-1] = spans[-1]._replace(text=spans[-1].text.removesuffix("\n"))
        shortened.append(passage._replace(spans=spans))
    return shortened


def _cut(span: Span, limit: int) -> Span:
    text, half = span.text, limit // 2
    if len(text) <= limit:
        return span
    gap = f" [… {len(text) - 2 * half:,} characters are not shown …] "
    return span._replace(text=text[:half] + gap + text[len(text) - half :])


def _data_url(picture: Image.Image, scale: float) -> Markup:
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    data = io.BytesIO()
    picture.convert("RGB").resize(size).save(data, "JPEG", quality=80, subsampling=0)
    return Markup(f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}")
