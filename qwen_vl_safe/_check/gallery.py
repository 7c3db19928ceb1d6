"""Chooses the records that the page shows: some for each kind of finding, and a seeded sample."""

from __future__ import annotations

import random
import reprlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import NamedTuple

from qwen_vl_safe._check.datasets import Dataset, Table
from qwen_vl_safe._check.exhibits import Detail, ExhibitTask
from qwen_vl_safe._check.inputs import Inputs
from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._datasets.findings import (
    MALFORMED_FILE,
    UNREAD_REST,
    Finding,
    RecordId,
    Severity,
    Totals,
    record_at,
)
from qwen_vl_safe._datasets.lerobot import LeRobotFolder
from qwen_vl_safe._datasets.rows import Row
from qwen_vl_safe._datasets.tasks import Workload
from qwen_vl_safe._ledger.ledger import cause_group
from qwen_vl_safe.errors import without_secrets

_SAMPLE_SIZE, _MOST_DATASETS_SAMPLED = 24, 36
_MOST_KINDS, _MOST_CAUSES, _EXAMPLES_OF_A_KIND, _MOST_REMARKS = 24, 50, 2, 10
_DETAIL = Detail(most_figures=6, most_frames=8, image_side=640, frame_side=280)
_SEVERITIES = ("error", "unchecked", "repaired")
_CHARACTERS_SHOWN, _CHARACTERS_SEARCHED = 1500, 20_000
_FILES_OWN = (MALFORMED_FILE, UNREAD_REST)


@dataclass
class Group:
    """The findings of one kind."""

    severity: Severity
    kind: str
    causes: Counter[str] = field(default_factory=Counter)
    examples: list[Finding] = field(default_factory=list)

    def add(self, finding: Finding) -> None:
        cause = cause_group(finding.kind, finding.detail).removeprefix(f"{finding.kind}: ")
        if cause not in self.causes and len(self.causes) >= _MOST_CAUSES:
            cause = "other causes"
        self.causes[cause] += 1
        if any(record_of(each) == record_of(finding) for each in self.examples):
            return
        if len(self.examples) < _EXAMPLES_OF_A_KIND:
            self.examples.append(finding)
        elif self.causes[cause] == 1 and len(self.causes) == _EXAMPLES_OF_A_KIND:
            self.examples[-1] = finding  # another cause shows more than the same one again


class Selection(NamedTuple):
    groups: list[Group]
    remarks: dict[str, RecordId]
    sample: dict[str, list[RecordId]]  # by dataset


class Entry(NamedTuple):
    id: RecordId
    task: ExhibitTask
    row: str = ""  # if nothing else can be shown of it


def record_of(finding: Finding) -> RecordId | None:
    return None if finding.kind in _FILES_OWN else (finding.dataset, finding.record)


class Gallery:
    """It is given every finding, those of a resumed report too."""

    def __init__(self) -> None:
        self._groups: dict[tuple[Severity, str], Group] = {}
        self._unusable = defaultdict[str | None, set[int]](set)

    def add(self, finding: Finding) -> None:
        key = (finding.severity, finding.kind)
        self._groups.setdefault(key, Group(*key)).add(finding)
        if finding.severity != "repaired" and record_of(finding) is not None:
            self._unusable[finding.dataset].add(finding.record)

    def selection(
        self, inputs: Inputs, due: Mapping[str | None, range], totals: Totals
    ) -> Selection:
        groups = sorted(
            self._groups.values(), key=lambda g: (_SEVERITIES.index(g.severity), -g.causes.total())
        )
        for group in groups[_MOST_KINDS:]:
            group.examples.clear()
        remarks = [text for text, _ in totals.remarks.most_common(_MOST_REMARKS)]
        examples = {t: record_at(totals.examples[t][0]) for t in remarks if totals.examples.get(t)}
        taken = [(source, names) for source, names in inputs.by_source() if source.repeat]
        each = max(1, _SAMPLE_SIZE // max(1, len(taken)))
        sample = {
            source.name: list(islice(self._shuffled(names, due, each), each))
            for source, names in taken[:_MOST_DATASETS_SAMPLED]
        }
        return Selection(groups, examples, sample)

    def _shuffled(
        self, names: Sequence[str | None], due: Mapping[str | None, range], wanted: int
    ) -> Iterator[RecordId]:
        """At least ``wanted`` of these files' usable records, if they have so many."""
        starts = [0, *accumulate(len(due[name]) for name in names)]
        drawn = wanted + sum(len(self._unusable[name]) for name in names)
        for position in random.Random(0).sample(range(starts[-1]), min(drawn, starts[-1])):
            file = bisect_right(starts, position) - 1
            name = names[file]
            number = due[name][position - starts[file]]
            if number not in self._unusable[name]:
                yield name, number


def entries_of(
    shown: Selection, datasets: Mapping[str | None, Dataset], settings: CheckSettings
) -> Iterator[Entry]:
    """Reads the chosen records again."""
    findings = [finding for group in shown.groups for finding in group.examples]
    chosen = {*map(record_of, findings), *shown.remarks.values()}
    chosen.update(record for records in shown.sample.values() for record in records)
    slow = {record_of(each) for each in findings if each.kind == "MediaTimeoutError"}
    for name, dataset in datasets.items():
        numbers = {each[1] for each in chosen if each is not None and each[0] == name}
        for record, row in _records(dataset, numbers):
            loads_media = settings.trainer.counts_tokens and (name, record.number) not in slow
            task = ExhibitTask(record, _DETAIL, loads_media)
            text = _text_of(row) if record.faults and record.chat is None else ""
            yield Entry((name, record.number), task, text)


def _records(dataset: Dataset, numbers: set[int]) -> Iterator[tuple[Workload, Row]]:
    if not numbers or isinstance(dataset, LeRobotFolder):
        return
    if isinstance(dataset, Table):
        yield from dataset.in_full(numbers)
    else:
        yield from ((record, Row()) for record in dataset.records(numbers.__contains__))


class _Outline(reprlib.Repr):
    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(without_secrets(x[:_CHARACTERS_SEARCHED]), level)


def _text_of(row: Row) -> str:
    """Secrets go before the text is cut, since a part of a URL is not known for one."""
    if row.text or row.value is None:
        text = row.text[:_CHARACTERS_SEARCHED].replace("\\/", "/")  # as pandas writes a slash
        return without_secrets(text)[:_CHARACTERS_SHOWN].strip()
    brief = _Outline()
    brief.maxdict, brief.maxstring = 20, 200
    return without_secrets(brief.repr(row.value))
