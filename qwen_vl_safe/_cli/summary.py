"""Problems summed up by cause, and the spread of a dataset's measures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from qwen_vl_safe._check.overview import (
    place_of,
    quantiles,
    spreads,
)
from qwen_vl_safe._cli.terminal import counted, counted_media
from qwen_vl_safe._datasets.findings import Finding, Totals
from qwen_vl_safe._ledger.ledger import cause_group
from qwen_vl_safe.errors import safe_line

_HEADINGS = {"error": "Errors", "repaired": "Repairs", "unchecked": "Unchecked"}
_EXAMPLES = 3
_MOST_CAUSES = 200
_NEARLY_ALL = 0.9


class Causes:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], list[str]] = {}

    def add(self, heading: str, kind: str, detail: str, example: str, count: int = 1) -> None:
        key = (heading, cause_group(kind, detail))
        if key not in self._counts and len(self._counts) >= _MOST_CAUSES:
            key = (heading, safe_line(kind))
        self._counts[key] += count
        examples = self._examples.setdefault(key, [])
        if len(examples) < _EXAMPLES and example not in examples:
            examples.append(example)

    def add_finding(self, finding: Finding) -> None:
        heading = _HEADINGS[finding.severity]
        self.add(heading, finding.kind, finding.detail, finding_line(finding))

    def lines(self, with_examples: bool, most: int | None = None) -> Iterator[str]:
        """``most`` limits the causes under each heading."""
        ranked = sorted(
            self._counts, key=lambda key: (key[0] == "Repairs", key[0], -self._counts[key])
        )
        for heading, group in groupby(ranked, lambda key: key[0]):
            keys = list(group)
            yield f"\n{heading} by cause:"
            for key in keys[:most]:
                yield f"{self._counts[key]:>7,}  {key[1]}"
                if with_examples:
                    yield from (f"           {example}" for example in self._examples[key])
            if most is not None and (rest := keys[most:]):
                others = sum(self._counts[key] for key in rest)
                yield f"{others:>7,}  of {counted(len(rest), 'other cause')}"


def finding_line(finding: Finding) -> str:
    return problem_line(place_of(finding), finding.source, finding.detail)


def problem_line(place: str, source: str | None, cause: str) -> str:
    return ": ".join(safe_line(text) for text in (place, source, cause) if text)


def table_lines(table: Sequence[Sequence[str]]) -> Iterator[str]:
    """A line for each dataset. The name follows the numbers, which then align in any script."""
    table = [list(map(safe_line, cells)) for cells in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield ""
    for name, *counts, unread in table:
        aligned = [count.rjust(width) for count, width in zip(counts, widths[1:], strict=False)]
        yield "  ".join([*aligned, name.ljust(widths[0]), unread]).rstrip()


def totals_lines(
    totals: Totals, advice: Sequence[str] = (), columns_shown: Collection[str] = ()
) -> Iterator[str]:
    usable = totals.records - totals.unusable - totals.unchecked
    unchecked = f", {totals.unchecked:,} unchecked" if totals.unchecked else ""
    yield (
        f"\n{counted(totals.records, 'record')} with {counted_media(totals.items)}: "
        f"{usable:,} usable, {totals.unusable:,} unusable{unchecked}."
    )
    if totals.unchecked:
        yield "Unchecked records met a temporary fault twice. They may be good; check again later."
    for title, histogram in spreads(totals).items():
        yield f"{title}: {quantiles(histogram)}"
    for remark, count in sorted(totals.remarks.items()):
        examples = totals.examples.get(remark, [])
        where = f" ({', '.join(examples)}{', ...' * (count > len(examples))})" if examples else ""
        yield safe_line(f"{remark[:1].upper()}{remark[1:]}: {count:,}{where}")
    if unread := [column[:60] for column in totals.unread if column not in columns_shown]:
        yield safe_line(f"Columns that are not read: {', '.join(unread)}")
    yield from map(safe_line, advice)
    if not advice and totals.items and totals.missing >= _NEARLY_ALL * totals.items:
        yield (
            f"{totals.missing:,} of {totals.items:,} paths are missing. If they are relative to "
            "another folder, name it with --root DIR."
        )
