"""Loads the items of one call: parse, pick the handler, load, report."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from qwen_vl_safe._ledger import run_ledger
from qwen_vl_safe._ledger.ledger import Fault
from qwen_vl_safe._loader import nesting, returned
from qwen_vl_safe._loader.cache.lookup import (
    CachedFrameList,
    CachedImage,
    CachedSound,
    CachedVideoFile,
)
from qwen_vl_safe._loader.equal_parts import copy_of_result, first_equals
from qwen_vl_safe._loader.handlers import (
    AudioHandler,
    DecodedVideoHandler,
    Handler,
    Item,
    Loaded,
    Media,
    shape_of,
)
from qwen_vl_safe._loader.nesting import Heard, OpenItem
from qwen_vl_safe._loader.patched import ReplacedFetcher, ReplacedReader, Replacements
from qwen_vl_safe._request.geometry import Rules, Shape
from qwen_vl_safe._request.job import Job, Rendering
from qwen_vl_safe._request.kinds import KINDS
from qwen_vl_safe._request.parts import kind_of, source_in
from qwen_vl_safe._request.requests import (
    AudioRequest,
    DecodedVideoRequest,
    FrameListRequest,
    ImageRequest,
    Request,
    blank_request,
    parse,
    parse_audio,
)
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._runtime.logs import is_news
from qwen_vl_safe._runtime.signals import keeping_interrupts
from qwen_vl_safe._runtime.tensors import import_torch
from qwen_vl_safe._runtime.threads import map_in_threads, thread_budget
from qwen_vl_safe._sources.resolve import downloading_ahead, whole_up_to
from qwen_vl_safe._video.clip import Clip
from qwen_vl_safe._video.folders import folder_request
from qwen_vl_safe.errors import (
    MediaError,
    RequestError,
    cause_of,
    name_source,
    naming,
    safe_line,
    source_of,
)
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import OnRepair, Repair

_Value = TypeVar("_Value")
_REPAIRS_LOGGED = 3
_logger = logging.getLogger("qwen_vl_safe")


@dataclass(frozen=True)
class Loader:
    """One call's settings.

    A call is nested if a framework's wrapper makes it while an item of another call is loading.
    It then hands its repairs to that item, which reports them.
    """

    options: Options
    rules: Rules
    factor: int
    backends: tuple[str, ...]
    on_repair: OnRepair | None = None
    replaced: Replacements = field(default_factory=Replacements)
    can_drop: bool = True  # whether the caller can take a part out of the conversation
    rendering: Rendering | None = None  # None: as the outer call has it, or else the usual
    sample_rate: int = 16000  # of sound
    most_samples: int | None = None  # of a sound; the rest is cut off and reported

    def load(self, items: Sequence[Item]) -> list[Loaded[Media]]:
        equal_to = first_equals(items) if self._shares_loads() else {}
        distinct = [item for position, item in enumerate(items) if position not in equal_to]
        with keeping_interrupts():
            with self._downloading_ahead(distinct):
                firsts = iter(self._each(distinct, self._load))
            results: list[Loaded[Media]] = []
            for position, item in enumerate(items):
                if position in equal_to:
                    results.append(self._load_again(item, results[equal_to[position]]))
                else:
                    results.append(next(firsts))
            for result in results:
                if isinstance(result.value, Clip) and os.environ.get(nesting.FRAMEWORKS_VARIABLE):
                    returned.remember(result.value, result.item.source)
                self._report(result)
            return results

    def measure(self, items: Sequence[Item], report: bool = True) -> list[Loaded[Shape]]:
        """What ``load`` would give, from headers and packet lists."""
        results = self._each(items, self._measure)
        for result in results if report else ():
            self._report(result)
        return results

    def _shares_loads(self) -> bool:
        """A framework's own function may give another result each time."""
        is_ours = self.replaced.allow_threads and self.replaced.fetch_image is None
        return self.options.reuse_bytes > 0 and is_ours and not self.rules.has_functions

    def _load_again(self, item: Item, first: Loaded[Media]) -> Loaded[Media]:
        media = copy_of_result(first)
        if media is None:
            return self._load(item, self.job(self._threads()))
        self._note([])
        return Loaded(item, media, [])

    def _load(self, item: Item, job: Job) -> Loaded[Media]:
        media: Media | None
        try:
            # Even os.path.isdir would swallow the TimeoutError of a program's alarm.
            with keeping_interrupts(), self._loading(item, job) as repairs:
                media, made = self.handler_for(item).load(job)
                repairs += made
        except MediaError as error:
            if not self.goes_on_without_it():
                self._note_refusal(item, error)
                raise
            media, repairs = self._placeholder_for(item, job, error)
        self._note(repairs)
        return Loaded(item, media, repairs)

    def _measure(self, item: Item, job: Job) -> Loaded[Shape]:
        try:
            with keeping_interrupts(), self._loading(item, job):
                shape, _ = self.handler_for(item).measure(job, "least")
        except MediaError as error:
            if not self.goes_on_without_it():
                raise
            media, repairs = self._placeholder_for(item, job, error)
            return Loaded(item, None if media is None else shape_of(media), repairs)
        return Loaded(item, shape, [])

    @contextmanager
    def single(self, item: Item, job: Job | None = None) -> Iterator[tuple[Job, list[Repair]]]:
        """Opens one item for a caller that reads it itself, and adds its repairs to the list.

        Errors are named and always raised. Pass the ``job`` of an earlier use to go on with the
        same item, which gets ``timeout_s`` anew. Enter ``keeping_interrupts`` first: a generator
        cannot do that safely.
        """
        first_use = job is None
        if job is None:
            job = self.job(self._threads())
        else:
            job.deadline.end_with(self._deadline())
        try:
            with self._loading(item, job) as repairs:
                yield job, repairs
        except MediaError as error:
            self._note_refusal(item, error)
            raise
        self._note(repairs, first_use)
        self._report(Loaded(item, None, repairs))

    def handler_for(self, item: Item) -> Handler:
        if item.kind == "audio":
            request = parse_audio(item.part)
            picture = None if request.picture is None else self._handler(request.picture)
            return CachedSound(request, self.sample_rate, picture, self.most_samples)
        if (fetch := self.replaced.fetchers.get(item.kind)) is not None:
            return ReplacedFetcher(fetch, item, self._handler(blank_request({}, item.kind)))
        return self._handler(parse(item.part, item.kind))

    def _handler(self, request: Request) -> Handler:
        if isinstance(request, ImageRequest):
            return CachedImage(request)
        if isinstance(request, DecodedVideoRequest):
            return DecodedVideoHandler(request)
        if isinstance(request, FrameListRequest):
            return CachedFrameList(request, self.replaced.frame_fetcher(request))
        if self.replaced.reader is not None:
            return ReplacedReader(request, self.replaced.reader)
        if (listed := folder_request(request, self.rules, self.options)) is not None:
            return self._handler(listed)
        return CachedVideoFile(request)

    def job(self, threads: int) -> Job:
        outer = nesting.open_item()
        rendering = Rendering() if outer is None else outer.job.rendering
        return Job(
            *(self.options, self.rules, self.factor, threads, self._deadline(), self.backends),
            is_under_run=bool(os.environ.get(nesting.FRAMEWORKS_VARIABLE)),
            rendering=self.rendering or rendering,
        )

    def _deadline(self) -> Deadline:
        deadline, outer = Deadline(self.options.timeout_s), nesting.open_item()
        return deadline if outer is None else deadline.within(outer.job.deadline)

    def _threads(self) -> int:
        outer = nesting.open_item()
        if outer is not None and self.options.threads in (None, outer.job.options.threads):
            return outer.job.threads
        return thread_budget(self.options.threads)

    def _downloading_ahead(self, items: Sequence[Item]) -> AbstractContextManager[None]:
        if len(items) < 2 or not self.replaced.allow_threads:
            return nullcontext()  # a replacement fetches its sources in its own way
        sources = [
            (source_in(item.part, kind), facts.is_seekable, whole_up_to(item.part))
            for kind, facts in KINDS.items()
            for item in items
            if item.kind == kind and kind_of(item.part) in (kind, None)  # not a video's sound
        ]
        return downloading_ahead(sources, self.options, self.rules.max_num_workers_fetch_video)

    def _each(
        self, items: Sequence[Item], one: Callable[[Item, Job], Loaded[_Value]]
    ) -> list[Loaded[_Value]]:
        """Shares the threads out among the items."""
        if self.options.on_unreadable == "drop" and not self.can_drop and not nesting.open_item():
            raise RequestError(
                'on_unreadable="drop" has to change the conversation, which only load_vision and '
                'prepare_inputs can do; use one of them, or "placeholder"'
            )
        if any(item.kind != "image" for item in items):
            import_torch()
        threads = self._threads()
        by_position: dict[int, Loaded[_Value]] = {}
        for kind, facts in KINDS.items():
            positions = [position for position, item in enumerate(items) if item.kind == kind]
            # One video can use all the threads, so videos share them only if they fill them.
            side_by_side = not facts.is_seekable or len(positions) >= threads
            workers = 1
            if positions and side_by_side and self.replaced.allow_threads:
                workers = min(threads, len(positions))

            def at(position: int, share: int = threads // workers) -> Loaded[_Value]:
                return one(items[position], self.job(share))

            by_position.update(zip(positions, map_in_threads(at, positions, workers), strict=True))
        return [by_position[position] for position in range(len(items))]

    @contextmanager
    def _loading(self, item: Item, job: Job) -> Iterator[list[Repair]]:
        outer = nesting.open_item()
        opened = OpenItem(job, (*(outer.will_hear if outer else ()), self.on_repair))
        repairs: list[Repair] = []
        nesting.note_media()
        try:
            with nesting.loading(opened):
                yield repairs
        except MediaError:
            if outer is not None:
                raise  # for the outer call to name, which knows the source as it was given
            with naming(item.source, str(item.place or "")):
                raise
        # A wrapper may have swapped the source for its bytes, which have no name.
        repairs[:0] = [
            replace(repair, source=item.source) if repair.source.startswith("<") else repair
            for repair in opened.repairs
        ]

    def goes_on_without_it(self) -> bool:
        """Whether this call is the one to put something in an unreadable item's place."""
        outer = nesting.open_item()
        if outer is not None and self.options == outer.job.options:
            return False  # they are the outer call's options, and it will apply them itself
        if self.options.on_unreadable == "drop":
            return self.can_drop
        return self.options.on_unreadable == "placeholder"

    def unreadable_repair(self, item: Item, error: MediaError) -> Repair:
        """The record of an unreadable item that was dropped or replaced."""
        cause = f"{type(error).__name__}: {cause_of(error)}"
        nesting.spare(name_source(error, item.source, str(item.place or "")))
        if self.options.on_unreadable == "drop":
            return Repair("dropped", item.source, cause, 1.0)
        return Repair("placeholder", item.source, cause, 1.0)

    def _placeholder_for(
        self, item: Item, job: Job, error: MediaError
    ) -> tuple[Media | None, list[Repair]]:
        if self.options.on_unreadable == "drop":
            return None, [self.unreadable_repair(item, error)]
        try:
            media = self._blank_handler(item).placeholder(job)
        except MediaError:  # the part's own sizes may be what was wrong with it
            media = self._blank_handler(item._replace(part={})).placeholder(job)
        return media, [self.unreadable_repair(item, error)]

    def _blank_handler(self, item: Item) -> Handler:
        if item.kind != "audio":
            return self._handler(blank_request(item.part, item.kind))
        if not item.part:
            return AudioHandler(AudioRequest(None), self.sample_rate)
        return self.handler_for(item)

    def _note(self, repairs: list[Repair], first_use: bool = True) -> None:
        if nesting.open_item() is not None or nesting.is_discarded(repairs):
            return
        if first_use:
            run_ledger.note_loaded()
        if repairs and nesting.open_record() is None:
            run_ledger.note_faults("repair", map(Fault.of_repair, repairs))

    def _note_refusal(self, item: Item, error: MediaError) -> None:
        if nesting.open_item() is not None:
            return
        source = source_of(error) or item.source
        fault = Fault.cleaned(type(error).__name__, source, cause_of(error), 1.0)
        record = nesting.open_record()
        if record is None:
            run_ledger.note_faults("refusal", [fault])
        else:
            record.refused.append(fault)
        nesting.mention_skipping(error)

    def _report(self, loaded: Loaded[Any]) -> None:
        if not loaded.repairs:
            return
        listeners = [] if self.on_repair is None else [self.on_repair]
        if (outer := nesting.open_item()) is not None:
            outer.repairs.extend(loaded.repairs)
            listeners = [each for each in listeners if each not in outer.will_hear]
        elif not nesting.is_discarded(loaded.repairs):
            _tell_of_repairs(loaded)
        for repair in loaded.repairs:
            for listener in listeners:
                listener(repair)


def _tell_of_repairs(loaded: Loaded[Any]) -> None:
    """Tells the helper that is loading a record, which knows its number; or else the log."""
    item = loaded.item
    shown, more = loaded.repairs[:_REPAIRS_LOGGED], len(loaded.repairs) - _REPAIRS_LOGGED
    summary = "; ".join(f"{repair.kind}: {repair.detail}" for repair in shown)
    summary = safe_line(" ".join(summary.split())) + (f"; and {more} more" if more > 0 else "")
    place = f" ({item.place})" if item.place else ""
    line = f"repaired {item.source}{place}: {summary}"
    if nesting.hear([Heard(each, _item_lost(each, loaded), line) for each in loaded.repairs]):
        return
    # A trainer may load one file many times in a step, at each place of a batch.
    if not os.environ.get(nesting.FRAMEWORKS_VARIABLE) or is_news(item.source, summary):
        _logger.warning("%s", line)


def _item_lost(repair: Repair, loaded: Loaded[Any]) -> float:
    is_of_a_frame = repair.kind == "truncated" and repair.source != loaded.item.source
    if is_of_a_frame and isinstance(loaded.value, Clip):
        cuts = (each.lost for each in loaded.repairs if each.kind == "truncated")
        return sum(cuts) / len(loaded.value.frames)
    return repair.lost
