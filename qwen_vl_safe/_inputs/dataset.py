"""``ChatDataset``: records in; samples or packs out, with good ones in the place of bad ones."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
import torch.distributed

from qwen_vl_safe._datasets.arrow_rows import TableRows
from qwen_vl_safe._datasets.corpus import Corpus, Numbers, Segment, corpus_of
from qwen_vl_safe._datasets.random_access import FileRows
from qwen_vl_safe._datasets.sources import names_files, sources_of
from qwen_vl_safe._inputs import agreement
from qwen_vl_safe._inputs.chat import PLAIN_CONVERSATION
from qwen_vl_safe._inputs.grouping import offer_lengths_to_the_trainer
from qwen_vl_safe._inputs.lengths import Lengths
from qwen_vl_safe._inputs.packing import Packs, pack
from qwen_vl_safe._inputs.prepare import prepare_inputs, row_lengths
from qwen_vl_safe._inputs.records import records_of_row, require_something_to_learn
from qwen_vl_safe._inputs.references import reference_of
from qwen_vl_safe._inputs.sizing import require_count
from qwen_vl_safe._inputs.trainer_traps import guard_the_trainer
from qwen_vl_safe._models.known import family_of
from qwen_vl_safe._pickling import public
from qwen_vl_safe._records.reader import Convert, RowReader
from qwen_vl_safe._records.record import Record
from qwen_vl_safe._records.roots import Folder, named_root
from qwen_vl_safe._runtime.shared_files import short_hash
from qwen_vl_safe._skipping.claims import Need
from qwen_vl_safe._skipping.guard import Guard
from qwen_vl_safe._skipping.indexed import GuardedDataset, is_map_style
from qwen_vl_safe._skipping.origins import Origin, id_in, id_of, new_name
from qwen_vl_safe.errors import LimitError, MediaError, RequestError

if TYPE_CHECKING:
    from transformers import BatchFeature


@public
class ChatDataset(GuardedDataset[Any]):
    """The samples of ``prepare_inputs`` for a dataset's records.

    Another record stands in for a bad one. A DataLoader hands that on only where a model trains.

    Args:
        records: What ``check`` reads: a file, a folder of shards, a pattern, a list of those, or a
            mix, as a dict or a file. Or the records themselves, as a list or a ``datasets`` table.
        processor: A Qwen-VL or Omni processor, as ``AutoProcessor.from_pretrained`` gives.
        root: The folder, zip or tar archive, or URL that relative media paths start from. Without
            it, that is the file's own folder, or the current one if the media are only there.
        convert: Gets each row, and returns a record in a known layout.
        lengths: A file that ``check --lengths`` wrote for these records, which spares reading every
            header.
        pack_to: Make each item a pack: a list of samples with at most so many tokens in all. It is
            also the default of ``max_tokens``.
        ledger: A folder for this run, which records every skip and repair, and the packs.
        **keywords: For ``prepare_inputs``, where ``labels`` is "assistant" unless they say
            otherwise or ask for a generation prompt; and ``SafeDataset``'s ``max_failure_rate``,
            ``catch`` and ``seed``. The seed also decides the packs, and the share of a mix.

    Raises:
        RequestError: An argument is wrong, a file cannot be read to its end, or ``lengths`` or the
            ledger's packs are for other data or other settings.
        TooManyFailuresError: With ``pack_to``: no record can be packed.
    """

    _is_padded = False  # whether a pack's samples will be padded to its longest
    _to_agree_on: tuple[str, agreement.Memory | None] | None = None

    def __init__(
        self,
        records: Any,
        processor: Any,
        *,
        root: Folder | None = None,
        convert: Callable[[Any], Any] | None = None,
        lengths: str | os.PathLike[str] | None = None,
        pack_to: int | None = None,
        ledger: Folder | None = None,
        **keywords: Any,
    ) -> None:
        require_count(pack_to=pack_to)
        if convert is not None and not callable(convert):
            raise RequestError(f"convert must be a function of a row, not {convert!r:.60}")
        rate, catch = keywords.pop("max_failure_rate", 0.05), keywords.pop("catch", ())
        self._guard, self._seed = Guard(ledger, rate, catch), keywords.pop("seed", 0)
        self._processor, self._pack_to = processor, pack_to
        self._keywords = _with_defaults(keywords, pack_to)
        _require_usable(processor, self._keywords)
        self._corpus = _opened(records, root, convert, self._seed)
        self._name = self._corpus.segments[0].name
        self._packs: Packs | None = None
        offer_lengths_to_the_trainer()
        guard_the_trainer()
        if pack_to is not None:
            self._make_packs(pack_to, records, lengths, ledger)
        elif lengths is not None:
            self._record_lengths = self._measuring().from_file(lengths)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_corpus" not in state:  # release 0.2 had one file or sequence
            rows, reader = state.pop("_records"), RowReader(state.pop("_roots"))
            name = str(rows.path) if isinstance(rows, FileRows) else new_name(rows)
            state["_corpus"] = Corpus([Segment(name, rows, reader)])
        vars(self).update(state)
        offer_lengths_to_the_trainer()
        guard_the_trainer()

    def __len__(self) -> int:
        if self._packs is None:
            return len(self._corpus)
        self._agree_with_other_ranks()  # a script may join them after it has made its dataset
        return len(self._packs.starts) - 1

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

    def reference(self, index: SupportsIndex) -> dict[str, Any]:
        """What the result for an item belongs to, and is to be compared with.

        Returns:
            ``dataset`` and ``record``, as the ledger has them; the record's ``id``; its last
            ``answer``, or else a column such as ``solution``, or None; and the whole ``row``.

        Raises:
            MediaError: The record is bad.
            RequestError: The items are packs.
        """
        if self._packs is not None:
            raise RequestError("a pack has no single reference; evaluate without pack_to")
        segment, number = self._locate(range(len(self))[index])
        row = segment.row(number)
        record = records_of_row(row, segment.reader)[-1]
        answer = reference_of(record, self._processor, self._keywords)
        whose = {"dataset": segment.name, "record": number, "id": id_of(row.value)}
        return {**whose, "answer": answer, "row": row.value}

    @cached_property
    def lengths(self) -> list[int]:
        """The tokens of each item. A record whose header shows it to be bad has its stand-in's.

        Without a lengths file, the first use on a machine reads the header of every medium.
        """
        self._agree_with_other_ranks()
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

    @cached_property
    def _record_lengths(self) -> Numbers:
        """Each record's tokens, with 0 for a record that is known to be bad."""
        measuring = self._measuring()
        counted = {"lengths": measuring.counted()}
        if agreement.has_other_ranks():
            counted = agreement.as_the_first_rank_has(measuring.identity, counted)
        return counted["lengths"]

    def _measuring(self) -> Lengths:
        is_bad = self._guard.blames_the_record
        return Lengths(self._corpus, self._processor, self._keywords, self._read, is_bad)

    def _make_packs(
        self, capacity: int, given: object, lengths: Folder | None, ledger: Folder | None
    ) -> None:
        self._is_padded = not family_of(self._processor).packs
        measuring = self._measuring()
        identity = short_hash(measuring.identity, capacity, self._seed, self._is_padded)
        memory = None
        if ledger is not None:
            folder = Path(ledger).absolute()
            memory = agreement.Memory(folder, agreement.remembered_name(given, folder), identity)
        arrays = None if memory is None else memory.recall()
        if arrays is None:
            counted = measuring.counted() if lengths is None else measuring.from_file(lengths)
            counted[counted > capacity] = 0
            self._record_lengths = counted
            self._require_one_length(capacity)
            packs = pack(counted, capacity, self._seed, self._corpus.taken, self._is_padded)
            arrays = {"lengths": counted, **packs._asdict()}
            arrays = arrays if memory is None else memory.keep(arrays)
        self._take(arrays)
        self._to_agree_on = identity, memory
        self._agree_with_other_ranks()

    def _take(self, arrays: agreement.Arrays) -> None:
        self._record_lengths = arrays["lengths"]
        self._packs = Packs(arrays["records"], arrays["starts"])
        for outdated in ("lengths", "_pack_of_record"):
            vars(self).pop(outdated, None)

    def _agree_with_other_ranks(self) -> None:
        if self._to_agree_on is None or self._packs is None or not agreement.has_other_ranks():
            return
        (identity, memory), self._to_agree_on = self._to_agree_on, None
        own = {"lengths": self._record_lengths, **self._packs._asdict()}
        agreed = agreement.as_the_first_rank_has(identity, own)
        if not all(np.array_equal(own[key], agreed[key]) for key in own):
            self._take(agreed)
            if memory is not None:  # this node has a ledger folder of its own
                memory.replace(agreed, torch.distributed.get_rank())

    def _locate(self, number: int) -> tuple[Segment, int]:
        return self._corpus.locate(self._corpus.row_at(number))

    def _read(self, row: int) -> list[Record]:
        segment, number = self._corpus.locate(row)
        records = records_of_row(segment.row(number), segment.reader)
        if self._keywords["labels"] and not self._keywords.get("add_generation_prompt"):
            for record in records:
                require_something_to_learn(record)
        return records

    def _load(self, number: int, room: int | None = None) -> BatchFeature:
        records = self._read(self._corpus.row_at(number))
        sample = prepare_inputs(self._processor, records, **self._keywords)
        if room is not None and (length := self._length(sample)) > room:
            is_too_long = length > (self._pack_to or 0) and not self._keywords.get("max_tokens")
            hint = "; max_tokens would shrink its media" * is_too_long
            raise LimitError(f"it has {length:,} tokens, and its pack has room for {room:,}{hint}")
        return sample

    def _length(self, sample: BatchFeature) -> int:
        return sum(row_lengths(sample, self._processor.tokenizer))

    def _record_count(self) -> int:
        return len(self._corpus)

    def _origin(self, number: int) -> Origin:
        segment, row = self._locate(number)
        return Origin(segment.name, row).with_id(self._record_id(number))

    def _record_id(self, number: int) -> object:
        segment, row = self._locate(number)
        if isinstance(segment.rows, (FileRows, TableRows)):
            return id_of(segment.row(row).value)
        return id_in(segment.rows, row)

    def _need(self) -> Need:
        return Need.TRAINING if self._keywords.get("add_generation_prompt") else Need.EVIDENCE

    def _item_of(self, number: int) -> int:
        return number if self._packs is None else int(self._pack_of_record[number])

    @cached_property
    def _pack_of_record(self) -> Numbers:
        assert self._packs is not None
        sizes = np.diff(self._packs.starts)
        packs = np.empty(len(self._corpus), np.int64)
        packs[self._packs.records] = np.repeat(np.arange(len(sizes)), sizes)
        return packs

    def _pack(self, members: list[int], capacity: int) -> list[BatchFeature]:
        """Loads a pack. Each record may use the room that the records after it do not need.

        One that was known to be bad or too long has none set aside, and gets no stand-in. It is
        still tried, so that it reaches the ledger and counts as a failure.
        """
        lengths, samples = self._record_lengths, []
        sizes = {number: int(lengths[number]) for number in members}
        rows = set(map(self._corpus.row_at, members))
        for number in members:
            others = [size for other, size in sizes.items() if size and other != number]
            room = self._room_beside(others, capacity)

            def fits(other: int, room: int = room) -> bool:
                return 0 < lengths[other] <= room and self._corpus.row_at(other) not in rows

            load = partial(self._load, room=room)
            if lengths[number]:
                found = self._load_guarded(number, load, fits, is_optional=True)
            else:
                found = self._load_alone(number, load)
            sizes[number] = 0
            if found is not None:
                samples.append(found[1])
                sizes[number] = self._length(found[1])
                rows.add(self._corpus.row_at(found[0]))
        if not samples:
            raise self._guard.give_up(f"record {members[0]} failed, and no other that fits loads")
        return samples

    def _room_beside(self, others: list[int], capacity: int) -> int:
        if not self._is_padded:
            return capacity - sum(others)
        width = capacity // (len(others) + 1)
        return width if max(others, default=0) <= width else 0

    def _require_one_length(self, room: int | None) -> None:
        if not self._record_lengths.any():
            self._load_alone(0, partial(self._load, room=room))  # for its cause
            raise self._guard.give_up("no record of the dataset can be used")


def _with_defaults(keywords: dict[str, Any], pack_to: int | None) -> dict[str, Any]:
    if not keywords.get("add_generation_prompt"):
        return {"labels": "assistant", "max_tokens": pack_to, **keywords}
    if pack_to is not None:
        raise RequestError("prompts for generation cannot be packed; leave out pack_to")
    return {"labels": None, **keywords}


def _require_usable(processor: object, keywords: dict[str, Any]) -> None:
    """Tells of a wrong keyword now, and not from a worker."""
    with suppress(MediaError):
        prepare_inputs(processor, PLAIN_CONVERSATION, **keywords)


def _opened(records: Any, root: Folder | None, convert: Convert | None, seed: int) -> Corpus:
    if names_files(records):
        return corpus_of(sources_of(records, root), convert, seed)
    if not is_map_style(records) or hasattr(records, "keys"):
        raise RequestError(
            f"records must be files, a mix or a sequence, not {type(records).__name__}; "
            "for a stream, use safe_map"
        )
    rows = TableRows(records) if TableRows.suits(records) else records
    return Corpus([Segment(new_name(records), rows, RowReader(named_root(root), convert))])
