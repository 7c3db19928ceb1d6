"""What the terminal's summary and the page both say: a row for each dataset, and advice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qwen_vl_safe._datasets.findings import MALFORMED_FILE, UNREAD_REST, Finding, Tally, Totals

if TYPE_CHECKING:  # ``report`` starts without torch
    from qwen_vl_safe._check.inputs import Inputs
    from qwen_vl_safe._check.settings import CheckSettings
    from qwen_vl_safe._datasets.sources import Source

_OPEN_IN_PLACE = (".zip", ".tar")
_TO_UNPACK = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_MOST_ARCHIVES = 3
_LEAST_ROUNDED = 1000  # of the counts in a histogram
_MODELS_BY_PATCH_SIZE = {14: "Qwen2-VL and Qwen2.5-VL", 16: "Qwen3-VL and later models"}


class DatasetRow(NamedTuple):
    source: Source
    tally: Tally
    share: float | None  # of the tokens in an epoch, which takes each record ``repeat`` times


def dataset_rows(inputs: Inputs, totals: Totals) -> list[DatasetRow]:
    rows = []
    for source, names in inputs.by_source():
        tally = Tally()
        for name in names:
            tally.add(totals.datasets.get(name or "", Tally()))
        rows.append(DatasetRow(source, tally, None))
    whole = sum(row.tally.tokens * row.source.repeat for row in rows)
    if not whole:
        return rows
    return [row._replace(share=row.tally.tokens * row.source.repeat / whole) for row in rows]


def headings(settings: CheckSettings) -> list[str]:
    tokens = "vision tokens" if settings.processor is None else "tokens"
    counts = ["Records", "Usable", "Repeat", f"Share of {tokens}", "Learned tokens"]
    return ["Dataset", *counts, "Columns not read"]


def cells_of(row: DatasetRow, settings: CheckSettings) -> list[str]:
    """The row's text under each of the ``headings``."""
    source, tally = row.source, row.tally
    share = "-" if row.share is None else f"{row.share:.1%}"
    knows_labels = settings.processor is not None and settings.trainer.name is None
    learned = f"{tally.learned:,}" if knows_labels else "-"
    unread = ", ".join(column[:60] for column in tally.unread)
    counts = [f"{tally.records:,}", f"{tally.usable:,}", f"{source.repeat:g}"]
    return [source.name, *counts, share, learned, unread]


def advice(rows: Sequence[DatasetRow], totals: Totals) -> Iterator[str]:
    if uncounted := totals.records - sum(row.tally.records for row in rows):
        yield (
            f"The datasets' rows leave out the first {uncounted:,} records, which an earlier "
            "release checked. To count them too, run the check again."
        )
    for row in rows:
        on_archives = list(_advice_on_archives(row)) if row.tally.missing else []
        yield from on_archives
        if len(rows) > 1 and row.tally.missing and not (row.tally.usable or on_archives):
            yield (
                f"The media of {row.source.name} are missing. If its paths are relative to another "
                "folder, name that with --root, or with its `root` in a mix."
            )


def _advice_on_archives(row: DatasetRow) -> Iterator[str]:
    source = row.source
    folders = {file.parent for file in source.files if file.is_file()}
    folders.update(source.other_folders[:-1])  # the folder of shards, if that is what was named
    beside = sorted(each for folder in folders for each in folder.glob("*.[tzTZ]*"))
    root = source.root and Path(source.root).resolve()
    lack = f"{source.name} names files that are missing ({row.tally.missing:,})"
    for suffixes, remedy in (
        (_TO_UNPACK, "unpack it first"),
        (_OPEN_IN_PLACE, "give it as the root, with --root or a mix's `root`"),
    ):
        archives = [each for each in beside if each.name.lower().endswith(suffixes)]
        names = [str(each) for each in archives if each.resolve() != root]
        if names:
            listed = " or ".join(names[:_MOST_ARCHIVES])
            others = " or another archive there" * (len(names) > _MOST_ARCHIVES)
            yield f"{lack}. If they are in {listed}{others}, {remedy}."


def note_on_patch_size(patch_size: int) -> str:
    """For a check without a processor."""
    models = _MODELS_BY_PATCH_SIZE.get(patch_size)
    whose = f", as in {models}" if models else ""
    return (
        f"Sizes, boxes and vision tokens assume patch size {patch_size}{whose}. For another model, "
        "give its --processor or --patch-size (Qwen3-VL has 16)."
    )


def spreads(totals: Totals) -> dict[str, Counter[float]]:
    measures = {
        "Video seconds": totals.seconds,
        "Vision tokens per record": totals.tokens,
        "All tokens per record": totals.lengths,
    }
    return {title: histogram for title, histogram in measures.items() if histogram}


def quantiles(histogram: Counter[float]) -> str:
    values = sorted(histogram)
    reached = list(zip(values, accumulate(histogram[value] for value in values), strict=True))
    shares = {"min": 0.0, "median": 0.5, "90%": 0.9, "99%": 0.99, "max": 1.0}
    figures = ", ".join(
        f"{name} {next(value for value, count in reached if count >= share * reached[-1][1]):,g}"
        for name, share in shares.items()
    )
    return f"{figures} (to 3 digits)" if values[-1] >= _LEAST_ROUNDED else figures


def place_of(finding: Finding) -> str:
    place = f"record {finding.record}" + (f" (line {finding.line})" if finding.line else "")
    if finding.kind in (MALFORMED_FILE, UNREAD_REST):
        place = f"line {finding.line}" if finding.line else "the file"
    elif finding.episodes:
        place = f"episode{'s' * (len(finding.episodes) > 1)} {_ranges(finding.episodes)}"
    return f"{finding.dataset}, {place}" if finding.dataset else place


def _ranges(numbers: Sequence[int]) -> str:
    runs = [
        [n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0])
    ]
    return ", ".join(
        f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs
    )
