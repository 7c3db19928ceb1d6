"""The handlers that ask the memory or the disk before they load."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._loader.cache import disk
from qwen_vl_safe._loader.cache.entry import Cached
from qwen_vl_safe._loader.cache.keys import Result, can_be_known, key_in_memory, key_on_disk
from qwen_vl_safe._loader.cache.memory import Visit
from qwen_vl_safe._loader.handlers import (
    AudioHandler,
    FrameListHandler,
    ImageHandler,
    Media,
    VideoFileHandler,
    downloading_frames,
)
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import warn_of_overrun
from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._request.requests import FrameListRequest, VideoFileRequest
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.frame_folders import frames_in_folder
from qwen_vl_safe._sources.names import describe, is_inline
from qwen_vl_safe._sources.resolve import Opened, is_downloaded, open_source, whole_up_to
from qwen_vl_safe._video import files
from qwen_vl_safe.errors import MediaError, is_temporary

_Value = TypeVar("_Value")

_LONGEST_NAME = 1024
_SAMPLED_BYTES = 64


class CachedImage(ImageHandler):
    def load(self, job: Job) -> Result[Media]:
        def load_from(source: Any) -> Result[Media]:
            return ImageHandler(replace(self.request, source=source)).load(job)

        return reused(self.request.source, ("image", self.request.sizing), job, load_from)


class CachedSound(AudioHandler):
    def samples(self, job: Job) -> Result[NDArray[np.float32]]:
        request, picture = self.request, self.request.picture
        if isinstance(picture, FrameListRequest):
            return super().samples(job)
        if picture is not None and frames_in_folder(picture.source, job.options):
            return super().samples(job)

        def load_from(source: Any) -> Result[NDArray[np.float32]]:
            video = picture and replace(picture, source=source)
            inner = AudioHandler(replace(request, source=source, picture=video), self.rate)
            return inner.samples(job)

        what = ("sound", request.start_s, request.end_s, self.rate, picture and picture.sampling)
        return reused(request.source, what, job, load_from, is_video=picture is not None)


class CachedVideoFile(VideoFileHandler):
    def load(self, job: Job) -> Cached:
        request, what = self.request, ("video", self.request.sizing, self.request.sampling)

        def load_from(source: Any) -> Cached:
            return VideoFileHandler(replace(request, source=source)).load(job)

        if disk.is_on(job):
            with open_source(request.source, job.options, job.deadline, is_video=True) as blob:
                opened = Opened(describe(request.source), blob)
                result = _from_disk(opened, what, job, job.options.dtype, lambda: load_from(opened))
        else:
            result = reused(
                request.source, what, job, load_from, True, whole_up_to(request.element)
            )
        return _with_any_warning(result, request, request.source, job)


def read_at_source_size(request: VideoFileRequest, job: Job) -> Cached:
    def load_from(source: Any) -> Cached:
        return files.load_at_source_size(replace(request, source=source), job)

    what = ("video at source size", request.sampling)
    return reused(request.source, what, job, load_from, True, whole_up_to(request.element))


def read_by_index(
    video: files.VideoFile, what: object, job: Job, load: Callable[[], Cached]
) -> Cached:
    """8-bit frames of an open video. ``what`` says which, and at what size, as for a key."""
    if disk.is_on(job):
        return _from_disk(Opened(video.name, video.blob), what, job, "uint8", load)
    if not _reuses(job):
        return load()
    visit = Visit((video.name, video.blob.size, ascii(what)), job.options.reuse_bytes)
    if not visit.needs_a_key:
        return visit.load(load)
    # Decoding may teach the open video of damage or a wrong count, which a hit would not.
    timeline = video.timeline()
    if timeline.lost.any():
        return visit.load(load)
    video.blob.check_unchanged()

    def has_learnt_nothing() -> bool:
        return video.timeline() is timeline

    what = (video.name, what, len(timeline), timeline.numbering)
    return _from_memory(visit, video.blob, what, job, load, has_learnt_nothing)


def reused(
    source: Any,
    what: Hashable,
    job: Job,
    load_from: Callable[[Any], Result[_Value]],
    is_video: bool = False,
    whole_bytes: int = 0,
) -> Result[_Value]:
    """What ``load_from`` makes of the source, or has made of it lately.

    ``what`` says what it makes, as for a key. It may be given the source already opened.
    """
    hint = hint_of(source) if _reuses(job) else None
    if hint is None:
        return load_from(source)
    visit = Visit((hint, what), job.options.reuse_bytes)
    if not visit.needs_a_key:
        return visit.load(lambda: load_from(source))
    if visit.may_hit:  # then a remote video's identity may be all that is needed
        whole_bytes = 0
    with open_source(source, job.options, job.deadline, is_video, whole_bytes) as blob:
        opened = Opened(describe(source), blob)
        return _from_memory(visit, blob, (opened.name, what), job, lambda: load_from(opened))


def hint_of(source: Any) -> Hashable | None:
    """What equal sources have in common, in next to no time.

    It is None for what is decoded already, and for a stream, which may not bear a second reading.
    """
    source = unwrap(source)
    if isinstance(source, str) and len(source) <= _LONGEST_NAME:
        return source
    if type(source) is io.BytesIO and not source.closed:
        source = source.getvalue()
    if not isinstance(source, (str, bytes, bytearray)):
        return None
    middle = len(source) // 2
    sample = source[middle : middle + _SAMPLED_BYTES]
    return len(source), sample if isinstance(sample, str) else bytes(sample)


def _reuses(job: Job) -> bool:
    return job.options.reuse_bytes > 0 and can_be_known(job)


def _from_memory(
    visit: Visit,
    blob: Blob,
    what: object,
    job: Job,
    load: Callable[[], Result[_Value]],
    lasts: Callable[[], bool] = lambda: True,
) -> Result[_Value]:
    identity, version = blob.identity_in_process(), blob.identity()
    if identity is None:
        return visit.load(load)
    key = key_in_memory(job, identity, what)
    return visit.reuse(key, load, lambda: blob.identity() == version and lasts(), job.deadline)


def _from_disk(
    opened: Opened, what: object, job: Job, dtype: str, load: Callable[[], Cached]
) -> Cached:
    blob = opened.outcome
    assert isinstance(blob, Blob)
    identity, version = blob.content_identity(), blob.identity()
    if identity is None:
        return load()
    key = key_on_disk(job, identity, opened.name, what)
    return disk.cached(key, job, dtype, load, lambda: blob.identity() == version)


class CachedFrameList(FrameListHandler):
    def load(self, job: Job) -> Cached:
        return _with_any_warning(self._load(job), self.request, self.request.frames, job)

    def _load(self, job: Job) -> Cached:
        frames, load = self.request.frames, super().load
        is_kept = disk.is_on(job) or _reuses(job)
        if not (is_kept and self.fetch_frame is None and len(frames) and _are_files(frames)):
            return load(job)
        if disk.is_on(job):
            return self._by_key(job, None)
        hint = (len(frames), hint_of(frames[0]), hint_of(frames[-1]), self.request.sizing)
        # For a key, all the frames must be downloaded before any is decoded.
        visit = Visit(hint, job.options.reuse_bytes, not any(map(is_downloaded, frames)))
        if not visit.needs_a_key:
            return visit.load(lambda: load(job))
        return self._by_key(job, visit)

    def _by_key(self, job: Job, visit: Visit | None) -> Cached:
        """From the memory, or without a visit to that, from the disk."""
        request = self.request
        with ExitStack() as stack:
            with downloading_frames(request, job):
                frames = [_fetched(frame, job, stack) for frame in request.frames]

            def load() -> Cached:
                return FrameListHandler(replace(request, frames=frames)).load(job)

            def identities() -> list[str | None]:
                return [_identity(frame, job, in_process=visit is not None) for frame in frames]

            def is_current() -> bool:
                return identities() == before

            before = identities()
            if None in before:
                return load()
            timing = (request.sample_fps, request.raw_fps, request.sample)
            what = (before, [describe(frame) for frame in frames], request.sizing, timing)
            if visit is not None:
                return visit.reuse(key_in_memory(job, what), load, is_current, job.deadline)
            return disk.cached(key_on_disk(job, what), job, job.options.dtype, load, is_current)


def _with_any_warning(
    result: Cached, request: VideoFileRequest | FrameListRequest, source: Any, job: Job
) -> Cached:
    clip = result[0]
    warn_of_overrun(request.sizing, clip.size, len(clip.frames), describe(source), job)
    return result


def _are_files(frames: Any) -> bool:
    """Whether every frame is a file. Decoded frames gain little, and may change at any time."""
    return all(isinstance(unwrap(frame), (str, bytes, type(None))) for frame in frames)


def _fetched(frame: Any, job: Job, stack: ExitStack) -> Any:
    """Downloads a remote source once, for both the key and the load."""
    if not is_downloaded(frame):
        return frame
    try:
        blob = stack.enter_context(open_source(frame, job.options, job.deadline))
    except MediaError as error:
        return Opened(describe(frame), error)
    return Opened(describe(frame), blob)


def _identity(frame: Any, job: Job, in_process: bool) -> str | None:
    source = unwrap(frame)
    if isinstance(source, Opened):  # a download that failed may work next time
        return source.outcome.content_identity() if isinstance(source.outcome, Blob) else None
    if isinstance(source, str) and is_inline(source):
        return hashlib.sha256(source.encode(errors="backslashreplace")).hexdigest()
    try:
        with open_source(source, job.options, job.deadline) as blob:
            return blob.identity_in_process() if in_process else blob.content_identity()
    except MediaError as error:  # the load meets it again, and repairs or refuses
        return None if is_temporary(error) else repr(error)
