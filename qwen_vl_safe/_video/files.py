"""A video file, read through any backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.requests import VideoFileRequest
from qwen_vl_safe._request.targets import video_target, warn_of_overrun
from qwen_vl_safe._sources import identify
from qwen_vl_safe._sources.describe import describe
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video.backends.protocol import Reader
from qwen_vl_safe._video.chain import Chain
from qwen_vl_safe._video.clip import Canvas, Clip
from qwen_vl_safe._video.damage import Note
from qwen_vl_safe._video.mean_rate import planned_by_time
from qwen_vl_safe._video.metadata import VideoMetadata
from qwen_vl_safe._video.reading import CanvasMaker, Planner, read_planned
from qwen_vl_safe._video.sampling import sample_evenly
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.errors import DecodeError
from qwen_vl_safe.repairs import Repair

Chooser = Callable[[Timeline], Iterable[int]]


def load_file(request: VideoFileRequest, job: Job) -> tuple[Clip, list[Repair]]:
    def make_canvas(frames: int, source: Size) -> Canvas:
        size = video_target(request.sizing, source, frames, job)
        return Canvas(frames, size, job.options.dtype, job)

    with VideoFile(request.source, job) as video:
        clip, repairs = video.load(_evenly(request, job), make_canvas)
    warn_of_overrun(request.sizing, clip.size, len(clip.frames), video.name, job)
    return clip, repairs


def load_at_source_size(request: VideoFileRequest, job: Job) -> tuple[Clip, list[Repair]]:
    with VideoFile(request.source, job) as video:
        return video.load(_evenly(request, job))


def measure_file(
    request: VideoFileRequest, job: Job, decode_all: bool = False
) -> tuple[Shape, list[Repair]]:
    """What ``load_file`` would give. With ``decode_all``, damage anywhere in it is found too."""
    with VideoFile(request.source, job) as video:
        timeline, source_size = video.inspect(every_frame if decode_all else no_frames)
        selection = _evenly(request, job)(timeline)
        frames, notes = len(selection.indices), list(selection.notes)
        size = video_target(request.sizing, source_size, frames, job)
        if decode_all and timeline.lost.any() and not notes:
            detail = f"{timeline.lost.sum()} frames are damaged, and are replaced if sampled"
            notes.append(Note("frames_replaced", detail, float(timeline.lost.mean())))
        return Shape(size, frames, timeline.duration), video.repairs(notes)


def every_frame(timeline: Timeline) -> range:
    return range(len(timeline))


def no_frames(timeline: Timeline) -> range:
    return range(0)


def _evenly(request: VideoFileRequest, job: Job) -> Planner:
    plan = partial(sample_evenly, request=request, rules=job.rules, options=job.options)
    return partial(planned_by_time, plan) if job.options.sample_by == "time" else plan


class VideoFile:
    """A source that is opened and indexed once, however often it is read."""

    def __init__(self, source: Any, job: Job) -> None:
        self._source = source
        self._job, self._upright = job, job.rendering.upright
        self.blob = open_source(source, job.options, job.deadline, is_video=True)
        self._chain = Chain(self.blob, job)
        self._fallbacks_reported = 0
        try:
            identify.refuse_non_media(self.blob)
        except BaseException:
            self.close()
            raise

    @property
    def name(self) -> str:
        return describe(self._source)

    def load(
        self, plan: Planner, make_canvas: CanvasMaker | None = None
    ) -> tuple[Clip, list[Repair]]:
        """The frames that ``plan`` selects. Without ``make_canvas``, as uint8 at source size."""
        try:
            canvas, selection, timeline = self._chain.run(
                lambda reader: read_planned(
                    reader, plan, make_canvas or self._unscaled, self._upright
                )
            )
        except DecodeError:
            self.blob.check_unchanged()  # which would be the real cause
            raise
        self.blob.check_unchanged()
        indices, seconds = selection.indices, list(map(timeline.seconds.item, selection.indices))
        if selection.labels is not None:
            indices, seconds = selection.labels, [i / timeline.fps for i in selection.labels]
        metadata = VideoMetadata(
            fps=timeline.fps,
            frames_indices=indices,
            total_num_frames=selection.total,
            video_backend=self._chain.backend,
        )
        clip = Clip(
            canvas.tensor(),
            metadata,
            selection.sample_fps,
            seconds,
            evenly_timed=selection.labels is not None or not timeline.is_variable_rate,
            repaired_slots=selection.replaced_slots,
        )
        return clip, self.repairs(selection.notes)

    def inspect(self, choose: Chooser) -> tuple[Timeline, Size]:
        """The final timeline, with any damage that decoding the chosen frames shows; and the size.

        The size is upright only once some frame has been decoded.
        """

        def look(reader: Reader) -> tuple[Timeline, Size]:
            reader.settle()
            lost = reader.timeline.lost
            if indices := sorted({index for index in choose(reader.timeline) if not lost[index]}):
                reader.read(indices, lambda index, pixels: None)
            if self._upright or reader.orientation is None:
                return reader.timeline, reader.size
            return reader.timeline, reader.orientation.size(reader.size)

        return self._chain.run(look)

    def frame_size(self) -> Size:
        """Only a decoded frame tells which way is up, so this decodes one if none has been."""
        known = not self._upright or self._chain.run(lambda reader: reader.orientation) is not None
        return self.inspect(no_frames if known else lambda timeline: [int(timeline.lost.argmin())])[
            1
        ]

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
