"""Gives the cached clip, or has it loaded and stores it. Trouble with the cache costs a miss."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import logging
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, BinaryIO

import PIL
import torch

from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._loader.cache import entry
from qwen_vl_safe._loader.cache.entry import Cached, TornEntryError
from qwen_vl_safe._loader.cache.folder import Folder
from qwen_vl_safe._loader.handlers import FrameListHandler, VideoFileHandler, downloading_frames
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe._runtime.signals import keeping_interrupts
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.names import describe, is_inline
from qwen_vl_safe._sources.resolve import Opened, is_downloaded, open_source
from qwen_vl_safe._video.files import VideoFile
from qwen_vl_safe.errors import (
    MediaError,
    is_from_signal_handler,
    is_passing,
    noting_passing_faults,
    safe_line,
)

# The others are all in the key, limits too. So a hit is never something that a limit would refuse.
_NO_EFFECT_ON_OUTPUT = (
    *("cache_dir", "cache_max_bytes", "isolate", "kernels"),
    *("on_unreadable", "threads", "timeout_s"),
)
_DECODERS = ("av", "torchcodec", "decord", "torchvision", "pillow-heif", "numpy")

_logger = logging.getLogger("qwen_vl_safe")


def uses_cache(job: Job) -> bool:
    return job.options.cache_dir is not None and _can_be_known(job)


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


def read_by_index(video: VideoFile, what: object, job: Job, load: Callable[[], Cached]) -> Cached:
    """8-bit frames of an open video. ``what`` says which, and at what size, as for ``key_for``."""
    if not uses_cache(job):
        return load()
    return _of_blob(video.blob, (video.name, what), job, "uint8", load)


def _of_blob(blob: Blob, what: object, job: Job, dtype: str, load: Callable[[], Cached]) -> Cached:
    if (identity := blob.content_identity()) is None:
        return load()
    key = key_for(job, identity, what)
    return cached(key, job, dtype, load, lambda: blob.content_identity() == identity)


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
            timing = (request.sample_fps, request.raw_fps, request.sample)
            key = key_for(job, before, names, request.sizing, timing)
            return cached(
                key, job, job.options.dtype, lambda: inner.load(job), lambda: identities() == before
            )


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
        return None if is_passing(error) else repr(error)


def _can_be_known(job: Job) -> bool:
    """Whether the result can be cached. That of a function that a host has replaced cannot."""
    return job.rules == job.rules.without_functions()


def key_for(job: Job, *what: object) -> str:
    """``what`` names the source and the request, in values whose ``repr`` says all about them."""
    options = [
        (each.name, getattr(job.options, each.name))
        for each in fields(job.options)
        if each.name not in _NO_EFFECT_ON_OUTPUT
    ]
    if job.options.resize == "fast":  # only the exact mode has the same bits without the kernels
        options.append(("kernels", job.options.kernels and not why_unavailable()))
    facts = (_software(), options, job.rules, job.factor, job.backends, job.rendering, what)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


@functools.cache
def _software() -> str:
    """The software that decides a result.

    It takes our code itself and not its version number, since users pin commits.
    """
    package, code = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".c", ".h"):
            code.update(path.read_bytes())
    decoders = [
        (name, found.version)
        for name in _DECODERS
        for found in importlib.metadata.distributions(name=name)
    ]
    # torch's float resize rounds differently with each instruction set.
    machine = (platform.machine(), torch.backends.cpu.get_cpu_capability())
    return repr((code.hexdigest(), torch.__version__, PIL.__version__, decoders, machine))


def cached(
    key: str,
    job: Job,
    dtype: str,
    load: Callable[[], Cached],
    is_current: Callable[[], bool] = lambda: True,
) -> Cached:
    """``is_current`` is asked after a load: whether the source is still the one in the key."""
    assert job.options.cache_dir is not None
    folder = Folder(job.options.cache_dir)
    if (found := _read(folder, key, dtype)) is not None:
        return found
    with _sole_maker(folder, key, job) as draft:
        if (found := _read(folder, key, dtype)) is not None:
            return found  # made by the process that we waited for
        # A library may swallow a signal handler's exception, and take it for damage.
        with noting_passing_faults() as faults, keeping_interrupts():
            loaded = load()
        # Which backend failed says more about this machine and moment than about the file.
        fell_back = any(repair.kind == "backend_fallback" for repair in loaded[1])
        if draft is not None and not fell_back and not faults and is_current():
            with _tolerating(folder):
                _store(folder, key, draft, loaded, job.options.cache_max_bytes)
        return loaded


def _read(folder: Folder, key: str, dtype: str) -> Cached | None:
    found = None
    with _tolerating(folder):
        try:
            with folder.entry(key).open("rb", buffering=0) as file:
                found = entry.read(file, key, dtype)
        except FileNotFoundError:
            return None
        except TornEntryError as error:
            _logger.info("a cache entry is made anew, since %s", error)
            return None
        folder.count_hit(key)
    return found


def _store(folder: Folder, key: str, draft: BinaryIO, loaded: Cached, most_bytes: int) -> None:
    if folder.count_miss_and_reserve(draft, entry.size_of(loaded), most_bytes):
        entry.write(draft, key, loaded)
        draft.truncate()
        folder.publish(key)


@contextmanager
def _sole_maker(folder: Folder, key: str, job: Job) -> Iterator[BinaryIO | None]:
    """The draft to write to; None if there can be none, or its holder is stuck."""
    stack, draft, start = ExitStack(), None, time.monotonic()
    with _tolerating(folder):
        draft = stack.enter_context(folder.draft(key, patience_s=job.deadline.remaining() / 2))
    job.deadline.postpone(time.monotonic() - start)  # another's slowness must not fail this item
    try:
        yield draft
    finally:
        with _tolerating(folder), stack:
            if draft is not None:
                folder.discard_draft(key, draft)


@contextmanager
def _tolerating(folder: Folder) -> Iterator[None]:
    try:
        yield
    except (OSError, ImportError) as error:  # the latter: a system without file locks
        if is_from_signal_handler(error):
            raise
        reason = getattr(error, "strerror", None) or str(error)
        warn_once(safe_line(f"the cache in {folder.path} is not fully usable: {reason}"))
