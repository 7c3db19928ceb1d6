"""The verdict on one image or video, with the pixels that the trainer's model would be given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from qwen_vl_safe._check.media import examine_media
from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._datasets.tasks import Measure, MediaTask, Verdict
from qwen_vl_safe._frameworks.rules import Measured
from qwen_vl_safe._loader.handlers import Item, Media, shape_of
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe._request.parts import source_in
from qwen_vl_safe._runtime.threads import thread_budget
from qwen_vl_safe._video import files
from qwen_vl_safe._video.clip import Canvas, Clip
from qwen_vl_safe._video.sampling import Selection, by_index, with_true_times
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.errors import naming
from qwen_vl_safe.repairs import Repair


class View(NamedTuple):
    media: Media
    measure: Measure
    repairs: list[Repair]
    verdict: Verdict


def view(task: MediaTask, settings: CheckSettings) -> View:
    """Raises the ``MediaError`` of an item that cannot be loaded."""
    job = settings.job(thread_budget(settings.loader.options.threads))
    job = replace(job, rendering=settings.trainer.rendering)
    loads: list[tuple[Mapping[str, Any], Media, list[Repair]]] = []

    def load(kind: Kind, part: Mapping[str, Any], settings: CheckSettings, job: Job) -> Measured:
        media, repairs = settings.loader.handler_for(Item(kind, part)).load(job)
        loads.append((part, media, repairs))
        return Measure(kind, shape_of(media)), repairs

    with naming(Item(task.kind, task.part).source):
        verdict = examine_media(task, settings, job, load)
        (part, media, repairs), measure = loads[-1], verdict.measure
        assert measure is not None
        # Some trainers' rules load an item only to find its damage, and work its shape out.
        if measure.indices:
            media, repairs = _frames_of(source_in(part, "video"), measure, job)
        elif shape_of(media).size != measure.shape.size:
            height, width = measure.shape.size
            sized = {
                task.kind: source_in(part, task.kind),
                "resized_height": height,
                "resized_width": width,
            }
            media, _ = settings.loader.handler_for(Item(task.kind, {**part, **sized})).load(job)
            if isinstance(media, Clip):
                media = _timed_as(measure, media)
    return View(media, measure, repairs, verdict)


def _frames_of(source: Any, measure: Measure, job: Job) -> tuple[Clip, list[Repair]]:
    def plan(timeline: Timeline) -> Selection:
        # A cut video's header promises more frames than it has.
        return by_index(timeline, [min(i, len(timeline) - 1) for i in measure.indices], job.options)

    with files.VideoFile(source, job) as video:
        clip, repairs = video.load(
            partial(with_true_times, plan, job.options),
            lambda count, _: Canvas(count, measure.shape.size, "uint8", job),
        )
    return _timed_as(measure, clip), repairs


def _timed_as(measure: Measure, clip: Clip) -> Clip:
    if len(measure.shape.times) != len(clip.frames) or not measure.shape.duration_s:
        return clip
    rate = len(measure.shape.times) / measure.shape.duration_s
    return replace(clip, seconds=list(measure.shape.times), sample_fps=rate)
