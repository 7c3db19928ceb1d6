"""A video's frames by index or by time, at source size."""

import math
import operator
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, SupportsFloat, SupportsIndex

import torch

from qwen_vl_safe._image.resize import image_resizer
from qwen_vl_safe._loader.cache.lookup import read_by_index
from qwen_vl_safe._loader.handlers import Item
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._pickling import public
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._runtime.signals import keeping_interrupts
from qwen_vl_safe._video.clip import Canvas, Clip
from qwen_vl_safe._video.files import VideoFile
from qwen_vl_safe._video.sampling import by_index, by_time, known_damage, resampled, with_true_times
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.errors import InvalidElementError, RequestError
from qwen_vl_safe.options import Options
from qwen_vl_safe.repairs import OnRepair, Repair


@public
@dataclass(frozen=True)
class Frames:
    """Frames of a video, in the order asked.

    Attributes:
        data: uint8 TCHW, upright and at source size.
        seconds: When each is really shown, counted from the video's first frame.
        indices: The frames really used. Where one is damaged, its nearest intact one is used.
    """

    data: torch.Tensor
    seconds: list[float]
    indices: list[int]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"indices": [], **state})  # release 0.1.0 stored none


@public
class Video:
    """An open video, as ``open_video`` gives it. Threads that share one take turns."""

    def __init__(self, source: Any, loader: Loader, is_sampled: bool = False) -> None:
        self._loader, self._item = loader, Item("video", {"video": source})
        self._lock, self._closed = threading.RLock(), False
        self._size: Size | None = None
        self._readers_timeline: Timeline | None = None
        self._by_time = loader.options.sample_by == "time"
        self._is_sampled = is_sampled
        with ExitStack() as on_failure:
            with keeping_interrupts(), loader.single(self._item) as (job, repairs):
                self._job = replace(job, reads_on=not is_sampled)
                self._file = on_failure.enter_context(VideoFile(source, self._job))
                self._look()
                repairs += self._file.repairs(known_damage(self._timeline, loader.options))
            on_failure.pop_all()

    @property
    def num_frames(self) -> int:
        """How many frames it shows. Those that a cut file has lost from its end do not count."""
        return len(self._timeline)

    @property
    def fps(self) -> float:
        """The mean rate: ``num_frames`` over ``duration_s``."""
        return self._timeline.fps

    @property
    def duration_s(self) -> float:
        """The seconds from the start of the first frame to the end of the last."""
        return self._timeline.duration

    @property
    def seconds(self) -> list[float]:
        """When each frame is shown, counted from the first."""
        seconds: list[float] = self._timeline.seconds.tolist()
        return seconds

    @property
    def height(self) -> int:
        """The height of the frames that ``read`` gives."""
        return self._frame_size().height

    @property
    def width(self) -> int:
        """The width of the frames that ``read`` gives."""
        return self._frame_size().width

    def read(self, indices: Iterable[SupportsIndex]) -> Frames:
        """Decode some frames, within ``timeout_s``.

        Args:
            indices: In any order, repeats allowed. A negative one counts from the end.

        Raises:
            InvalidElementError: An index lies outside the video.
            MediaError: The frames cannot be read, or too many are damaged.
            RequestError: ``indices`` is empty or holds no whole numbers, or the video is closed.
        """
        return read_resized(self, indices, ())

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._file.close()

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _look(self) -> None:
        """Takes the reader's latest timeline. Decoding can correct the count, or find damage."""
        timeline = self._file.timeline()
        if timeline is self._readers_timeline:
            return
        self._timeline = self._readers_timeline = timeline
        if self._by_time and timeline.is_variable_rate:
            self._timeline, _ = resampled(timeline)

    def _frame_size(self) -> Size:
        if self._size is None:
            with self._in_use() as repairs:
                self._size = self._file.frame_size()
                repairs += self._file.repairs([])
        return self._size

    @contextmanager
    def _in_use(self) -> Iterator[list[Repair]]:
        with self._lock:
            if self._closed:
                raise RequestError(f"{self._item.source} has been closed")
            with keeping_interrupts(), self._loader.single(self._item, self._job) as (_, repairs):
                yield repairs


def read_resized(video: Video, indices: Iterable[SupportsIndex], sizes: Sequence[Size]) -> Frames:
    """``Video.read`` for a framework that has Pillow resize each frame to these sizes in turn.

    Each frame is resized as it is decoded, and the cache stores the result.
    """
    wanted, file, job = _indices(indices), video._file, video._job
    plan = partial(by_index, indices=wanted, options=job.options)
    if video._by_time or video._is_sampled:
        plan = partial(with_true_times, plan, job.options)
    what = (wanted, sizes, video._is_sampled)
    make_canvas = (lambda frames, _: _PillowCanvas(frames, sizes, job)) if sizes else None
    with video._in_use() as repairs:
        clip, made = read_by_index(file, what, job, lambda: file.load(plan, make_canvas))
        repairs += made
        video._look()
    if not sizes:
        video._size = clip.size
    return _frames_of(clip)


class _PillowCanvas(Canvas):
    def __init__(self, frames: int, sizes: Sequence[Size], job: Job) -> None:
        super().__init__(frames, sizes[-1], "uint8", job)
        self._sizes, self._resizer = sizes, image_resizer(job.options)

    def take(self, slots: list[int], pixels: Pixels) -> None:
        for size in self._sizes:
            pixels = self._resizer.resize_to_pixels(pixels, size)
        self.paint(slots, pixels)


@public
def open_video(
    source: Any, *, options: Options | None = None, on_repair: OnRepair | None = None
) -> Video:
    """Open and index a video once, to read frames from it by index. Use it in a ``with``.

    Args:
        source: A path, URL, bytes or any other form that a video part's source can take.
        options: How to load. ``on_unreadable`` does not apply: an unreadable video always raises.
        on_repair: Called with each repair: a cut file on opening, a replaced frame on reading.

    Raises:
        MediaError: The video is missing, unreadable, or damaged beyond ``max_damage``.
        BackendUnavailableError: None of the backends is installed.
    """
    return Video(source, make_loader(options=options, on_repair=on_repair))


def open_for_sampling(source: object) -> Video:
    """``open_video`` for a framework that picks indices, and tells its model index / fps."""
    return Video(source, make_loader(), is_sampled=True)


@public
def fetch_frames(
    video: Any,
    timestamps: Iterable[SupportsFloat],
    tolerance_s: float | None = None,
    *,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
) -> Frames:
    """The frame nearest to each time.

    Args:
        video: A path, URL, bytes or any other form that a video part's source can take.
        timestamps: Seconds from the video's first frame, in any order.
        tolerance_s: How far a frame may lie from its time. None allows any distance.
        options: How to load. ``on_unreadable`` does not apply: an unreadable video always raises.
        on_repair: Called with each repair.

    Raises:
        InvalidElementError: The nearest usable frame is beyond ``tolerance_s``.
        MediaError: The video is missing, unreadable, or damaged beyond ``max_damage``.
        RequestError: An argument is wrong.
    """
    if tolerance_s is not None and not (
        isinstance(tolerance_s, (float, Real)) and float(tolerance_s) >= 0
    ):
        raise RequestError(f"tolerance_s must be None or a number, 0 or more, not {tolerance_s!r}")
    times = _seconds(timestamps)
    loader = make_loader(options=options, on_repair=on_repair)
    with keeping_interrupts(), loader.single(Item("video", {"video": video})) as (job, repairs):
        return read_at_times(video, times, tolerance_s, job, repairs)


def read_at_times(
    source: object, times: list[float], tolerance_s: float | None, job: Job, repairs: list[Repair]
) -> Frames:
    """``fetch_frames`` inside an item that is already loading. It adds to the item's repairs."""
    if not all(map(math.isfinite, times)):
        raise InvalidElementError("a timestamp is not a finite number")
    plan = partial(by_time, times=times, tolerance_s=tolerance_s, options=job.options)
    with VideoFile(source, job) as file:
        clip, made = file.load(plan)
    repairs += made
    return _frames_of(clip)


def _frames_of(clip: Clip) -> Frames:
    return Frames(clip.frames, clip.seconds, clip.metadata["frames_indices"])


def _indices(given: Iterable[SupportsIndex]) -> list[int]:
    try:
        indices = [operator.index(index) for index in given]
    except TypeError as error:
        raise RequestError(f"indices must be a sequence of whole numbers: {error}") from error
    if not indices:
        raise RequestError("indices must be a sequence of whole numbers, with at least one in it")
    return indices


def _seconds(timestamps: Iterable[SupportsFloat]) -> list[float]:
    try:
        times = [float(time) for time in timestamps]
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"timestamps must be a sequence of seconds: {error}") from error
    if not times or isinstance(timestamps, str):
        raise RequestError("timestamps must be a sequence of seconds, with at least one in it")
    return times
