"""A video given as a list of images.

Its count and timing hold whatever is damaged, since lost frames and rows are filled from their
nearest intact neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from PIL import Image

from qwen_vl_safe._image.decode import Picture, decode_image, image_header_size
from qwen_vl_safe._image.levels import ClipLevels
from qwen_vl_safe._image.resize import image_resizer
from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import (
    check_list_length,
    list_frame_factor,
    list_frame_target,
    video_target,
)
from qwen_vl_safe._request.requests import FrameListRequest
from qwen_vl_safe._runtime.threads import map_in_threads
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe._sources.resolve import is_downloaded
from qwen_vl_safe._video.clip import Canvas, Clip, Timing
from qwen_vl_safe._video.concealing import completed, donors
from qwen_vl_safe._video.metadata import VideoMetadata
from qwen_vl_safe.errors import (
    DecodeError,
    DownloadError,
    EmptyVideoError,
    MediaError,
    MediaNotFoundError,
    cause_of,
    is_temporary,
)
from qwen_vl_safe.repairs import Repair, refuse_past

_Result = TypeVar("_Result")
FrameFetcher = Callable[[Any, int], Image.Image]  # a replaced fetch_image, given a patch size

_REPLACEABLE = (DecodeError, DownloadError, MediaNotFoundError)


def load_frame_list(
    request: FrameListRequest, job: Job, fetch: FrameFetcher | None = None
) -> tuple[Clip, list[Repair]]:
    frames, sizing = request.frames, request.sizing
    count = _padded_count(frames, job)
    failures: dict[int, MediaError] = {}
    cuts: dict[int, Repair] = {}
    resizer, levels = image_resizer(job.options), ClipLevels()

    def decode(position: int, target_for: Callable[[Size], Size]) -> Picture:
        if fetch is None:
            white_of = levels.finder(position)
            return decode_image(
                frames[position], job, target_for, for_resizing=True, white_of=white_of
            )
        image = fetch(frames[position], list_frame_factor(job) // job.rules.spatial_merge_size)
        return decode_image(image, job, lambda size: size)

    # The first good frame sets the size for all.
    source_sizes: dict[int, Size] = {}

    def first_target(position: int, source: Size) -> Size:
        source_sizes[position] = source
        size = list_frame_target(sizing, source, job)
        video_target(sizing, size, count, job, unpadded=len(frames))
        return size

    def as_leader(position: int) -> Picture:
        return decode(position, partial(first_target, position))

    workers = min(job.threads, job.rules.max_num_workers_fetch_video)
    early = _head_start(frames, workers, as_leader) if fetch is None else {}
    start, leader = _first_good(frames, failures, job, lambda at: early.get(at) or as_leader(at))
    size = video_target(sizing, leader.target, count, job, unpadded=len(frames))
    canvas = Canvas(count, size, job.options.dtype, job)
    early[start] = leader

    def paint(position: int) -> None:
        picture = early.pop(position, None)
        if picture is None or picture.target != leader.target:
            picture = _attempt(
                frames, position, failures, lambda at: decode(at, lambda _: leader.target)
            )
        if picture is None:
            return
        # Upstream resizes twice: as an image, and then as a frame of the video.
        canvas.paint([position], resizer.resize_to_pixels(picture.content, picture.target))
        if picture.salvage is not None:
            detail = f"frame {position}: {picture.damage}"
            name = describe(frames[position])
            cuts[position] = Repair("truncated", name, detail, picture.salvage.lost)

    def whole(position: int) -> Picture:
        return decode_image(
            frames[position], job, lambda size: size, white_of=levels.finder(position)
        )

    def complete(position: int, donor: int) -> None:
        cut = whole(position)
        if donor != position and (picture := completed(cut, whole(donor))) is not cut:
            canvas.paint([position], resizer.resize_to_pixels(picture.image, leader.target))
            detail = f"{cuts[position].detail}; they are taken from frame {donor}"
            cuts[position] = replace(cuts[position], detail=detail)

    map_in_threads(paint, range(start, len(frames)), workers)
    map_in_threads(paint, [at for at in levels.settle() if at not in failures], workers)
    _refuse_if_too_few(frames, failures, job)
    for position, donor in donors(len(frames), failures, cuts).items():
        if position in cuts:  # both are read again, which fails for a stream that cannot rewind
            _attempt(frames, position, failures, partial(complete, donor=donor))
        if position in failures:
            canvas.array[position] = canvas.array[donor]
    repairs = _sampling_repairs(request) + [cuts[position] for position in sorted(cuts)]
    repairs += _replacement_repairs(frames, failures)
    canvas.array[len(frames) :] = canvas.array[len(frames) - 1]
    repaired = frozenset({*failures, *cuts})
    return list_timing(request, count).clip(
        canvas.tensor(), source_sizes.get(start), repaired
    ), repairs


def measure_frame_list(
    request: FrameListRequest, job: Job, every_header: bool
) -> tuple[Shape, list[Repair]]:
    """What loading would give, from the first good frame's header or from all the headers."""
    frames, sizing = request.frames, request.sizing
    count = _padded_count(frames, job)
    failures: dict[int, MediaError] = {}

    def header(position: int) -> Size:
        return image_header_size(frames[position], job)

    start, source = _first_good(frames, failures, job, header)
    if every_header:
        for position in range(start + 1, len(frames)):
            _attempt(frames, position, failures, header)
        _refuse_if_too_few(frames, failures, job)
    size = video_target(
        sizing, list_frame_target(sizing, source, job), count, job, unpadded=len(frames)
    )
    repairs = _sampling_repairs(request) + _replacement_repairs(frames, failures)
    return list_timing(request, count).shape(size, source), repairs


def read_frames(
    frames: Sequence[Any], job: Job, read: Callable[[int], _Result]
) -> tuple[dict[int, _Result], list[Repair]]:
    """What ``read`` gives for each good frame, by position, for a framework that decodes them."""
    _padded_count(frames, job)
    failures: dict[int, MediaError] = {}
    results = {at: _attempt(frames, at, failures, read) for at in range(len(frames))}
    _refuse_if_too_few(frames, failures, job)
    good = {at: result for at, result in results.items() if result is not None}
    return good, _replacement_repairs(frames, failures)


def list_timing(request: FrameListRequest, count: int) -> Timing:
    """``count`` includes the padding, whose times run on in a list and stand still in a sample."""
    list_fps, raw_fps = request.sample_fps, request.raw_fps
    positions, total, sample_fps = list(range(count)), count, list_fps
    if (sample := request.sample) is not None:
        positions = [*sample.positions, *sample.positions[-1:] * (count - len(sample.positions))]
        total, sample_fps = sample.total, sample.sample_fps
    # Processors take index / fps as the time, so indices count in frames of the raw video.
    indices: list[Any] = [position * raw_fps / list_fps for position in positions]
    metadata: VideoMetadata = {
        "fps": raw_fps,
        "frames_indices": list(map(round, indices)) if raw_fps >= list_fps else indices,
        "total_num_frames": total / list_fps * raw_fps,
    }
    seconds = [position / list_fps for position in positions]
    return Timing(metadata, sample_fps, seconds, metadata["frames_indices"] == indices)


def _sampling_repairs(request: FrameListRequest) -> list[Repair]:
    return [] if request.sample is None else list(request.sample.repairs)


def _padded_count(frames: Sequence[Any], job: Job) -> int:
    if len(frames) == 0:
        raise EmptyVideoError("the frame list is empty")
    check_list_length(len(frames), job.options)
    return geometry.ceil_by_factor(len(frames), job.rules.frame_factor)


def _attempt(
    frames: Sequence[Any],
    position: int,
    failures: dict[int, MediaError],
    read: Callable[[int], _Result],
) -> _Result | None:
    try:
        if frames[position] is None or (isinstance(frames[position], str) and not frames[position]):
            raise MediaNotFoundError("the entry is blank")
        return read(position)
    except _REPLACEABLE as error:
        failures[position] = error.with_traceback(None)  # its frames would pin the canvas
        return None
    except MediaError as error:
        error.args = (f"frame {position}, {describe(frames[position])}: {error}",)
        raise


def _head_start(
    frames: Sequence[Any], workers: int, decode: Callable[[int], Picture]
) -> dict[int, Picture]:
    """Starts one frame on each thread at once, so that none waits for the first frame's size."""
    positions = range(min(workers, len(frames)))
    sources = [frames[position] for position in positions]
    if workers == 1 or not all(
        isinstance(s, str | bytes) and not is_downloaded(s) for s in sources
    ):
        return {}  # the others may not bear a second reading

    def attempt(position: int) -> Picture | None:
        try:
            return decode(position)
        except MediaError:  # it is read again in its turn, and any error is then dealt with
            return None

    pictures = map_in_threads(attempt, positions, workers)
    return {position: picture for position, picture in enumerate(pictures) if picture is not None}


def _first_good(
    frames: Sequence[Any], failures: dict[int, MediaError], job: Job, read: Callable[[int], _Result]
) -> tuple[int, _Result]:
    position = 0
    while (result := _attempt(frames, position, failures, read)) is None:
        position += 1
        if position == len(frames):
            _refuse_if_too_few(frames, failures, job)
    return position, result


def _failure_text(frames: Sequence[Any], failures: dict[int, MediaError]) -> str:
    first = min(failures)
    return (
        f"{len(failures)} of {len(frames)} frames are missing or unreadable "
        f"(frame {first}, {describe(frames[first])}: {cause_of(failures[first])})"
    )


def _refuse_if_too_few(frames: Sequence[Any], failures: dict[int, MediaError], job: Job) -> None:
    if failures:
        try:
            share = len(failures) / len(frames)
            refuse_past(job.options.max_damage, share, _failure_text(frames, failures))
        except DecodeError as error:
            # The error counts as temporary if any frame's was.
            raise error from next(filter(is_temporary, failures.values()), failures[min(failures)])


def _replacement_repairs(frames: Sequence[Any], failures: dict[int, MediaError]) -> list[Repair]:
    if not failures:
        return []
    detail = f"{_failure_text(frames, failures)}; their nearest good frames are used"
    return [Repair("frames_replaced", describe(frames), detail, len(failures) / len(frames))]
