"""Loads the items of one call: deadlines, threads, unreadable items and the report of repairs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from PIL import Image

from qwen_vl_safe import elements, scope
from qwen_vl_safe.deadline import Deadline
from qwen_vl_safe.elements import Kind, Place, Request
from qwen_vl_safe.errors import MediaError, RequestError, cause_of, naming
from qwen_vl_safe.geometry import Rules
from qwen_vl_safe.images.load import load_image, measure_image
from qwen_vl_safe.job import Job
from qwen_vl_safe.options import Options
from qwen_vl_safe.placeholders import placeholder
from qwen_vl_safe.repairs import Repair
from qwen_vl_safe.scope import OnRepair, OpenItem
from qwen_vl_safe.sources.resolve import describe, unwrap
from qwen_vl_safe.threads import map_in_threads, thread_budget
from qwen_vl_safe.video import custom_reader, files, frame_list
from qwen_vl_safe.video.clip import Clip, Shape, warn_of_overrun

_Value = TypeVar("_Value")
_logger = logging.getLogger("qwen_vl_safe")


class Item(NamedTuple):
    kind: Kind
    part: Any
    place: Place | None = None

    @property
    def source(self) -> str:
        return describe(elements.source_in(self.part, self.kind))


@dataclass(frozen=True)
class Loaded(Generic[_Value]):
    item: Item
    value: _Value | None  # None if the item was dropped
    repairs: list[Repair]


Work = Callable[[Item, Job], tuple[_Value, list[Repair]]]
StandIn = Callable[[Item, Job], _Value]


def items_in(conversations: Any) -> list[Item]:
    parts = elements.vision_parts(conversations)
    return [Item(elements.kind_of(part) or "image", part, place) for place, part in parts]


def neutral(item: Item, job: Job) -> Image.Image | Clip:
    return placeholder(item.part, item.kind, job)


@dataclass(frozen=True)
class Loader:
    options: Options
    rules: Rules
    factor: int
    backends: tuple[str, ...]
    on_repair: OnRepair | None = None
    reader: custom_reader.CustomReader | None = None
    fetch_frame: Callable[..., Image.Image] | None = None

    def refuse_dropping(self) -> None:
        if self.options.on_unreadable == "drop" and scope.current().item is None:
            raise RequestError(
                'on_unreadable="drop" has to change the conversation, which only load_vision and '
                'prepare_inputs can do; use one of them, or "placeholder"'
            )

    def load(self, item: Item, job: Job) -> tuple[Image.Image | Clip, list[Repair]]:
        request = elements.parse(item.part, item.kind)
        if item.kind == "image":
            return load_image(request, job)
        clip, repairs = self._load_video(request, job)
        warn_of_overrun(request.element, clip, item.source, job)
        return clip, repairs

    def measure(
        self, item: Item, job: Job, every_header: bool = False
    ) -> tuple[Shape, list[Repair]]:
        """What ``load`` would give, from headers and packet lists. An image has 0 frames."""
        request = elements.parse(item.part, item.kind)
        if item.kind == "image":
            return Shape(0, measure_image(request, job), 0.0), []
        if (frames := elements.frames_in(unwrap(request.source))) is not None:
            return frame_list.measure_frame_list(frames, request.element, job, every_header)
        return files.measure_file(request, job)

    def _load_video(self, request: Request, job: Job) -> tuple[Clip, list[Repair]]:
        frames = elements.frames_in(unwrap(request.source))
        if frames is None:
            if self.reader is None:
                return files.load_file(request, job)
            return custom_reader.load_with(self.reader, request, job), []
        if (fetch_frame := self.fetch_frame) is None:
            return frame_list.load_frame_list(frames, request.element, job)
        media_keys = ("type", "video", "image")
        settings = {key: value for key, value in request.element.items() if key not in media_keys}
        return frame_list.load_frame_list(
            frames,
            request.element,
            job,
            lambda frame, patch_size: fetch_frame({"image": frame, **settings}, patch_size),
        )

    def run(
        self,
        items: Sequence[Item],
        work: Work[_Value],
        stand_in: StandIn[_Value] | None = None,
        concurrently: bool = True,
    ) -> list[Loaded[_Value]]:
        """Do ``work`` on each item. Without a ``stand_in``, an unreadable one always raises."""
        if (outer := scope.current().item) is not None:
            return [self._nested(item, work, outer) for item in items]
        threads = thread_budget(self.options.threads)
        loaded: dict[int, Loaded[_Value]] = {}
        for kind in ("image", "video"):
            numbers = [number for number, item in enumerate(items) if item.kind == kind]
            # Side by side only what fills the threads; a lone video uses them all by itself.
            fills = kind == "image" or len(numbers) >= threads
            workers = (
                min(threads, len(numbers)) if concurrently and fills and self.reader is None else 1
            )
            share = threads // max(1, workers)

            def one(number: int, share: int = share) -> Loaded[_Value]:
                return self._outermost(items[number], work, stand_in, share)

            loaded.update(zip(numbers, map_in_threads(one, numbers, workers), strict=True))
        results = [loaded[number] for number in range(len(items))]
        for result in results:
            self._report(result)
        return results

    def run_one(
        self, item: Item, work: Work[_Value], stand_in: StandIn[_Value] | None = None
    ) -> _Value:
        value = self.run([item], work, stand_in)[0].value
        assert value is not None  # callers refuse dropping, or give no stand-in
        return value

    def job(self, threads: int) -> Job:
        deadline = Deadline(self.options.timeout_s)
        return Job(self.options, self.rules, self.factor, threads, deadline, self.backends)

    def _outermost(
        self, item: Item, work: Work[_Value], stand_in: StandIn[_Value] | None, threads: int
    ) -> Loaded[_Value]:
        job, source = self.job(threads), item.source
        nested: list[Repair] = []
        try:
            with (
                naming(source, str(item.place or "")),
                scope.loading(OpenItem(job, nested, self.on_repair)),
            ):
                value, repairs = work(item, job)
        except MediaError as error:
            if stand_in is None or self.options.on_unreadable == "raise":
                raise
            cause = f"{type(error).__name__}: {cause_of(error)}"
            if self.options.on_unreadable == "drop":
                return Loaded(item, None, [Repair("dropped", source, cause, 1.0)])
            return Loaded(item, stand_in(item, job), [Repair("placeholder", source, cause, 1.0)])
        # A wrapper may have swapped the source for its bytes, which have no name.
        named = [replace(r, source=source) if r.source.startswith("<") else r for r in nested]
        return Loaded(item, value, named + repairs)

    def _nested(self, item: Item, work: Work[_Value], outer: OpenItem) -> Loaded[_Value]:
        job = replace(self.job(outer.job.threads), deadline=outer.job.deadline)
        value, repairs = work(item, job)
        outer.repairs.extend(repairs)
        if self.on_repair is not None and self.on_repair is not outer.on_repair:
            for repair in repairs:
                self.on_repair(repair)
        return Loaded(item, value, repairs)

    def _report(self, loaded: Loaded[Any]) -> None:
        if not loaded.repairs:
            return
        shown, more = loaded.repairs[:3], len(loaded.repairs) - 3
        summary = "; ".join(f"{repair.kind}: {repair.detail}" for repair in shown)
        _logger.warning(
            "repaired %s%s: %s%s",
            loaded.item.source,
            f" ({loaded.item.place})" if loaded.item.place else "",
            " ".join(summary.split()),
            f"; and {more} more" if more > 0 else "",
        )
        for repair in loaded.repairs:
            for listener in (*scope.current().listeners, self.on_repair):
                if listener is not None:
                    listener(repair)
