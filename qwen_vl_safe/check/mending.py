"""Writes ordinary, intact files for damaged media."""

from __future__ import annotations

import hashlib
import os
import re
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from qwen_vl_safe._images.decode import decode_image
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.orientation import UPRIGHT, from_exif
from qwen_vl_safe._request.parts import frames_in, source_in, unwrap
from qwen_vl_safe._sources.describe import describe
from qwen_vl_safe._sources.sequences import frames_in_folder
from qwen_vl_safe._video.timeline import nearest_in
from qwen_vl_safe.check.machine import stopping_on_faults
from qwen_vl_safe.check.mending_video import write_intact_video
from qwen_vl_safe.check.tasks import Copy, MediaTask
from qwen_vl_safe.errors import DecodeError, MediaError

_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_]+")
_LONGEST_STEM = 40


def mend(task: MediaTask, folder: str, job: Job) -> tuple[Any, list[Copy]]:
    """The source to use instead, and the changes that put it into the record."""
    source = source_in(task.part, task.kind)
    if isinstance(source, list):
        paths = _mend_frames(source, folder, job)
        mended = [paths.get(position, frame) for position, frame in enumerate(source)]
        return mended, [Copy((*task.address, position), path) for position, path in paths.items()]
    if task.kind == "image":
        path = _write_image(source, folder, job)
    elif frames_in(unwrap(source)) is not None or frames_in_folder(source, job.options) is not None:
        raise DecodeError("a frame is damaged; list the frames in the record to have it replaced")
    else:
        path = _store(source, folder, ".mp4", lambda draft: write_intact_video(source, draft, job))
    return path, [Copy(task.address, path)]


def _mend_frames(frames: list[Any], folder: str, job: Job) -> dict[int, str]:
    """A cut frame is completed, and an unreadable one is replaced by its nearest neighbour."""
    is_cut: dict[int, bool] = {}
    for position, frame in enumerate(frames):
        try:
            is_cut[position] = decode_image(frame, job, lambda size: size).salvage is not None
        except MediaError:  # loading has reported it
            continue
    readable = np.array(list(is_cut))
    nearest = readable[nearest_in(readable, np.arange(len(frames)))].tolist()
    return {
        position: _write_image(frames[used], folder, job)
        for position, used in enumerate(nearest)
        if is_cut.get(position, True)
    }


def _write_image(source: Any, folder: str, job: Job) -> str:
    """It keeps its stored orientation and its EXIF tag, so that boxes still fit it."""
    options = replace(job.options, exif_orientation=True, resize="exact")
    picture, exif = decode_image(source, replace(job, options=options), lambda s: s), Image.Exif()
    image = Image.fromarray(picture.orientation.undo(np.asarray(picture.image)))
    if picture.orientation != UPRIGHT:
        tags = (tag for tag in range(2, 9) if from_exif(tag) == picture.orientation)
        exif[ExifTags.Base.Orientation] = next(tags)
    keywords: dict[str, Any] = {"exif": exif} if exif else {}
    return _store(source, folder, ".png", lambda draft: image.save(draft, "PNG", **keywords))


def _store(source: Any, folder: str, suffix: str, write: Callable[[Path], object]) -> str:
    """The name has only letters and digits from the record's, and a hash of the new content.

    So it cannot lead out of the folder, and a file of the same name is the same file.
    """
    stem = _NOT_IN_NAMES.sub("_", Path(describe(source)).stem).strip("_")[:_LONGEST_STEM]
    draft, digest = Path(folder, f".{uuid.uuid4().hex}.part"), hashlib.sha256()
    with stopping_on_faults(f"writing to {folder}"):
        try:
            write(draft)
            with draft.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
                os.fsync(file.fileno())
            return str(draft.replace(Path(folder, f"{stem}-{digest.hexdigest()[:20]}{suffix}")))
        finally:
            draft.unlink(missing_ok=True)
