"""The child process that loads items, and LeRobot's episodes, by the same code as training."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qwen_vl_safe._check.counting import count_tokens
from qwen_vl_safe._check.exhibits import Exhibit, ExhibitTask, exhibit_of
from qwen_vl_safe._check.media import examine_audio, examine_media
from qwen_vl_safe._check.outputs import stopping_on_faults
from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._datasets.parquet import MAGIC, ParquetFile
from qwen_vl_safe._datasets.tasks import (
    AudioTask,
    DataFileTask,
    Episode,
    EpisodesTask,
    MediaTask,
    Problem,
    Task,
    Verdict,
)
from qwen_vl_safe._frameworks.rules import video_header
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._runtime.processes import Parent
from qwen_vl_safe._runtime.tensors import import_torch
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video import files
from qwen_vl_safe._video.timeline import Indices, Seconds, Timeline, nearest_in
from qwen_vl_safe.errors import (
    DecodeError,
    MediaError,
    MediaNotFoundError,
    RequestError,
    VisionError,
    cause_of,
    is_machine_fault,
    noting_temporary_faults,
)

_TOLERANCE_S = 1e-4  # LeRobot's default
_LONGEST_BUNCH_S = 0.05
_ROUNDING_S = 1e-6
_BLOCKS_ALL = "LeRobot cannot open any episode until this file is mended"


class Request(NamedTuple):
    settings: CheckSettings
    tasks: Sequence[Task | ExhibitTask]
    needs_torch: bool = False
    in_bunches: bool = False


def serve(parent: Parent) -> None:
    """Answers with lists of verdicts. An empty request gets None, to show that it has started."""
    logging.disable(logging.WARNING)  # this process is ours, and findings say the same
    for request, _ in parent.requests():
        try:
            with stopping_on_faults("loading media", any_os_error=False):
                _answer(request, parent)
        except VisionError as error:  # not the record's fault, so it ends the check
            parent.send(error)


def _answer(request: Request, parent: Parent) -> None:
    settings = request.settings.as_trainer_loads()
    if request.needs_torch:
        import_torch()
    if not request.tasks:
        parent.send(None)
    replies: list[Verdict | Exhibit] = []
    sent_at = time.monotonic()
    for number, task in enumerate(request.tasks, 1):
        parent.renew_time()
        if isinstance(task, ExhibitTask):
            replies.append(exhibit_of(task, settings))
        else:
            replies.append(examine(task, settings))
        may_wait = request.in_bunches and time.monotonic() - sent_at < _LONGEST_BUNCH_S
        if not may_wait or number == len(request.tasks):
            parent.send(replies)
            replies, sent_at = [], time.monotonic()


def examine(task: Task, settings: CheckSettings) -> Verdict:
    with noting_temporary_faults() as faults:
        verdict = _examine(task, settings)
    # Even a repair, such as a list's replaced frame, then says nothing about the record.
    if faults and verdict.problems:
        return Verdict([Problem("unchecked", type(faults[-1]).__name__, cause_of(faults[-1]))])
    return verdict


def _examine(task: Task, settings: CheckSettings) -> Verdict:
    job = settings.job(threads=1)
    try:
        if isinstance(task, MediaTask):
            return examine_media(task, settings, job)
        if isinstance(task, EpisodesTask):
            return _examine_episodes(task, settings, job)
        if isinstance(task, DataFileTask):
            return _examine_data_file(task, settings, job)
        if isinstance(task, AudioTask):
            return examine_audio(task, settings, job)
        return count_tokens(task, settings).verdict
    except MediaError as error:
        missing = any(isinstance(each, MediaNotFoundError) for each in (error, error.__cause__))
        return Verdict([Problem("error", type(error).__name__, cause_of(error))], missing=missing)


def _examine_episodes(task: EpisodesTask, settings: CheckSettings, job: Job) -> Verdict:
    def ends(timeline: Timeline) -> Iterable[int]:
        asked = [_times(episode, task.fps) for episode in task.episodes if episode.length]
        times = np.array([end for each in asked for end in (each[0], each[-1])])
        return [] if settings.depth == "quick" else nearest_in(timeline.seconds, times).tolist()

    with files.VideoFile(task.path, job) as video:
        timeline, _ = video.inspect(files.every_frame if settings.depth == "full" else ends)
    # LeRobot goes by the file's own clock, which need not start at 0.
    shown = timeline.seconds + video_header(task.path, job).start_s
    short, damaged, off_time, worst = [], [], [], 0.0
    for episode in (episode for episode in task.episodes if episode.length):
        times = _times(episode, task.fps)
        frames = nearest_in(shown, times)
        distance = np.abs(shown[frames] - times).max()
        if settings.trainer.name is not None:
            distance = max(distance, np.abs(shown[_by_mean_rate(timeline, times)] - times).max())
        if times[-1] > shown[-1] + 0.5 / task.fps:
            short.append(episode)
        elif timeline.lost[frames].any():
            damaged.append(episode)
        elif distance > _TOLERANCE_S:
            off_time.append(episode)
            worst = max(worst, distance)
    needed = max(each.start_s + each.length / task.fps for each in task.episodes)
    details = {
        "episode_ends_early": (
            short,
            f"the video lasts {timeline.duration:.2f} s, and its episodes need {needed:.2f} s",
        ),
        "episode_damaged": (damaged, f"{timeline.lost.sum()} frames are damaged"),
        "episode_off_time": (off_time, f"a frame is {_too_far(worst)}"),
    }
    problems = [
        Problem("error", kind, detail, tuple(each.number for each in episodes))
        for kind, (episodes, detail) in details.items()
        if episodes
    ]
    return Verdict(problems, seconds=[episode.length / task.fps for episode in task.episodes])


def _times(episode: Episode, fps: float) -> Seconds:
    """The times that LeRobot asks for in an episode. It stores them in single precision."""
    offsets: Seconds = (np.arange(episode.length) / fps).astype(np.float32).astype(float)
    return episode.start_s + offsets


def _by_mean_rate(timeline: Timeline, times: Seconds) -> Indices:
    """The frames that LeRobot gets from torchcodec, which takes the file's rate to be constant.

    So one missing frame shifts those of every episode in the file.
    """
    asked = np.round(times * timeline.fps) / timeline.fps
    frames: Indices = np.searchsorted(timeline.seconds, asked + _ROUNDING_S, "right") - 1
    return frames.clip(0)


def _too_far(distance_s: float) -> str:
    return (
        f"{distance_s * 1000:.3g} ms from its time, and LeRobot allows {_TOLERANCE_S * 1000:g} ms"
    )


def _examine_data_file(task: DataFileTask, settings: CheckSettings, job: Job) -> Verdict:
    with open_source(task.path, job.options, job.deadline) as blob:
        if blob.read(0, 4) != MAGIC or blob.read(blob.size - 4) != MAGIC:
            raise DecodeError(f"it is not a whole Parquet file; {_BLOCKS_ALL}")
    if find_spec("pyarrow") is None:  # a v2 dataset can be checked without it
        return Verdict([], remarks=["data files that were not read, for want of pyarrow"])
    wanted = ("episode_index", "timestamp")
    worst: dict[int, float] = {}
    try:
        table = ParquetFile(Path(task.path))
        for batch in table.batches(wanted.__contains__ if settings.depth == "quick" else None):
            if not set(wanted) <= set(batch.schema.names):
                raise DecodeError(f"it lacks one of the columns {' and '.join(wanted)}")
            numbers, times = (np.ravel(batch[name].to_pylist()).astype(float) for name in wanted)
            on_grid = (np.round(times * task.fps) / task.fps).astype(np.float32)
            distances = np.nan_to_num(np.abs(times - on_grid), nan=np.inf)
            for number in np.unique(numbers).tolist():
                worst[number] = max(worst.get(number, 0), distances[numbers == number].max())
    except RequestError as error:
        if is_machine_fault(error):
            raise
        raise DecodeError(f"{error}; {_BLOCKS_ALL}") from error
    listed, problems = [episode.number for episode in task.episodes], []
    if absent := tuple(number for number in listed if number not in worst):
        problems.append(
            Problem("error", "episode_without_rows", "it has no rows for these episodes", absent)
        )
    if uneven := tuple(number for number in listed if worst.get(number, 0) > _TOLERANCE_S):
        detail = f"a row's timestamp is {_too_far(max(worst[number] for number in uneven))}"
        problems.append(Problem("error", "episode_off_time", detail, uneven))
    return Verdict(problems)
