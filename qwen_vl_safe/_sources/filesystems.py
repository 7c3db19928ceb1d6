"""``s3://``, ``hdfs://`` and every other scheme that fsspec knows."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from qwen_vl_safe._request.limits import check_download
from qwen_vl_safe._runtime.deadline import Deadline, in_background, result_by
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.download import (
    PASSING_STATUSES,
    PassingFaultError,
    chunks_of,
    spool,
    with_retries,
)
from qwen_vl_safe._sources.names import check_host, permitted_path
from qwen_vl_safe._sources.ranged import FIRST_BYTES, RangedBlob, changed
from qwen_vl_safe.errors import (
    BackendUnavailableError,
    DownloadError,
    InvalidElementError,
    LimitError,
    MediaNotFoundError,
    VisionError,
    is_machine_fault,
    summary_of,
)
from qwen_vl_safe.options import Options

_Result = TypeVar("_Result")

_MOST_BYTES_A_REQUEST = 32 << 20  # each is held in memory
# What the drivers call a version or a time of change.
_VALIDATORS = (
    *("VersionId", "ETag", "etag", "generation", "blob_id"),
    *("LastModified", "last_modified", "updated", "mtime"),
)


def open_fsspec_url(url: str, options: Options, deadline: Deadline, by_ranges: bool) -> Blob:
    def attempt() -> Blob:
        filesystem, path = _locate(url, options)
        if _is_a_cache(filesystem):
            filesystem = _within_the_cap(filesystem, path, options)
        elif by_ranges and "::" not in url:
            remote = _StoredObject(url, filesystem, path, deadline)
            if remote.size > FIRST_BYTES and remote.identity is not None:
                head = filesystem.cat_file(path, start=0, end=FIRST_BYTES)
                return RangedBlob(remote, head, options, deadline)
        with _open(filesystem, path) as file:
            return spool(chunks_of(file), getattr(file, "size", None), options, deadline)

    return with_retries(lambda: _call(attempt, url, deadline), deadline)


class _StoredObject:
    def __init__(self, url: str, filesystem: Any, path: str, deadline: Deadline) -> None:
        self._url, self._filesystem, self._path, self._deadline = url, filesystem, path, deadline
        self.size, self.identity = self._look_up()
        self._read_since_look_up = False

    @contextmanager
    def stream(self, start: int, stop: int) -> Iterator[Iterable[bytes]]:
        self._read_since_look_up = True
        starts = range(start, stop, _MOST_BYTES_A_REQUEST)
        yield (self._fetch(at, min(at + _MOST_BYTES_A_REQUEST, stop)) for at in starts)

    def check_unchanged(self) -> None:
        """A driver's ranged read does not say which version it is from, so this asks afterwards."""
        if self._read_since_look_up:
            self._read_since_look_up = False
            look_up = partial(_call, self._look_up, self._url, self._deadline)
            if with_retries(look_up, self._deadline) != (self.size, self.identity):
                raise changed()

    def _fetch(self, start: int, stop: int) -> bytes:
        read = partial(self._filesystem.cat_file, self._path, start=start, end=stop)
        data: bytes = _call(read, self._url, self._deadline)
        if len(data) != stop - start:
            self.check_unchanged()
            raise PassingFaultError(f"{len(data):,} bytes came for {stop - start:,}")
        return data

    def _look_up(self) -> tuple[int, str | None]:
        self._filesystem.invalidate_cache(self._path)
        info = self._filesystem.info(self._path)
        size, validators = int(info.get("size") or 0), [info.get(key) for key in _VALIDATORS]
        facts = repr((self._url, size, validators)).encode(errors="backslashreplace")
        return size, hashlib.sha256(facts).hexdigest() if any(validators) else None


def _open(filesystem: Any, path: str) -> Any:
    """An older fsspec keeps a cache's half-made copy, and would serve it from then on."""
    try:
        return filesystem.open(path, "rb")
    except Exception:
        find_copy = getattr(filesystem, "_check_file", None) if _is_a_cache(filesystem) else None
        if find_copy is not None and isinstance(copy := find_copy(path), str):
            Path(copy).unlink(missing_ok=True)
        raise


def _is_a_cache(filesystem: Any) -> bool:
    from fsspec.implementations.cached import CachingFileSystem

    return isinstance(filesystem, CachingFileSystem)


def _within_the_cap(cache: Any, path: str, options: Options) -> Any:
    """The filesystem to read from. A cache copies a file whole before it hands any of it over."""
    is_cached = getattr(cache, "_check_file", None)  # without it, the source is asked every time
    if is_cached is not None and is_cached(path):
        return cache
    if (size := cache.fs.size(path)) is None:
        return cache.fs  # only counting it as it comes can hold it to the cap
    check_download(size, options)
    return cache


def _call(work: Callable[[], _Result], url: str, deadline: Deadline) -> _Result:
    """On a thread of its own, since fsspec has no timeout that all its drivers honour."""
    try:
        return result_by(in_background(work), deadline, "downloading")
    except (VisionError, PassingFaultError):
        raise
    except FileNotFoundError as error:
        raise MediaNotFoundError("no such object") from error
    except ImportError as error:
        raise BackendUnavailableError(
            f"{url.partition(':')[0]}:// sources need fsspec and its driver for them "
            f"(pip install fsspec; for s3://, s3fs too): {error}"
        ) from error
    except Exception as error:  # each driver has error types of its own
        if is_machine_fault(error):
            raise
        if _may_pass(error):
            raise PassingFaultError(summary_of(error)) from error
        raise DownloadError(summary_of(error)) from error


def _may_pass(error: Exception) -> bool:
    """The HTTP driver's errors are aiohttp's, which carry a status or tell of a broken body."""
    broken = type(error).__name__ in ("ClientPayloadError", "ServerDisconnectedError")
    passing = getattr(error, "status", None) in PASSING_STATUSES
    return broken or passing or isinstance(error, (ConnectionError, TimeoutError))


def _locate(url: str, options: Options) -> tuple[Any, str]:
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    scheme = url.partition(":")[0]
    if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
        raise InvalidElementError(f"the scheme {scheme}:// is not known")
    restricted = options.allowed_hosts is not None or options.allowed_folders is not None
    if restricted and "::" in url:
        raise LimitError("a chained URL cannot be held to allowed_hosts or allowed_folders")
    if issubclass(fsspec.get_filesystem_class(scheme), LocalFileSystem):
        filesystem, path = fsspec.core.url_to_fs(url)
        return filesystem, permitted_path(path, options)
    check_host(url, options)
    filesystem, path = fsspec.core.url_to_fs(url)
    return filesystem, path
