"""The handlers for video files and frame lists, with the cache in front of their ``load``."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from qwen_vl_safe._engine.cache.entry import Cached
from qwen_vl_safe._engine.cache.keys import can_be_known, key_for
from qwen_vl_safe._engine.cache.lookup import cached
from qwen_vl_safe._engine.handlers import FrameListHandler, VideoFileHandler, downloading_frames
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.describe import describe
from qwen_vl_safe._sources.forms import is_inline
from qwen_vl_safe._sources.resolve import Opened, is_downloaded, open_source
from qwen_vl_safe._video.files import VideoFile
from qwen_vl_safe.errors import MediaError


def uses_cache(job: Job) -> bool:
    return job.options.cache_dir is not None and can_be_known(job)


class CachedVideoFile(VideoFileHandler):
    def load(self, job: Job) -> Cached:
        request = self.request
        if not uses_cache(job):
            return super().load(job)
        with open_source(request.source, job.options, job.deadline, is_video=True) as blob:
            opened = Opened(describe(request.source), blob)
            inner = VideoFileHandler(replace(request, source=opened))
            what = (opened.name, request.sizing, request.sampling)
            return _of_blob(blob, what, job, job.options.dtype, lambda: inner.load(job))


def read_by_index(
    video: VideoFile, indices: list[int], job: Job, load: Callable[[], Cached]
) -> Cached:
    """Frames of an open video, at source size."""
    if not uses_cache(job):
        return load()
    return _of_blob(video.blob, (video.name, indices), job, "uint8", load)


def _of_blob(blob: Blob, what: object, job: Job, dtype: str, load: Callable[[], Cached]) -> Cached:
    if (identity := blob.content_identity()) is None:
        return load()
    return cached(key_for(job, identity, what), job, dtype, load)


class CachedFrameList(FrameListHandler):
    def load(self, job: Job) -> Cached:
        request = self.request
        if not uses_cache(job) or self.fetch_frame is not None or not _are_files(request.frames):
            return super().load(job)
        with ExitStack() as stack:
            with downloading_frames(request, job):
                frames = [_fetched(frame, job, stack) for frame in request.frames]
            inner = FrameListHandler(replace(request, frames=frames))

            def identities() -> list[str | None]:
                return [_identity(frame, job) for frame in frames]

            if None in (before := identities()):
                return inner.load(job)
            names = [describe(frame) for frame in frames]
            key = key_for(job, before, names, request.sizing, request.sample_fps, request.raw_fps)
            return cached(
                key, job, job.options.dtype, lambda: inner.load(job), lambda: identities() == before
            )


def _are_files(frames: Any) -> bool:
    """Frames that are decoded already gain little, and may change at any time."""
    return all(isinstance(unwrap(frame), (str, bytes, type(None))) for frame in frames)


def _fetched(frame: Any, job: Job, stack: ExitStack) -> Any:
    """A download is needed for the key, and must not be repeated for the load."""
    if not is_downloaded(frame):
        return frame
    try:
        blob = stack.enter_context(open_source(frame, job.options, job.deadline))
    except MediaError as error:
        return Opened(describe(frame), error)
    return Opened(describe(frame), blob)


def _identity(frame: Any, job: Job) -> str | None:
    source = unwrap(frame)
    if isinstance(source, Opened):  # a download that failed may work next time
        return source.outcome.content_identity() if isinstance(source.outcome, Blob) else None
    if isinstance(source, str) and is_inline(source):
        return hashlib.sha256(source.encode(errors="backslashreplace")).hexdigest()
    try:
        with open_source(source, job.options, job.deadline) as blob:
            return blob.content_identity()
    except MediaError as error:  # the load meets it again, and repairs or refuses
        return repr(error)
