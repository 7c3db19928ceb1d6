"""A video file, read through any backend: plan, read, and plan again around what proves lost."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._formats.display_matrix import stated_orientation
from qwen_vl_safe._image.pages import refuse_paged_tiff
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import video_target
from qwen_vl_safe._request.orientation import UPRIGHT, Pixels
from qwen_vl_safe._request.requests import VideoFileRequest
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe._sources.resolve import open_source, whole_up_to
from qwen_vl_safe._video.chain import Chain
from qwen_vl_safe._video.clip import Canvas, Clip, Timing
from qwen_vl_safe._video.metadata import VideoMetadata
from qwen_vl_safe._video.protocol import CannotReadError, Reader
from qwen_vl_safe._video.sampling import Planner, Selection, sample_file
from qwen_vl_safe._video.timeline import Note, Timeline
from qwen_vl_safe.errors import DecodeError, MediaError
from qwen_vl_safe.repairs import Repair

CanvasMaker = Callable[[int, Size], Canvas]  # from the number of frames and the source's size
Chooser = Callable[[Timeline], Iterable[int]]

_EMPTY = -1


class Reading(NamedTuple):
    canvas: Canvas
    selection: Selection
    timeline: Timeline
    source_size: Size


def read_planned(reader: Reader, plan: Planner, make_canvas: CanvasMaker, upright: bool) -> Reading:
    output: _Output | None = None
    while True:
        selection = _plan_on_final_count(reader, plan)
        timeline = reader.timeline
        if output is None or not output.suits(timeline, selection):
            output = _Output(reader, len(selection.indices), make_canvas, upright)
        if needed := output.assign(selection.indices):
            reader.read(needed, output.deliver)
        is_filled = not output.assign(selection.indices)
        if _tells_more(reader.timeline, timeline):
            continue
        if not is_filled or output.canvas is None:
            raise CannotReadError("it did not return the frames that were asked for")
        if reader.timeline is timeline:  # or else its times, or what it promised, have changed
            return Reading(output.canvas, selection, timeline, _size_of(reader, upright))


def _size_of(reader: Reader, upright: bool) -> Size:
    """The size of the frames that the caller gets. A reader's own are upright."""
    if upright or reader.orientation is None:
        return reader.size
    return reader.orientation.size(reader.size)


def _tells_more(now: Timeline, before: Timeline) -> bool:
    if now is before:
        return False
    return now.numbering != before.numbering or bool(now.lost.sum() > before.lost.sum())


def _plan_on_final_count(reader: Reader, plan: Planner) -> Selection:
    """Plans the read. Before it refuses, it makes sure of the count, which decoding may correct."""
    try:
        return plan(reader.timeline)
    except MediaError:
        reader.settle()
        return plan(reader.timeline)


class _Output:
    """Knows which frame each slot holds. The canvas waits for a frame to tell its orientation."""

    def __init__(
        self, reader: Reader, frames: int, make_canvas: CanvasMaker, upright: bool
    ) -> None:
        self.canvas: Canvas | None = None
        self._reader, self._make_canvas, self._upright = reader, make_canvas, upright
        self._numbering = reader.timeline.numbering
        self._frame_in_slot = [_EMPTY] * frames
        self._slots_of_frame: dict[int, list[int]] = {}
        self._lock = threading.Lock()

    def suits(self, timeline: Timeline, selection: Selection) -> bool:
        same_length = len(selection.indices) == len(self._frame_in_slot)
        return same_length and timeline.numbering == self._numbering

    def assign(self, indices: list[int]) -> list[int]:
        """Set the frame for each slot, and return the frames that are still to be read."""
        self._slots_of_frame = {}
        for slot, index in enumerate(indices):
            if self._frame_in_slot[slot] != index:
                self._slots_of_frame.setdefault(index, []).append(slot)
        return sorted(self._slots_of_frame)

    def deliver(self, index: int, pixels: Pixels) -> None:
        if not self._upright:
            pixels = (self._reader.orientation or UPRIGHT).undo(pixels)
        with self._lock:
            if self.canvas is None:
                size = _size_of(self._reader, self._upright)
                self.canvas = self._make_canvas(len(self._frame_in_slot), size)
        self.canvas.take(self._slots_of_frame[index], pixels)
        for slot in self._slots_of_frame[index]:
            self._frame_in_slot[slot] = index


def load_file(request: VideoFileRequest, job: Job) -> tuple[Clip, list[Repair]]:
    def make_canvas(frames: int, source: Size) -> Canvas:
        size = video_target(request.sizing, source, frames, job)
        return Canvas(frames, size, job.options.dtype, job)

    with VideoFile(request.source, job, whole_up_to(request.element)) as video:
        return video.load(_evenly(request, job), make_canvas)


def load_at_source_size(request: VideoFileRequest, job: Job) -> tuple[Clip, list[Repair]]:
    with VideoFile(request.source, job, whole_up_to(request.element)) as video:
        return video.load(_evenly(request, job))


def measure_file(
    request: VideoFileRequest, job: Job, decode_all: bool = False
) -> tuple[Shape, list[Repair]]:
    """What ``load_file`` would give. With ``decode_all``, damage anywhere in it is found too."""
    with VideoFile(request.source, job) as video:
        if decode_all:
            video.inspect(every_frame)
        source_size = video.stated_size()
        timeline = video.timeline()
        selection = _evenly(request, job)(timeline)
        frames, notes = len(selection.indices), list(selection.notes)
        size = video_target(request.sizing, source_size, frames, job)
        if decode_all and timeline.lost.any() and not notes:
            detail = f"{timeline.lost.sum()} frames are damaged, and are replaced if sampled"
            notes.append(Note("frames_replaced", detail, float(timeline.lost.mean())))
        return video.timing(selection, timeline).shape(size, source_size), video.repairs(notes)


def every_frame(timeline: Timeline) -> range:
    return range(len(timeline))


def no_frames(timeline: Timeline) -> range:
    return range(0)


def _evenly(request: VideoFileRequest, job: Job) -> Planner:
    return partial(sample_file, request=request, rules=job.rules, options=job.options)


class VideoFile:
    """A source that is opened and indexed once, however often it is read."""

    def __init__(self, source: Any, job: Job, whole_up_to: int = 0) -> None:
        self._source = source
        self._job, self._upright = job, job.rendering.upright
        self.blob = open_source(source, job.options, job.deadline, True, whole_up_to)
        self._fallbacks_reported = 0
        try:
            self._chain = Chain(self.blob, job)
            sniffing.refuse_non_media(self.blob)
            refuse_paged_tiff(self.blob, job.deadline)
        except BaseException:
            self.blob.close()
            raise

    @property
    def name(self) -> str:
        return describe(self._source)

    def load(
        self, plan: Planner, make_canvas: CanvasMaker | None = None
    ) -> tuple[Clip, list[Repair]]:
        """The frames that ``plan`` selects. Without ``make_canvas``, as uint8 at source size."""
        try:
            canvas, selection, timeline, source_size = self._chain.run(
                lambda reader: read_planned(
                    reader, plan, make_canvas or self._unscaled, self._upright
                )
            )
        except DecodeError:
            self.blob.check_unchanged()  # which would be the real cause
            raise
        self.blob.check_unchanged()
        timing = self.timing(selection, timeline)
        clip = timing.clip(canvas.tensor(), source_size, selection.replaced_slots)
        return clip, self.repairs(selection.notes)

    def timing(self, selection: Selection, timeline: Timeline) -> Timing:
        indices, seconds = selection.indices, list(map(timeline.seconds.item, selection.indices))
        if selection.labels is not None:
            indices, seconds = selection.labels, [i / timeline.fps for i in selection.labels]
        metadata = VideoMetadata(
            fps=timeline.fps,
            frames_indices=indices,
            total_num_frames=selection.total,
            video_backend=self._chain.backend,
        )
        evenly_timed = selection.labels is not None or not timeline.is_variable_rate
        return Timing(metadata, selection.sample_fps, seconds, evenly_timed)

    def inspect(self, choose: Chooser) -> tuple[Timeline, Size]:
        """The final timeline, with any damage that decoding the chosen frames shows; and the size.

        The size is upright only once some frame has been decoded.
        """

        def look(reader: Reader) -> tuple[Timeline, Size]:
            reader.settle()
            lost = reader.timeline.lost
            if indices := sorted({index for index in choose(reader.timeline) if not lost[index]}):
                reader.read(indices, lambda index, pixels: None)
            return reader.timeline, _size_of(reader, self._upright)

        return self._chain.run(look)

    def timeline(self) -> Timeline:
        """With the final number of frames, and the damage that is known so far."""

        def look(reader: Reader) -> Timeline:
            reader.settle()
            return reader.timeline

        return self._chain.run(look)

    def stated_size(self) -> Size:
        """As ``frame_size``, but it decodes nothing where the header tells which way is up."""

        def look(reader: Reader) -> Size | None:
            reader.settle()
            if reader.orientation is not None or not self._upright:
                return _size_of(reader, self._upright)
            stated = stated_orientation(self.blob, self._job.deadline)
            return None if stated is None else stated.size(reader.size)

        return self._chain.run(look) or self.frame_size()

    def frame_size(self) -> Size:
        """Only a decoded frame tells which way is up, so this decodes one if none has been."""

        def look(reader: Reader) -> Size:
            reader.settle()
            untried = 0  # a frame may prove damaged, and then tells nothing
            while self._upright and reader.orientation is None:
                intact = untried + np.flatnonzero(~reader.timeline.lost[untried:])
                if not len(intact):
                    break
                reader.read([int(intact[0])], lambda index, pixels: None)
                untried = int(intact[0]) + 1
            return _size_of(reader, self._upright)

        return self._chain.run(look)

    def repairs(self, notes: Sequence[Note]) -> list[Repair]:
        """The notes with this file's name, after any fallback that has not been reported yet."""
        passed_over = self._chain.passed_over
        if len(passed_over) > self._fallbacks_reported:
            self._fallbacks_reported = len(passed_over)
            detail = f"read by {self._chain.backend}. {'; '.join(passed_over)}"
            notes = [Note("backend_fallback", detail), *notes]
        return [Repair(note.kind, self.name, note.detail, note.lost) for note in notes]

    def close(self) -> None:
        with self.blob:
            self._chain.close()

    def __enter__(self) -> VideoFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unscaled(self, frames: int, size: Size) -> Canvas:
        return Canvas(frames, size, "uint8", self._job)
