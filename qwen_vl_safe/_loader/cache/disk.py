"""Gives a clip from disk, or has it loaded and stores it. Trouble with the folder costs a miss."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

from qwen_vl_safe._loader.cache import entry
from qwen_vl_safe._loader.cache.entry import Cached, TornEntryError
from qwen_vl_safe._loader.cache.folder import Folder
from qwen_vl_safe._loader.cache.keys import can_be_known, judged
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._runtime.logs import warn_once
from qwen_vl_safe.errors import is_from_signal_handler, safe_line

_logger = logging.getLogger("qwen_vl_safe")


def is_on(job: Job) -> bool:
    return job.options.cache_dir is not None and can_be_known(job)


def cached(
    key: str, job: Job, dtype: str, load: Callable[[], Cached], is_current: Callable[[], bool]
) -> Cached:
    assert job.options.cache_dir is not None
    folder = Folder(job.options.cache_dir)
    if (found := _read(folder, key, dtype)) is not None:
        return found
    with _sole_maker(folder, key, job) as draft:
        if (found := _read(folder, key, dtype)) is not None:
            return found  # made by the process that we waited for
        loaded, lasts = judged(load, is_current)
        if draft is not None and lasts:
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
