"""The child process that loads items, by the same code as training."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import partial

import numpy as np

from qwen_vl_safe._engine.handlers import measure_by_loading
from qwen_vl_safe._engine.items import Item
from qwen_vl_safe._engine.loader import Loader
from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.geometry import Shape
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._runtime.processes import Parent
from qwen_vl_safe._video import files
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.check.findings import (
    Depth,
    Episode,
    EpisodesTask,
    MediaTask,
    Problem,
    Task,
    Verdict,
)
from qwen_vl_safe.check.machine import stopped
from qwen_vl_safe.errors import (
    MediaError,
    MediaNotFoundError,
    VisionError,
    cause_of,
    is_machine_fault,
)
from qwen_vl_safe.repairs import Repair


def serve(parent: Parent) -> None:
    logging.disable(logging.WARNING)  # this process is ours, and findings say the same
    for request, _ in parent.requests():
        if request is None:
            parent.send("ready")
            continue
        loader, depth, tasks = request
        for task in tasks:
            parent.renew_time()
            try:
                parent.send(examine(task, loader, depth))
            except VisionError as error:  # not the record's fault, so it ends the scan
                parent.send(error)
                break
            except Exception as error:
                if not is_machine_fault(error):
                    raise
                parent.send(stopped("loading media", error))
                break


def examine(task: Task, loader: Loader, depth: Depth) -> Verdict:
    job = loader.job(threads=1)
    try:
        if isinstance(task, EpisodesTask):
            return _examine_episodes(task, job, depth)
        shape, repairs = _examine_media(task, loader, job, depth)
    except MediaError as error:
        missing = any(isinstance(each, MediaNotFoundError) for each in (error, error.__cause__))
        return Verdict([Problem("error", type(error).__name__, cause_of(error))], missing=missing)
    return Verdict(
        [Problem("repaired", repair.kind, repair.detail) for repair in repairs],
        seconds=[shape.duration_s] if shape.frames else [],
        tokens=geometry.token_count(job.rules, shape, job.factor),
    )


def _examine_media(
    task: MediaTask, loader: Loader, job: Job, depth: Depth
) -> tuple[Shape, list[Repair]]:
    handler = loader.handler_for(Item(task.kind, task.part))
    if depth == "load":
        return measure_by_loading(handler, job)
    return handler.measure(job, "headers" if depth == "quick" else "frames")


def _examine_episodes(task: EpisodesTask, job: Job, depth: Depth) -> Verdict:
    def ends(timeline: Timeline) -> Iterable[int]:
        spans = filter(None, map(partial(_frames_of, timeline), task.episodes))
        return (
            [] if depth == "quick" else [index for span in spans for index in (span[0], span[-1])]
        )

    with files.VideoFile(task.path, job) as video:
        timeline, _ = video.inspect(files.every_frame if depth == "full" else ends)
    half_frame = 0.5 / timeline.fps
    short = [e.number for e in task.episodes if e.end_s > timeline.duration + half_frame]
    damaged = [
        episode.number
        for episode in task.episodes
        if episode.number not in short and timeline.lost[_frames_of(timeline, episode)].any()
    ]
    problems = []
    if short:
        needed = max(episode.end_s for episode in task.episodes)
        detail = f"the video lasts {timeline.duration:.2f} s, and its episodes need {needed:.2f} s"
        problems.append(Problem("error", "episode_ends_early", detail, tuple(short)))
    if damaged:
        detail = f"{timeline.lost.sum()} frames are damaged"
        problems.append(Problem("error", "episode_damaged", detail, tuple(damaged)))
    return Verdict(problems, seconds=[episode.end_s - episode.start_s for episode in task.episodes])


def _frames_of(timeline: Timeline, episode: Episode) -> range:
    bounds = np.array([episode.start_s, episode.end_s]) - 0.5 / timeline.fps
    return range(*np.searchsorted(timeline.seconds, bounds).tolist())
