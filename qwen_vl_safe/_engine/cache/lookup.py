"""Gives the cached clip, or has it loaded and stores it. Trouble with the cache costs a miss."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

from qwen_vl_safe._engine.cache import entry
from qwen_vl_safe._engine.cache.entry import Cached, TornEntryError
from qwen_vl_safe._engine.cache.folder import Folder
from qwen_vl_safe._request.job import Job
from qwen_vl_safe.errors import safe_line

_logger = logging.getLogger("qwen_vl_safe")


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
        loaded = load()
        # Which backend failed says more about this machine and moment than about the file.
        fell_back = any(repair.kind == "backend_fallback" for repair in loaded[1])
        if draft is not None and not fell_back and is_current():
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
        _warn_once(str(folder.path), getattr(error, "strerror", None) or str(error))


@functools.lru_cache(maxsize=16)
def _warn_once(folder: str, reason: str) -> None:
    _logger.warning("the cache in %s is not fully usable: %s", safe_line(folder), safe_line(reason))
