"""What checking a dataset yields and counts, and which records go into a clean copy."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Literal, NamedTuple

from qwen_vl_safe._pickling import public

if TYPE_CHECKING:  # ``report`` reads findings, and should start without NumPy and Pillow
    from qwen_vl_safe._records.record import Address

Depth = Literal["quick", "load", "full"]
Severity = Literal["error", "repaired", "unchecked"]
# Kinds of finding that are about a whole file, and cost no record that was read.
MALFORMED_FILE, UNREAD_REST = "malformed_file", "unread_rest"
_MOST_EXAMPLES, _MOST_COLUMNS = 3, 60

RecordId = tuple[str | None, int]  # its input, if there are several, and its number in that


@public
@dataclass(frozen=True)
class Finding:
    """One problem. An "error" makes its record unusable; a "repaired" record still loads.

    An "unchecked" record met a temporary fault, such as a busy server, and may well be good.
    An error of the kind "malformed_file" or "unread_rest" is the file's, near that record.
    """

    record: int  # its position in the dataset, from 0
    severity: Severity
    kind: str  # an error's class, a repair's kind, or a fault of the record's own
    source: str | None
    detail: str
    line: int | None = None  # in a text file, from 1
    episodes: tuple[int, ...] = ()  # in a LeRobot dataset, those affected
    dataset: str | None = None  # which input, if there are several


class Copy(NamedTuple):
    """An intact file that takes a damaged source's place."""

    address: "Address"
    path: str


class Outcome(NamedTuple):
    """What the lengths file and the clean copy need to know of one record."""

    dataset: str | None
    record: int
    usable: bool
    tokens: int | None
    copies: list[Copy]


@dataclass
class Tally:
    """The counts of one file. Only usable records add tokens."""

    records: int = 0
    usable: int = 0
    missing: int = 0
    tokens: int = 0  # without a processor, only those of images and videos
    learned: int = 0
    unread: Sequence[str] = ()

    def add(self, other: "Tally") -> None:
        for name in vars(self).keys() - {"unread"}:
            vars(self)[name] += getattr(other, name)
        self.unread = _joined(self.unread, other.unread)


def _joined(columns: Sequence[str], more: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*columns, *more]))[:_MOST_COLUMNS]


@dataclass
class Totals:
    """Counts that stay small however large the dataset: measures are kept as histograms."""

    records: int = 0
    unusable: int = 0
    unchecked: int = 0
    retried: int = 0  # those of ``records`` that were postponed to the end
    items: int = 0
    missing: int = 0
    seconds: Counter[float] = field(default_factory=Counter)
    tokens: Counter[float] = field(default_factory=Counter)  # vision tokens
    lengths: Counter[float] = field(default_factory=Counter)  # all tokens
    remarks: Counter[str] = field(default_factory=Counter)  # worth knowing, and no problem
    examples: dict[str, list[str]] = field(default_factory=dict)  # the first records of each remark
    unread: list[str] = field(default_factory=list)  # the columns that no record's reading used
    datasets: dict[str, Tally] = field(default_factory=dict)  # by file; "" for a lone one

    def add(self, other: "Totals") -> None:
        for each in fields(self):
            if each.name not in ("examples", "unread", "datasets"):
                vars(self)[each.name] += getattr(other, each.name)
        for remark, places in other.examples.items():
            self.add_examples(remark, places)
        self.unread = _joined(self.unread, other.unread)
        for name, tally in other.datasets.items():
            self.datasets.setdefault(name, Tally()).add(tally)

    def add_tally(self, dataset: str | None, tally: Tally) -> None:
        self.datasets.setdefault(dataset or "", Tally()).add(tally)
        self.unread = _joined(self.unread, tally.unread)

    def add_examples(self, remark: str, places: list[str]) -> None:
        self.examples[remark] = [*self.examples.get(remark, ()), *places][:_MOST_EXAMPLES]


class BatchResult(NamedTuple):
    findings: list[Finding]
    totals: Totals
    outcomes: list[Outcome]
    postponed: Sequence[RecordId] = ()  # to be tried again at the end, and not yet in the totals


def place_of_record(record: RecordId) -> str:
    """As ``Totals.examples`` has it."""
    dataset, number = record
    return f"record {number} of {dataset}" if dataset else f"record {number}"


def record_at(place: str) -> RecordId:
    number, _, dataset = place.removeprefix("record ").partition(" of ")
    return dataset or None, int(number)


def bucket(value: float) -> float:
    return float(f"{value:.3g}")


@dataclass
class CleanSelection:
    in_shard: Callable[[int], bool] = lambda number: True
    bad_records: set[int] = field(default_factory=set)
    bad_episodes: set[int] = field(default_factory=set)
    copies: dict[int, list[Copy]] = field(default_factory=dict)  # by record

    def note(self, finding: Finding) -> None:
        if finding.severity == "error":
            self.bad_records.add(finding.record)
            self.bad_episodes.update(finding.episodes)

    def keeps(self, number: int) -> bool:
        return self.in_shard(number) and number not in self.bad_records


class CopyFormat(NamedTuple):
    """How a clean copy of a text file is saved. None stands for "as the input is"."""

    compress: bool = False
    encoding: str | None = None
    by_line: bool | None = None  # JSON Lines, or else an array
