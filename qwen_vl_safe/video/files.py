"""A video file, read through any backend: plan, read, and plan again around what proves lost."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from qwen_vl_safe.elements import Request
from qwen_vl_safe.errors import MediaError
from qwen_vl_safe.geometry import Size
from qwen_vl_safe.job import Job
from qwen_vl_safe.orientation import Pixels
from qwen_vl_safe.repairs import Repair
from qwen_vl_safe.sources.resolve import describe
from qwen_vl_safe.video import sampling
from qwen_vl_safe.video.backends.protocol import CannotReadError, Reader
from qwen_vl_safe.video.chain import Route, with_reader
from qwen_vl_safe.video.clip import Canvas, Clip, Shape, video_target
from qwen_vl_safe.video.sampling import Selection
from qwen_vl_safe.video.timeline import Timeline

Planner = Callable[[Timeline], Selection]
CanvasMaker = Callable[[int, Size], Canvas]  # from the number of frames and the source's size


class _Reading(NamedTuple):
    canvas: Canvas
    selection: Selection
    timeline: Timeline


def load_file(request: Request, job: Job) -> tuple[Clip, list[Repair]]:
    def canvas(frames: int, source: Size) -> Canvas:
        size = video_target(request.element, source, frames, job)
        return Canvas(frames, size, job.options.dtype, job)

    return _load(request.source, job, _evenly(request, job), canvas)


def load_at_source_size(request: Request, job: Job) -> tuple[Clip, list[Repair]]:
    return _load(request.source, job, _evenly(request, job), _unscaled(job))


def load_at_times(
    source: Any, times: Sequence[float], tolerance_s: float | None, job: Job
) -> tuple[Clip, list[Repair]]:
    def plan(timeline: Timeline) -> Selection:
        return sampling.sample_at(timeline, times, tolerance_s, job.options)

    return _load(source, job, plan, _unscaled(job))


def measure_file(
    request: Request, job: Job, decode_all: bool = False
) -> tuple[Shape, list[Repair]]:
    """What ``load_file`` would give. With ``decode_all``, damage anywhere in it is found too."""

    def measure(reader: Reader) -> tuple[Shape, list[sampling.Note]]:
        timeline = _inspect(reader, every_frame if decode_all else lambda _: ())
        selection = _evenly(request, job)(timeline)
        frames = len(selection.indices)
        size = video_target(request.element, reader.size, frames, job)
        notes = list(selection.notes)
        if decode_all and timeline.lost.any() and not notes:
            detail = f"{timeline.lost.sum()} frames are damaged, and are replaced if sampled"
            notes.append(("frames_replaced", detail, float(timeline.lost.mean())))
        return Shape(frames, size, timeline.duration), notes

    (shape, notes), route = with_reader(request.source, job, measure)
    return shape, _repairs(request.source, notes, route)


def inspect_file(source: Any, job: Job, choose: Callable[[Timeline], Iterable[int]]) -> Timeline:
    """The timeline, with whatever damage decoding the chosen frames brings to light."""
    return with_reader(source, job, lambda reader: _inspect(reader, choose))[0]


def every_frame(timeline: Timeline) -> range:
    return range(len(timeline))


def _inspect(reader: Reader, choose: Callable[[Timeline], Iterable[int]]) -> Timeline:
    reader.settle()
    lost = reader.timeline.lost
    if indices := sorted({index for index in choose(reader.timeline) if not lost[index]}):
        reader.read(indices, lambda *_: None)
    return reader.timeline


def _evenly(request: Request, job: Job) -> Planner:
    return lambda timeline: sampling.sample_evenly(
        timeline, request.element, job.rules, job.options
    )


def _unscaled(job: Job) -> CanvasMaker:
    return lambda frames, size: Canvas(frames, size, "uint8", job)


def _load(source: Any, job: Job, plan: Planner, canvas: CanvasMaker) -> tuple[Clip, list[Repair]]:
    (filled, selection, timeline), route = with_reader(
        source, job, lambda reader: _read(reader, plan, canvas)
    )
    metadata = {
        "fps": timeline.fps,
        "frames_indices": selection.indices,
        "total_num_frames": selection.total,
        "video_backend": route.backend,
    }
    seconds = timeline.seconds[selection.indices].tolist()
    clip = Clip(
        filled.tensor(),
        metadata,
        selection.sample_fps,
        seconds,
        not timeline.is_variable_rate,
        selection.replaced_slots,
    )
    return clip, _repairs(source, selection.notes, route)


def _repairs(source: Any, notes: Sequence[sampling.Note], route: Route) -> list[Repair]:
    if route.passed_over:
        notes = [("backend_fallback", f"read by {route.backend}. {route.passed_over}", 0.0), *notes]
    return [Repair(kind, describe(source), detail, lost) for kind, detail, lost in notes]


def _read(reader: Reader, plan: Planner, make_canvas: CanvasMaker) -> _Reading:
    output: _Output | None = None
    while True:
        selection = _plan_on_final_count(reader, plan)
        timeline = reader.timeline
        if output is None or not output.suits(timeline, selection):
            output = _Output(reader, len(selection.indices), make_canvas)
        needed = output.assign(selection.indices)
        if not needed and output.canvas is not None:
            return _Reading(output.canvas, selection, timeline)
        reader.read(needed, output.deliver)
        learned = reader.timeline.numbering != timeline.numbering or (
            reader.timeline.lost.sum() > timeline.lost.sum()
        )
        if not learned and output.assign(selection.indices):
            raise CannotReadError("it did not return the frames that were asked for")


def _plan_on_final_count(reader: Reader, plan: Planner) -> Selection:
    """A refusal must not rest on a count that decoding could still correct."""
    try:
        return plan(reader.timeline)
    except MediaError:
        reader.settle()
        return plan(reader.timeline)


class _Output:
    """Knows which frame each slot holds. The canvas waits for a frame to tell its orientation."""

    def __init__(self, reader: Reader, frames: int, make_canvas: CanvasMaker) -> None:
        self.canvas: Canvas | None = None
        self._reader, self._make_canvas = reader, make_canvas
        self._numbering = reader.timeline.numbering
        self._held = [-1] * frames
        self._slots: dict[int, list[int]] = {}
        self._lock = threading.Lock()

    def suits(self, timeline: Timeline, selection: Selection) -> bool:
        return timeline.numbering == self._numbering and len(selection.indices) == len(self._held)

    def assign(self, indices: list[int]) -> list[int]:
        """Set the frame for each slot, and return the frames that are still to be read."""
        self._slots = {}
        for slot, index in enumerate(indices):
            if self._held[slot] != index:
                self._slots.setdefault(index, []).append(slot)
        return sorted(self._slots)

    def deliver(self, index: int, pixels: Pixels) -> None:
        with self._lock:
            if self.canvas is None:
                self.canvas = self._make_canvas(len(self._held), self._reader.size)
        self.canvas.paint(self._slots[index], pixels)
        for slot in self._slots[index]:
            self._held[slot] = index
