"""The tokens of each of a dataset's records: counted, or taken from a file that ``check`` wrote."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

import qwen_vl_safe
from qwen_vl_safe._datasets.corpus import Corpus, Numbers
from qwen_vl_safe._datasets.lengths_file import LengthsFile
from qwen_vl_safe._datasets.random_access import state_of
from qwen_vl_safe._inputs.budget import fitted
from qwen_vl_safe._inputs.call import Keywords, Setup, set_up_for_measuring
from qwen_vl_safe._inputs.counting import Counter, count_rows
from qwen_vl_safe._inputs.omni import dropped_together
from qwen_vl_safe._inputs.plan import plans_of
from qwen_vl_safe._inputs.prepare import prepare_inputs, row_lengths
from qwen_vl_safe._models.family import Processor
from qwen_vl_safe._records.record import Record
from qwen_vl_safe._runtime.shared_files import SharedFile, short_hash
from qwen_vl_safe.errors import RequestError

_NOT_FOR_IDENTITY = ("transform", "compact", "options", "on_repair")
_RECOUNTED = 16  # records of a lengths file that are counted again, to find other settings
_RECOUNTED_OF_EACH = 3  # the least, of each dataset of a mix
_PROBE = "A probe: 3.14 猫\n\n<think> <|vision_start|>"


@dataclass(frozen=True)
class Lengths:
    """Gives one length for each position of the corpus, with 0 for a record known to be bad."""

    corpus: Corpus
    processor: Processor
    keywords: Keywords  # for ``prepare_inputs``
    read: Callable[[int], Sequence[Record]]  # by the number of a row
    blames_the_record: Callable[[Exception], bool]

    @cached_property
    def _setup(self) -> Setup:
        setup = set_up_for_measuring(self.processor, self.keywords)
        # The cores are shared out among processes, and a header takes less than a thread's start.
        options = replace(setup.loader.options, threads=1)
        return replace(setup, loader=replace(setup.loader, options=options))

    @cached_property
    def identity(self) -> str:
        """Differs where the lengths do, but for the media. It is the same on any machine."""
        keywords = sorted(
            (name, value)
            for name, value in self.keywords.items()
            if name not in _NOT_FOR_IDENTITY and " at 0x" not in repr(value)
        )
        model = self._setup.model
        rules = model.rules(decides=False)
        sizes = (model.family.name, model.factor, rules.image_pixels, rules.video_pixels)
        text = (self.processor.chat_template, model.encode(_PROBE))
        return short_hash(self.corpus.identity(), keywords, sizes, text)

    def counted(self) -> Numbers:
        rows, limit = self.corpus.rows_taken(), self.keywords.get("max_tokens")
        counter = Counter(
            self.read, lambda each: self._measure(each, limit), self.blames_the_record
        )
        by_row = np.zeros(self.corpus.row_count, np.int64)
        by_row[rows] = count_rows(counter, rows, self._shared("count"))
        return self._by_position(by_row)

    def from_file(self, path: str | os.PathLike[str]) -> Numbers:
        """A record that ``max_tokens`` will shrink gets that limit, which it will not pass."""
        file = LengthsFile(Path(path))
        shared = self._shared("lengths", os.path.abspath(path), state_of(Path(path)))
        if shared is None:
            stored = self._matched(file)
        else:
            with shared.turn():  # matching reads every row, which one rank can do for all
                if not shared.exists():
                    with shared.writing() as copy:
                        copy.write(self._matched(file).tobytes())
                stored = np.fromfile(shared.path, np.int64)
        limit = self._truncated(self.keywords.get("max_tokens") or sys.maxsize)
        return self._by_position(stored.clip(max=limit))

    def _by_position(self, by_row: Numbers) -> Numbers:
        return by_row if self.corpus.taken is None else by_row[self.corpus.taken]

    def _shared(self, *purpose: object) -> SharedFile | None:
        local = self.corpus.local_identity()
        if local is None:
            return None
        loader, videos = self._setup.loader, self.processor.video_processor
        libraries = (qwen_vl_safe.__version__, sys.modules["transformers"].__version__)
        loading = (loader.options, loader.rules, loader.most_samples, videos.to_json_string())
        settings = (len(self.processor.tokenizer), os.environ.get("QWENVL_BBOX_FORMAT"), loading)
        return SharedFile((purpose, self.identity, local, settings), libraries)

    def _measure(self, records: Sequence[Record], max_tokens: int | None) -> Iterator[int | None]:
        """``plan_from_headers`` in steps, with None between them. The tokens come last."""
        call = self._setup.call(records)
        measured = call.loader.measure(call.items, report=False)
        yield None
        plans = plans_of(call, dropped_together(measured))
        yield None
        if max_tokens is not None:
            plans = [fitted(plan, max_tokens, call, number) for number, plan in enumerate(plans)]
        yield sum(self._truncated(each.length) for each in plans)

    def _truncated(self, length: int) -> int:
        keywords = {**self.keywords, **(self.keywords.get("text_kwargs") or {})}
        if keywords.get("truncation") in (None, False, "do_not_truncate"):
            return length
        return min(length, keywords.get("max_length") or length)

    def _matched(self, file: LengthsFile) -> Numbers:
        pieces = [file.lengths_of(each.name, each) for each in self.corpus.segments]
        stored = np.concatenate([np.array(each, np.int64) for each in pieces]).clip(0)
        differing = {}
        for row in self._rows_to_recount(stored):
            counted = self._recount(row, int(stored[row]))
            if counted != self._truncated(int(stored[row])):
                differing[row] = counted
        for row, counted in differing.items():
            if not self._has_media_newer_than(file, row):
                segment, number = self.corpus.locate(row)
                raise RequestError(
                    f"{file.path} is for other data, another processor or other sizes: it gives "
                    f"{stored[row]:,} tokens for record {number} of {segment.name}, which has "
                    f"{counted:,}. Give `check` and the dataset the same fps, max_pixels and other "
                    "limits."
                )
        return stored

    def _rows_to_recount(self, stored: Numbers) -> Iterator[int]:
        """Short and long ones of each dataset, since each has its own root and budgets."""
        datasets = groupby(self.corpus.segments, lambda each: id(each.reader))
        counts = [sum(len(each.rows) for each in segments) for _, segments in datasets]
        wanted, first = max(_RECOUNTED // len(counts), _RECOUNTED_OF_EACH), 0
        for count in counts:
            own = stored[first : first + count]
            by_length = first + np.argsort(own, kind="stable")[np.count_nonzero(own == 0) :]
            places = np.linspace(0, len(by_length) - 1, min(wanted, len(by_length)))
            yield from by_length[places.round().astype(int)].tolist()
            first += count

    def _has_media_newer_than(self, file: LengthsFile, row: int) -> bool:
        """A file that was mended after the check explains another length."""
        sources = (each.source for record in self.read(row) for each in record.media)
        names = [each for each in sources if isinstance(each, str) and os.path.exists(each)]
        return any(os.path.getmtime(name) > os.path.getmtime(file.path) for name in names)

    def _recount(self, row: int, stored: int) -> int:
        try:
            records = self.read(row)
            counted = sum(filter(None, self._measure(records, None)))
            if counted != self._truncated(stored):  # ``check`` decodes, and knows damage better
                keywords: Keywords = {**self.keywords, "max_tokens": None}
                sample = prepare_inputs(self.processor, records, **keywords)
                counted = sum(row_lengths(sample, self.processor.tokenizer))
        except Exception as error:
            if not self.blames_the_record(error):
                raise
            return self._truncated(stored)  # loading it will put the cause in the ledger
        return counted
