"""All the rows that a dataset is made of, numbered as one sequence, with a mix's repeats."""

from __future__ import annotations

import json
import random
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._datasets.arrow_rows import TableRows
from qwen_vl_safe._datasets.random_access import FileRows, state_of
from qwen_vl_safe._datasets.rows import Row
from qwen_vl_safe._datasets.sources import Source, shards_of
from qwen_vl_safe._records.cells import copied
from qwen_vl_safe._records.reader import Convert, RowReader
from qwen_vl_safe._runtime.shared_files import short_hash
from qwen_vl_safe.errors import RequestError, is_machine_fault

Numbers = NDArray[np.int64]

_ROWS_SAMPLED = 64


class Indexed(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> object: ...


@dataclass(frozen=True)
class Segment:
    """One file, or the records that the caller holds."""

    name: str
    rows: Indexed
    reader: RowReader

    def row(self, number: int) -> Row:
        if isinstance(self.rows, (FileRows, TableRows)):
            return self.rows[number]
        return Row(self.rows[number])

    def __iter__(self) -> Iterator[object]:
        """The rows as ``check`` saw them, with None for one that does not parse."""
        return (self.row(number).value for number in range(len(self.rows)))


class Corpus:
    """A row has one number, however often it is taken. A position is one taking of a row."""

    def __init__(self, segments: Sequence[Segment], taken: Numbers | None = None) -> None:
        self.segments = segments
        self.taken = taken  # the row at each position; None if that is each row once
        self._firsts = [0, *accumulate(len(each.rows) for each in segments)]
        if len(self) == 0:
            raise RequestError("the dataset has no records")

    def __len__(self) -> int:
        return self.row_count if self.taken is None else len(self.taken)

    @property
    def row_count(self) -> int:
        return self._firsts[-1]

    def rows_taken(self) -> Numbers:
        """The distinct ones, in order."""
        if self.taken is None:
            return np.arange(self.row_count)
        return np.flatnonzero(np.bincount(self.taken))

    def row_at(self, position: int) -> int:
        return position if self.taken is None else int(self.taken[position])

    def locate(self, row: int) -> tuple[Segment, int]:
        """A row's segment, and its number in there."""
        index = bisect_right(self._firsts, row) - 1
        return self.segments[index], row - self._firsts[index]

    def identity(self) -> str:
        """Tells apart corpora that say different things. It is the same on every machine."""
        contents = [(_content_of(each), dict(each.reader.defaults)) for each in self.segments]
        return short_hash(contents, self.taken is None or zlib.crc32(self.taken.tobytes()))

    def local_identity(self) -> object | None:
        """All else that a count of its tokens depends on; None if that cannot be known."""
        states: list[object] = []
        for segment in self.segments:
            rows = segment.rows
            if isinstance(rows, FileRows):
                states.append(state_of(rows.path) if rows.path.exists() else None)
            elif isinstance(rows, TableRows):
                states.append(rows.fingerprint)
            elif type(rows) not in (list, tuple):
                return None
            states += [vars(segment.reader.roots), _code_of(segment.reader.convert)]
        return states


def corpus_of(sources: Sequence[Source], convert: Convert | None, seed: int) -> Corpus:
    segments: list[Segment] = []
    taken, first = [], 0
    for source, shards in groupby(shards_of(sources, convert), lambda shard: shard.source):
        own = [Segment(shard.name, FileRows(shard.path), shard.reader) for shard in shards]
        count = sum(len(each.rows) for each in own)
        if count == 0:
            raise RequestError(f"{source.name} has no records")
        taken.append(first + _repeated(count, source.repeat, seed))
        segments, first = segments + own, first + count
    if all(source.repeat == 1 for source in sources):
        return Corpus(segments)
    return Corpus(segments, np.concatenate(taken))


def _repeated(count: int, repeat: float, seed: int) -> Numbers:
    """Every row for each whole time, and a seeded share of them for the rest."""
    times, rest = divmod(max(round(count * repeat), repeat > 0), count)
    state = np.random.RandomState(random.Random(seed).getrandbits(32))
    share = np.sort(state.permutation(count)[:rest]) if rest else np.arange(0)
    return np.concatenate([np.tile(np.arange(count), times), share])


def _content_of(segment: Segment) -> object:
    rows, convert = segment.rows, segment.reader.convert
    sampled = range(0, len(rows), len(rows) // _ROWS_SAMPLED + 1)
    content: list[object] = [len(rows)]
    if isinstance(rows, FileRows):
        content.append(rows.checksum)
    elif isinstance(rows, TableRows):
        content.append(_checksum(segment.row(number).value for number in sampled))
    elif type(rows) in (list, tuple):
        content.append(_checksum(iter(segment)))
    if convert is not None:
        content.append(_checksum(_converted(segment, number, convert) for number in sampled))
    return content


def _converted(segment: Segment, number: int, convert: Convert) -> object:
    try:
        return convert(copied(segment.row(number).value))
    except Exception as error:  # it is raised again, and reported, when the row's turn comes
        if is_machine_fault(error):
            raise
        return type(error).__name__


def _checksum(rows: Iterator[object]) -> int:
    checksum = 0
    for row in rows:
        checksum = zlib.crc32(json.dumps(row, default=_outline, skipkeys=True).encode(), checksum)
    return checksum


def _outline(value: object) -> object:
    """What decides the tokens of a value that JSON cannot hold, and never its address in memory."""
    if isinstance(value, bytes):
        return zlib.crc32(value)
    if isinstance(value, np.generic) or getattr(value, "dtype", None) == np.dtype(object):
        return np.asarray(value).tolist()
    if hasattr(value, "__fspath__"):
        return str(value)
    return [type(value).__name__, str(getattr(value, "shape", getattr(value, "size", "")))]


def _code_of(convert: Convert | None) -> object:
    """A sample of its results may miss a change that bears on a few rows."""
    code = getattr(convert, "__code__", None)
    if code is None:
        return None
    return code.co_code, [each for each in code.co_consts if isinstance(each, (str, int, float))]
