"""``ChatDataset``: records in; samples or packs out, with good ones in the place of bad ones."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
from torch.utils.data import Dataset
from tqdm import tqdm

from qwen_vl_safe._datasets.lengths_file import read_lengths
from qwen_vl_safe._datasets.random_access import FileRows
from qwen_vl_safe._datasets.records import Chat
from qwen_vl_safe._inputs.budget import plan, require_count
from qwen_vl_safe._inputs.call import read_call
from qwen_vl_safe._inputs.chat import PLAIN_CONVERSATION
from qwen_vl_safe._inputs.packing import Numbers, pack
from qwen_vl_safe._inputs.prepare import prepare_inputs, row_lengths
from qwen_vl_safe._inputs.records import Folder, chats_of_row, roots_for
from qwen_vl_safe._pickling import public
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe._skipping.dataset import is_map_style, stand_in_order
from qwen_vl_safe._skipping.guard import Guard
from qwen_vl_safe.errors import (
    InvalidElementError,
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
# Where transformers goes through a whole dataset, only to take ``len(sample["input_ids"])``.
_LENGTH_READERS = (
    ("transformers.trainer_pt_utils", "__init__"),
    ("transformers.trainer", "_get_train_sampler"),
)


@public
class ChatDataset(Dataset[Any]):
    """The samples of ``prepare_inputs`` for a dataset's records, protected as by ``SafeDataset``.

    Args:
        records: A file that ``check`` reads, such as JSON Lines or Parquet; or a sequence of
            records, such as a list or a ``datasets`` table.
        processor: A Qwen-VL processor, as ``AutoProcessor.from_pretrained`` gives.
        root: The folder that relative media paths start from. Without it they are tried beside the
            file, and then in the current folder.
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
        beside = [self._records.path.parent] if isinstance(self._records, FileRows) else []
        self._roots, self._pack_to = roots_for(root, *beside), pack_to
        if lengths is not None:
            self._record_lengths = self._stored_lengths(lengths)
        self._packs = None
        if pack_to is not None:
            self._record_lengths[self._record_lengths > pack_to] = 0
            self._require_one_length(pack_to)
            self._packs = pack(self._record_lengths, pack_to)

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
        if _wants_only_lengths(sys._getframe(1)):
            return {"input_ids": range(self.lengths[number])}
        if self._packs is not None and self._pack_to is not None:
            return self._pack(self._packs.members(number), self._pack_to)
        if (sample := self._first_to_load(number, self._stand_ins(number), None)) is None:
            raise self._guard.give_up(f"record {number} failed, and no other in the dataset loads")
        return sample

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
                totals[bad] = next(own[other] for other in self._stand_ins(bad) if own[other])
        lengths: list[int] = totals.tolist()
        return lengths

    def _chats(self, number: int) -> list[Chat]:
        record = self._records[number]
        if isinstance(self._records, FileRows):
            if record.error is not None:
                raise InvalidElementError(f"the record cannot be read: {record.error}")
            record = record.value
        return chats_of_row(record, self._roots)

    def _load(self, number: int, room: int | None = None) -> BatchFeature:
        sample = prepare_inputs(self._processor, self._chats(number), **self._keywords)
        if room is not None and (length := self._length(sample)) > room:
            hint = "; max_tokens would shrink its media" if length > (self._pack_to or 0) else ""
            raise LimitError(f"it has {length:,} tokens, and its pack has room for {room:,}{hint}")
        return sample

    def _length(self, sample: BatchFeature) -> int:
        return sum(row_lengths(sample, self._processor.tokenizer))

    def _stand_ins(self, number: int) -> Iterator[int]:
        return stand_in_order(number, len(self._records), self._seed)

    def _first_to_load(
        self, number: int, stand_ins: Iterable[int], room: int | None
    ) -> BatchFeature | None:
        load, size = partial(self._load, room=room), len(self._records)
        for candidate in chain([number], stand_ins):
            if loaded := self._guard.attempt(
                load, candidate, candidate, dataset_size=size, is_stand_in=candidate != number
            ):
                return loaded.sample
        return None

    def _pack(self, members: list[int], capacity: int) -> list[BatchFeature]:
        """Loads a pack. Each record may use the room that the records after it do not need.

        One that was known to be bad or too long has none set aside, and gets no stand-in. It is
        still tried, so that it reaches the ledger and counts as a failure.
        """
        lengths, samples = self._record_lengths, []
        room = capacity - int(lengths[members].sum())
        for number in members:
            room += int(lengths[number])
            others = self._stand_ins(number) if lengths[number] else ()
            fitting = (n for n in others if 0 < lengths[n] <= room and n not in members)
            if (sample := self._first_to_load(number, fitting, room)) is not None:
                samples.append(sample)
                room -= self._length(sample)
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
            call = read_call(self._processor, self._chats(number), **keywords)
            plans = plan(call, [max_tokens] * len(call.conversations))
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
            counted = self._length(prepare_inputs(self._processor, self._chats(number), **keywords))
        if counted != self._truncated(stored):
            raise RequestError(
                f"{path} is for other data, another processor or other sizes: it gives {stored:,} "
                f"tokens for record {number}, which has {counted:,}. Give `check` and the dataset "
                "the same fps, max_pixels and other limits."
            )

    def _require_one_length(self, room: int | None) -> None:
        if not self._record_lengths.any():
            self._first_to_load(0, (), room)  # for its cause
            raise self._guard.give_up("no record of the dataset can be used")


def _opened(records: Any) -> Any:
    if isinstance(records, (str, os.PathLike)):
        records = FileRows(Path(records))
    elif not is_map_style(records) or hasattr(records, "keys"):
        raise RequestError(
            f"records must be a file or a sequence, not {type(records).__name__}; "
            "for a stream, use safe_map"
        )
    if len(records) == 0:
        raise RequestError("the dataset has no records")
    return records


class _Values:
    """The records as ``check`` saw them, with None for a row that does not parse."""

    def __init__(self, records: Any) -> None:
        self._records = records

    def __iter__(self) -> Iterator[Any]:
        rows = map(self._records.__getitem__, range(len(self._records)))
        return (row.value for row in rows) if isinstance(self._records, FileRows) else rows


def _wants_only_lengths(caller: FrameType | None) -> bool:
    """Whether the ``Trainer`` is asking, to group by length.

    It takes ready lengths from a ``datasets`` table alone. Any other dataset it would decode from
    end to end, and it would then find each sample to have a length of 1.
    """
    while caller is not None:
        module, function = caller.f_globals.get("__name__"), caller.f_code.co_name
        passes_on = module == "torch.utils.data.dataset"  # a Subset or a ConcatDataset
        if not (passes_on or function in ("<listcomp>", "<genexpr>")):
            return (module, function) in _LENGTH_READERS
        caller = caller.f_back
    return False
