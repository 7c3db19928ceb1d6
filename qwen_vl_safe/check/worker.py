"""The child process that loads items, by the same code as training."""

from __future__ import annotations

import logging

from qwen_vl_safe._request.job import Job
from qwen_vl_safe._runtime.processes import Parent
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe.check import episodes
from qwen_vl_safe.check.examination import Examination
from qwen_vl_safe.check.machine import stopping_on_faults
from qwen_vl_safe.check.media import examine_media
from qwen_vl_safe.check.tasks import (
    AudioTask,
    DataFileTask,
    EpisodesTask,
    LengthTask,
    MediaTask,
    Problem,
    Task,
    Verdict,
)
from qwen_vl_safe.errors import MediaError, MediaNotFoundError, VisionError, cause_of


def serve(parent: Parent) -> None:
    """Answers each task with a verdict, and a request without tasks with None once it is ready."""
    logging.disable(logging.WARNING)  # this process is ours, and findings say the same
    for (exam, tasks), _ in parent.requests():
        try:
            with stopping_on_faults("loading media", any_os_error=False):
                exam = exam.settled()
                if not tasks:
                    parent.send(None)
                for task in tasks:
                    parent.renew_time()
                    parent.send(examine(task, exam))
        except VisionError as error:  # not the record's fault, so it ends the scan
            parent.send(error)


def examine(task: Task, exam: Examination) -> Verdict:
    job = exam.loader.job(threads=1)
    try:
        if isinstance(task, MediaTask):
            return examine_media(task, exam, job)
        if isinstance(task, EpisodesTask):
            return episodes.examine_video(task, exam, job)
        if isinstance(task, DataFileTask):
            return episodes.examine_data(task, exam, job)
        if isinstance(task, AudioTask):
            return _examine_audio(task, job)
        return _examine_length(task, exam)
    except MediaError as error:
        missing = any(isinstance(each, MediaNotFoundError) for each in (error, error.__cause__))
        return Verdict([Problem("error", type(error).__name__, cause_of(error))], missing=missing)


def _examine_audio(task: AudioTask, job: Job) -> Verdict:
    with open_source(task.source, job.options, job.deadline):
        return Verdict([])


def _examine_length(task: LengthTask, exam: Examination) -> Verdict:
    model = exam.model
    assert model is not None
    length = model.length(exam.trainer.text(task.chat, task.measures, model), task.measures)
    if exam.max_tokens is None or length <= exam.max_tokens:
        return Verdict([], tokens=length)
    detail = f"it has {length:,} tokens, and the limit is {exam.max_tokens:,}"
    return Verdict([Problem("error", "too_long", detail)], tokens=length)
