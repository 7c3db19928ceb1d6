"""``ChatDataset``: records in; samples or packs out, with good ones in the place of bad ones."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
from tqdm import tqdm

from qwen_vl_safe._datasets.arrow_rows import TableRows
from qwen_vl_safe._datasets.lengths_file import read_lengths
from qwen_vl_safe._datasets.random_access import FileRows
from qwen_vl_safe._datasets.rows import Row
from qwen_vl_safe._datasets.sources import shards_of, sources_of
from qwen_vl_safe._inputs.budget import plan_from_headers
from qwen_vl_safe._inputs.call import read_call
from qwen_vl_safe._inputs.chat import PLAIN_CONVERSATION
from qwen_vl_safe._inputs.grouping import offer_lengths_to_the_trainer
from qwen_vl_safe._inputs.packing import Numbers, pack
from qwen_vl_safe._inputs.prepare import prepare_inputs, row_lengths
from qwen_vl_safe._inputs.records import records_of_row, require_something_to_learn
from qwen_vl_safe._inputs.sizing import require_count
from qwen_vl_safe._pickling import public
from qwen_vl_safe._records.reader import RowReader
from qwen_vl_safe._records.record import Record
from qwen_vl_safe._records.roots import Folder, named_root
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe._skipping.claims import Need
from qwen_vl_safe._skipping.guard import Guard
from qwen_vl_safe._skipping.indexed import GuardedDataset, is_map_style
from qwen_vl_safe._skipping.origins import id_in, id_of, new_name
from qwen_vl_safe.errors import (
    LimitError,
    MediaError,
    RequestError,
    is_passing,
    summary_of,
)

if TYPE_CHECKING:
    from transformers import BatchFeature

_NOT_FOR_MEASURING = ("labels", "transform", "compact", "max_tokens")
_RECOUNTED = 16  # records of a lengths file that are counted again, to find other settings


@public
class ChatDataset(GuardedDataset[Any]):
    """The samples of ``prepare_inputs`` for a dataset's records.

    Another record stands in for a bad one. A DataLoader hands it on only where a model trains.

    Args:
        records: A file that ``check`` reads, such as JSON Lines or Parquet; or a sequence of
            records, such as a list or a ``datasets`` table.
        processor: A Qwen-VL processor, as ``AutoProcessor.from_pretrained`` gives.
        root: The folder that relative media paths start from. Without it, that is the file's own,
            or the current one if the file's first media are found only there.
        lengths: A file that ``check --lengths`` wrote for these records, which spares reading every
            header.
        pack_to: Make each item a pack: a list of samples with at most so many tokens in all.
        ledger: A folder in which to record every skip and repair.
        **keywords: For ``prepare_inputs``, where ``labels`` is "assistant" unless they say
            otherwise; and ``SafeDataset``'s ``max_failure_rate``, ``catch`` and ``seed``.

    Raises:
        RequestError: An argument is wrong, the file cannot be read to its end, or ``lengths`` is
            for other data or other settings.
        TooManyFailuresError: With ``pack_to``: no record can be packed.
    """

    def __init__(
        self,
        records: Any,
        processor: Any,
        *,
        root: Folder | None = None,
        lengths: str | os.PathLike[str] | None = None,
        pack_to: int | None = None,
        ledger: Folder | None = None,
        **keywords: Any,
    ) -> None:
        require_count(pack_to=pack_to)
        rate, catch = keywords.pop("max_failure_rate", 0.05), keywords.pop("catch", ())
        self._guard, self._seed = Guard(ledger, rate, catch), keywords.pop("seed", 0)
        self._processor, self._keywords = processor, {"labels": "assistant", **keywords}
        with suppress(MediaError):  # a wrong keyword is told now, and not from a worker
            prepare_inputs(processor, PLAIN_CONVERSATION, **self._keywords)
        self._records = _opened(records)
        is_file = isinstance(self._records, FileRows)
        self._name = os.fspath(records) if is_file else new_name(records)
        offer_lengths_to_the_trainer()
        self._roots, self._pack_to = named_root(root), pack_to
        if is_file:
            self._roots = next(shards_of(sources_of(records, root), None)).reader.roots
        if lengths is not None:
            self._record_lengths = self._stored_lengths(lengths)
        self._packs = None
        if pack_to is not None:
            self._record_lengths[self._record_lengths > pack_to] = 0
            self._require_one_length(pack_to)
            self._packs = pack(self._record_lengths, pack_to)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        offer_lengths_to_the_trainer()

    def __len__(self) -> int:
        return len(self._records) if self._packs is None else len(self._packs.starts) - 1

    def __iter__(self) -> Iterator[Any]:
        # Python's own way would take an IndexError from a record for the end of the dataset.
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: SupportsIndex) -> Any:
        """A sample, or with ``pack_to`` a list of them.

        Raises:
            TooManyFailuresError: The budget is spent, a mount is lost, or no other record loads.
            IndexError: There is no such item.
        """
        number = range(len(self))[index]
        if self._packs is not None and self._pack_to is not None:
            return self._pack(self._packs.members(number), self._pack_to)
        found = self._load_guarded(number, self._load)
        if found is None:
            raise self._guard.give_up(f"record {number} failed, and no other in the dataset loads")
        return found[1]

    @cached_property
    def lengths(self) -> list[int]:
        """The tokens of each item. A record whose header shows it to be bad has its stand-in's.

        Without a lengths file, the first use reads the header of every image and video.
        """
        own = self._record_lengths
        if self._packs is not None:
            totals = np.add.reduceat(own[self._packs.records], self._packs.starts[:-1])
        else:
            self._require_one_length(None)
            totals = own.copy()
            for bad in np.flatnonzero(own == 0).tolist():
                totals[bad] = next(own[other] for other in self._stand_in_order(bad) if own[other])
        lengths: list[int] = totals.tolist()
        return lengths

    @property
    def _learns(self) -> bool:
        return bool(self._keywords["labels"]) and not self._keywords.get("add_generation_prompt")

    def _read(self, number: int) -> list[Record]:
        records = records_of_row(_row_at(self._records, number), RowReader(self._roots))
        for record in records if self._learns else ():
            require_something_to_learn(record)
        return records

    def _load(self, number: int, room: int | None = None) -> BatchFeature:
        sample = prepare_inputs(self._processor, self._read(number), **self._keywords)
        if room is not None and (length := self._length(sample)) > room:
            hint = "; max_tokens would shrink its media" if length > (self._pack_to or 0) else ""
            raise LimitError(f"it has {length:,} tokens, and its pack has room for {room:,}{hint}")
        return sample

    def _length(self, sample: BatchFeature) -> int:
        return sum(row_lengths(sample, self._processor.tokenizer))

    def _record_count(self) -> int:
        return len(self._records)

    def _record_id(self, number: int) -> object:
        if isinstance(self._records, (FileRows, TableRows)):
            return id_of(self._records[number].value)
        return id_in(self._records, number)

    def _need(self) -> Need:
        return Need.TRAINING if self._keywords.get("add_generation_prompt") else Need.EVIDENCE

    def _item_of(self, number: int) -> int:
        return number if self._packs is None else int(self._pack_of_record[number])

    @cached_property
    def _pack_of_record(self) -> Numbers:
        assert self._packs is not None
        sizes = np.diff(self._packs.starts)
        packs = np.empty(len(self._records), np.int64)
        packs[self._packs.records] = np.repeat(np.arange(len(sizes)), sizes)
        return packs

    def _pack(self, members: list[int], capacity: int) -> list[BatchFeature]:
        """Loads a pack. Each record may use the room that the records after it do not need.

        One that was known to be bad or too long has none set aside, and gets no stand-in. It is
        still tried, so that it reaches the ledger and counts as a failure.
        """
        lengths, samples = self._record_lengths, []
        room = capacity - int(lengths[members].sum())
        for number in members:
            room += int(lengths[number])

            def fits(other: int, room: int = room) -> bool:
                return 0 < lengths[other] <= room and other not in members

            load = partial(self._load, room=room)
            if lengths[number]:
                found = self._load_guarded(number, load, fits, is_optional=True)
            else:
                found = self._load_alone(number, load)
            if found is not None:
                samples.append(found[1])
                room -= self._length(found[1])
        if not samples:
            raise self._guard.give_up(f"record {members[0]} failed, and no other that fits loads")
        return samples

    @cached_property
    def _record_lengths(self) -> Numbers:
        """Each record's tokens, with 0 for a record that is known to be bad."""
        numbers = tqdm(
            range(len(self._records)),
            "Counting tokens",
            unit=" records",
            mininterval=0.1 if sys.stderr.isatty() else 15.0,
            disable=os.environ.get("LOCAL_RANK", "0") not in ("0", "-1"),
        )
        limit = self._keywords.get("max_tokens")
        return np.fromiter((self._measure(number, limit) for number in numbers), np.int64)

    def _measure(self, number: int, max_tokens: int | None) -> int:
        keywords = {k: v for k, v in self._keywords.items() if k not in _NOT_FOR_MEASURING}
        try:
            call = read_call(self._processor, self._read(number), **keywords)
            plans = plan_from_headers(call, max_tokens)
        except Exception as error:
            if not self._guard.blames_the_record(error):
                raise
            if self._pack_to is not None and is_passing(error):
                warn_once(
                    f"record {number} could not be counted, for a reason that may pass "
                    f"({summary_of(error)}). If another rank could count it, their packs differ; "
                    "a file from `check --lengths` gives all ranks the same.",
                    topic="packs",
                )
            return 0  # loading it will put the cause in the ledger
        return sum(self._truncated(each.length) for each in plans)

    def _truncated(self, length: int) -> int:
        keywords = {**self._keywords, **(self._keywords.get("text_kwargs") or {})}
        cuts = keywords.get("truncation") not in (None, False, "do_not_truncate")
        return min(length, keywords.get("max_length") or length) if cuts else length

    def _stored_lengths(self, path: str | os.PathLike[str]) -> Numbers:
        stored = np.array(read_lengths(Path(path), _Values(self._records)), np.int64).clip(0)
        by_length = np.argsort(stored, kind="stable")[np.count_nonzero(stored == 0) :]
        places = np.linspace(0, len(by_length) - 1, min(_RECOUNTED, len(by_length)))
        for number in by_length[places.round().astype(int)].tolist():
            self._recount(number, int(stored[number]), path)
        if (limit := self._keywords.get("max_tokens")) is not None:
            for number in np.flatnonzero(stored > limit).tolist():
                stored[number] = self._measure(number, limit)
        return stored.clip(max=self._truncated(sys.maxsize))

    def _recount(self, number: int, stored: int, path: str | os.PathLike[str]) -> None:
        if (counted := self._measure(number, None)) in (0, self._truncated(stored)):
            return
        with suppress(MediaError):  # ``check`` decodes, and so knows a damaged video better
            keywords: dict[str, Any] = {**self._keywords, "max_tokens": None}
            counted = self._length(prepare_inputs(self._processor, self._read(number), **keywords))
        if counted != self._truncated(stored):
            raise RequestError(
                f"{path} is for other data, another processor or other sizes: it gives {stored:,} "
                f"tokens for record {number}, which has {counted:,}. Give `check` and the dataset "
                "the same fps, max_pixels and other limits."
            )

    def _require_one_length(self, room: int | None) -> None:
        if not self._record_lengths.any():
            self._load_alone(0, partial(self._load, room=room))  # for its cause
            raise self._guard.give_up("no record of the dataset can be used")


def _opened(records: Any) -> Any:
    if isinstance(records, (str, os.PathLike)):
        records = FileRows(Path(records))
    elif not is_map_style(records) or hasattr(records, "keys"):
        raise RequestError(
            f"records must be a file or a sequence, not {type(records).__name__}; "
            "for a stream, use safe_map"
        )
    elif TableRows.suits(records):
        records = TableRows(records)
    if len(records) == 0:
        raise RequestError("the dataset has no records")
    return records


class _Values:
    """The records as ``check`` saw them, with None for a row that does not parse."""

    def __init__(self, records: Any) -> None:
        self._records = records

    def __iter__(self) -> Iterator[Any]:
        return (_row_at(self._records, number).value for number in range(len(self._records)))


def _row_at(records: Any, number: int) -> Row:
    if isinstance(records, (FileRows, TableRows)):
        return records[number]
    return Row(records[number])
