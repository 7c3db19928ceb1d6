"""The verdict on one image or video: loaded as in training, mended, or put to the trainer."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from qwen_vl_safe._check import mending
from qwen_vl_safe._check.settings import CheckSettings
from qwen_vl_safe._datasets.findings import Copy
from qwen_vl_safe._datasets.tasks import AudioTask, Measure, MediaTask, Problem, Verdict
from qwen_vl_safe._frameworks.rules import Measured, RejectedError, with_pillow
from qwen_vl_safe._image.decode import MORE_PAGES
from qwen_vl_safe._inputs.plan import frame_of, require_promised_length, require_whole_boxes
from qwen_vl_safe._loader.handlers import Item, differences, shape_of
from qwen_vl_safe._records.boxes import oddities
from qwen_vl_safe._request import geometry
from qwen_vl_safe._request.defaults import with_defaults
from qwen_vl_safe._request.geometry import Shape, Size
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.kinds import Kind
from qwen_vl_safe._request.parts import source_in, unwrap
from qwen_vl_safe._sources.local import path_of
from qwen_vl_safe._sources.names import is_inline, is_remote
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe.errors import (
    DecodeError,
    MediaError,
    MediaNotFoundError,
    is_machine_fault,
    noting_temporary_faults,
    summary_of,
)
from qwen_vl_safe.repairs import Repair

Load = Callable[[Kind, Mapping[str, Any], CheckSettings, Job], Measured]

# The formats that every trainer decodes: JPEG and PNG.
_COMMON_SUFFIXES, _COMMON_SIGNATURES = (".jpg", ".jpeg", ".png"), (b"\xff\xd8\xff", b"\x89PNG")
TURNED = "turned by EXIF"
_NO_DECODER = "assumed, since its decoder is not installed here"
_TOO_SHORT = "frames_repeated"  # the one repair that is not of damage


def examine_media(
    task: MediaTask, settings: CheckSettings, job: Job, load: Load | None = None
) -> Verdict:
    """The verdict on one image or video. Pass ``load`` to get hold of the pixels too."""
    if defaults := settings.defaults[task.kind]:
        task = task._replace(part=with_defaults(task.part, defaults))
    with noting_temporary_faults() as faults:
        measure, repairs = _measure(task, settings, job, load or _load)
    if faults and repairs:  # this is no damage, and must not be put into a repaired copy
        raise faults[-1]
    if settings.trainer.name is not None:
        _require_plain_names(task, settings)
        repairs = repairs or _foreign_format(task, settings, job)
    remarks = [] if settings.depth == "quick" else _appearance(task, job)
    remarks += dict.fromkeys(_remarks_on_boxes(task, measure))
    problems, copies = list[Problem](), list[Copy]()
    if settings.repaired is not None and (damage := [r for r in repairs if r.kind != _TOO_SHORT]):
        source, copies = mending.mend(task, settings.repaired, job)
        task = task._replace(part={**task.part, task.kind: source})
        measure, repairs = _measure(task, settings, job, _load)
        if left := [repair.detail for repair in repairs if repair.kind != _TOO_SHORT]:
            raise DecodeError(f"its repaired copy is not intact: {left[0]}")
        problems = [Problem("repaired", r.kind, f"{r.detail}; a copy is written") for r in damage]
    is_judged = repairs and settings.trainer.name
    if is_judged and (why := _why_trainer_fails(task, measure, repairs, settings, job)):
        problems += [_needs_repair(repair, why, settings) for repair in repairs]
    else:
        note = (
            f"; {settings.trainer.title} loads it, damage and all" if settings.trainer.name else ""
        )
        problems += [Problem("repaired", repair.kind, repair.detail + note) for repair in repairs]
    shape, has_tokens = measure.shape, task.counts and settings.trainer.counts_tokens
    return Verdict(
        problems,
        seconds=[shape.duration_s] if shape.frames else [],
        tokens=geometry.token_count(job.rules, shape, job.factor) if has_tokens else 0,
        measure=measure,
        copies=copies,
        remarks=remarks,
    )


def examine_audio(task: AudioTask, settings: CheckSettings, job: Job) -> Verdict:
    """Loads the sound. Unless it is to be counted, a quick check only looks for its file."""
    item = Item("audio", task.part)
    is_counted = task.counts and settings.model is not None and settings.family.hearing is not None
    if is_counted or (settings.depth != "quick" and find_spec("soxr") is not None):
        shape, repairs = settings.loader.handler_for(item).measure(job, "frames")
        if not repairs:
            require_promised_length(item, task.promised_s, shape)
        problems = [Problem("repaired", repair.kind, repair.detail) for repair in repairs]
        return Verdict(problems, measure=Measure("audio", shape))
    if isinstance(source := unwrap(source_in(task.part, "audio")), str):
        open_source(source, job.options, job.deadline).close()
    return Verdict([], measure=Measure("audio", Shape(Size(0, 0))))


def _measure(task: MediaTask, settings: CheckSettings, job: Job, load: Load) -> Measured:
    measure, repairs = settings.trainer.measure(
        task, job, lambda part: load(task.kind, part, settings, job)
    )
    if task.boxes:
        frame = frame_of(Item(task.kind, task.part), measure.shape, settings.family, job)
        measure = measure._replace(frame=frame)
    if settings.trainer.name is None:  # as ``plan_of`` would, for a check without a processor too
        if measure.frame is not None:
            require_whole_boxes(task.boxes, measure.frame, repairs)
        if not repairs:
            require_promised_length(Item(task.kind, task.part), task.promised_s, measure.shape)
    return measure, repairs


def _load(kind: Kind, part: Mapping[str, Any], settings: CheckSettings, job: Job) -> Measured:
    handler = settings.loader.handler_for(Item(kind, part))
    # Other trainers, and whoever is given the clean copy, may take other frames.
    any_frame = settings.repaired is not None or not settings.trainer.samples_like_upstream
    if settings.depth == "load" and not (kind == "video" and any_frame):
        media, repairs = handler.load(job)
        return Measure(kind, shape_of(media)), repairs
    shape, repairs = handler.measure(job, "headers" if settings.depth == "quick" else "frames")
    return Measure(kind, shape), repairs


def _appearance(task: MediaTask, job: Job) -> list[str]:
    source = unwrap(source_in(task.part, task.kind))
    first = unwrap(source[0]) if isinstance(source, list) else source
    if isinstance(first, str) and is_remote(first):  # a count is not worth a second download
        return []
    try:
        reasons = differences(Item(task.kind, task.part), job)
    except MediaError:  # a list's first frame is unreadable, which is reported as a repair
        return []
    remarks = []
    if TURNED in reasons and job.options.exif_orientation is not False:
        remarks.append("images that EXIF turns")
    elif TURNED in reasons:
        remarks.append("images that are loaded as stored, though a viewer turns them by EXIF")
    if MORE_PAGES in reasons:
        remarks.append("images with more pages or frames, of which only the first is used")
    if others := ", ".join(reason for reason in reasons if reason not in (TURNED, MORE_PAGES)):
        remarks.append(f"files that would look different when displayed ({others})")
    return remarks


def _remarks_on_boxes(task: MediaTask, measure: Measure) -> Iterator[str]:
    if measure.frame is not None:
        for box in task.boxes:
            yield from (f"images with a box that {each}" for each in oddities(box, measure.frame))


def _require_plain_names(task: MediaTask, settings: CheckSettings) -> None:
    """Refuses folders of frames and paths with backslashes, which no trainer can open."""
    source = source_in(task.part, task.kind)
    is_list = isinstance(source, list)
    for name in map(unwrap, source if is_list else [source]):
        if not isinstance(name, str) or is_inline(name) or is_remote(name):
            continue
        literal = name.removeprefix("file://")
        if not os.path.isfile(literal) and (not is_list or os.path.isfile(path_of(name))):
            raise MediaNotFoundError(f"{settings.trainer.title} needs a file of exactly this name")


def _foreign_format(task: MediaTask, settings: CheckSettings, job: Job) -> list[Repair]:
    """Reports an intact image that is in a format which the trainer's decoder lacks."""
    if task.kind != "image" or settings.depth == "quick":
        return []
    source = source_in(task.part, "image")
    name = unwrap(source)
    if isinstance(name, str) and is_remote(name) and name.lower().endswith(_COMMON_SUFFIXES):
        return []  # not worth a second download
    with open_source(source, job.options, job.deadline) as blob:
        if blob.read(0, 4).startswith(_COMMON_SIGNATURES):
            return []
    failure = _failure("image", source, 1, settings, job)
    return [Repair("backend_fallback", "", f"its format is unusual ({failure})")] if failure else []


def _why_trainer_fails(
    task: MediaTask, measure: Measure, repairs: list[Repair], settings: CheckSettings, job: Job
) -> str:
    """Empty if the trainer gets through the damaged item."""
    kinds, source = {repair.kind for repair in repairs}, source_in(task.part, task.kind)
    if settings.depth == "quick" or _TOO_SHORT in kinds:
        return "it is damaged or too short"
    if not isinstance(source, list):
        return _failure(task.kind, source, measure.shape.frames or 1, settings, job)
    if "frames_replaced" in kinds:
        return "a frame is unreadable"
    return next(filter(None, (_failure("image", frame, 1, settings, job) for frame in source)), "")


def _failure(kind: Kind, source: Any, frames: int, settings: CheckSettings, job: Job) -> str:
    """How the trainer's decoder fails on the file, if it does. A missing decoder is a failure."""
    path = unwrap(source)
    is_on_disk = kind == "video" and isinstance(path, str) and os.path.isfile(path)
    with open_source(source, job.options, job.deadline) as blob:
        data = b"" if is_on_disk else blob.read()
    try:
        if kind == "image" and not isinstance(source, str):  # ``datasets`` opens it with Pillow
            with_pillow(data)
        elif kind == "image":
            settings.trainer.open_image(data, settings.model)
        else:
            settings.trainer.open_video(data or path, frames)
    except ImportError:
        return _NO_DECODER
    except Exception as error:  # decoders raise most builtin types on bad data
        if is_machine_fault(error):
            raise
        return str(error) if isinstance(error, RejectedError) else summary_of(error)
    return ""


def _needs_repair(repair: Repair, why: str, settings: CheckSettings) -> Problem:
    trainer, ways = settings.trainer, []
    if trainer.has_adapter:
        ways.append("`qwen-vl-safe run`")
    if repair.kind != _TOO_SHORT:
        ways.append("--write-repaired")
    detail = f"{repair.detail}; in {trainer.title} it needs {' or '.join(ways) or 'a longer video'}"
    return Problem("error", "needs_repair", f"{detail} ({why})" if why == _NO_DECODER else detail)
