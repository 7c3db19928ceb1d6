"""``s3://``, ``hdfs://`` and every other scheme that fsspec knows.

Drivers differ in all that fsspec leaves open, and in some of what it does not. So a range is used
only if it has the right length, and any trouble with ranges leads to a plain download.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from requests.structures import CaseInsensitiveDict

from qwen_vl_safe._request.limits import check_download
from qwen_vl_safe._runtime.deadline import DOWNLOADING, Deadline, in_background, result_by
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.download import (
    TemporaryFaultError,
    chunks_of,
    is_temporary_status,
    printable,
    requested_wait_s,
    spooled,
    with_retries,
)
from qwen_vl_safe._sources.http import open_http
from qwen_vl_safe._sources.http_client import Address
from qwen_vl_safe._sources.names import check_host, permitted_path
from qwen_vl_safe._sources.prefetch import Wanted
from qwen_vl_safe._sources.ranged import HEAD_BYTES, RangedBlob, RangesInDoubtError, object_changed
from qwen_vl_safe._sources.store_addresses import web_address
from qwen_vl_safe.errors import (
    BackendUnavailableError,
    DownloadError,
    InvalidElementError,
    LimitError,
    MediaNotFoundError,
    VisionError,
    error_chain,
    is_machine_fault,
    is_temporary_os_error,
    summary_of,
)
from qwen_vl_safe.options import Options

_Result = TypeVar("_Result")

_MOST_BYTES_A_REQUEST = 16 << 20  # each is held in memory
_CONNECTIONS = 8
# What the drivers call a version or a time of change.
_VALIDATORS = (
    *("VersionId", "ETag", "etag", "generation", "blob_id"),
    *("LastModified", "last_modified", "updated", "mtime"),
)
# The classes under which aiohttp, botocore, httpx, requests and Azure report a broken connection.
_BROKEN_CONNECTIONS = {
    *("ClientPayloadError", "ClientConnectionError", "HTTPClientError", "IncompleteReadError"),
    *("TransportError", "ConnectionError", "ChunkedEncodingError", "Timeout", "TimeoutError"),
    *("ServiceRequestError", "ServiceResponseError"),
}


def open_fsspec_url(wanted: Wanted, options: Options, deadline: Deadline) -> Blob:
    url = wanted.url

    def attempt() -> Blob | Address:
        filesystem, path = _locate(url, options)
        if _is_a_cache(filesystem):
            return _download(_within_the_cap(filesystem, path, options), path, options, deadline)
        if (address := web_address(filesystem, path)) is not None:
            return address
        if wanted.by_ranges and "::" not in url:
            remote = _StoredObject(url, filesystem, path, options, deadline)
            if (blob := remote.open_by_ranges(wanted.whole_up_to)) is not None:
                return blob
        return _download(filesystem, path, options, deadline)

    opened = with_retries(lambda: _call(attempt, url, deadline), deadline)
    if isinstance(opened, Blob):
        return opened
    # The bucket was held to allowed_hosts. Its endpoint is the driver's own setting.
    return open_http(opened, wanted, replace(options, allowed_hosts=None), deadline)


class _StoredObject:
    def __init__(
        self, url: str, filesystem: Any, path: str, options: Options, deadline: Deadline
    ) -> None:
        from fsspec.implementations.arrow import ArrowFSWrapper

        self._url, self._filesystem, self._path = url, filesystem, path
        self._options, self._deadline = options, deadline
        # fsspec does not promise that threads may share a driver. These two kinds are made for it.
        is_shareable = filesystem.async_impl or isinstance(filesystem, ArrowFSWrapper)
        self.connections = _CONNECTIONS if is_shareable else 1
        self.size, self.identity = self._look_up()
        self._read_since_look_up = False
        self._idle_files: list[Any] = []

    def open_by_ranges(self, whole_up_to: int) -> Blob | None:
        """A blob that fetches ranges; None if the driver cannot, or cannot tell versions apart."""
        if self.size <= HEAD_BYTES or self.identity is None:
            return None
        is_small = self.size <= min(whole_up_to, self._options.max_download_bytes)
        head_bytes = min(self.size, _MOST_BYTES_A_REQUEST) if is_small else HEAD_BYTES
        try:
            head = self._fetch(0, head_bytes)
        except RangesInDoubtError:
            self.close()
            return None
        blob = RangedBlob(self, head, self._options, self._deadline)
        blob.is_read_in_parts &= not is_small
        return blob

    @contextmanager
    def stream(self, start: int, stop: int) -> Iterator[Iterable[bytes]]:
        starts = range(start, stop, _MOST_BYTES_A_REQUEST)
        yield (self._fetch(at, min(at + _MOST_BYTES_A_REQUEST, stop)) for at in starts)

    def download(self) -> Blob:
        work = partial(_download, self._filesystem, self._path, self._options, self._deadline)
        return with_retries(partial(_call, work, self._url, self._deadline), self._deadline)

    def check_unchanged(self) -> None:
        """A driver's ranged read does not say which version it is from, so this asks afterwards."""
        if self._read_since_look_up:
            look_up = partial(_call, self._look_up, self._url, self._deadline)
            if with_retries(look_up, self._deadline) != (self.size, self.identity):
                raise object_changed()
            self._read_since_look_up = False

    def close(self) -> None:
        while self._idle_files:
            self._idle_files.pop().close()

    def _fetch(self, start: int, stop: int) -> bytes:
        self._read_since_look_up = True
        try:
            data = _call(partial(self._read, start, stop), self._url, self._deadline)
        except DownloadError as error:  # such as a file that cannot seek
            raise RangesInDoubtError from error
        # Some drivers take the end of a range as its last byte.
        if not stop - start <= len(data) <= min(stop + 1, self.size) - start:
            raise RangesInDoubtError
        return data[: stop - start]

    def _read(self, start: int, stop: int) -> bytes:
        """Reads a range by the driver's most direct call.

        An asynchronous driver builds its files on ``cat_file``, and the others build ``cat_file``
        on their files.
        """
        if self._filesystem.async_impl:
            return bytes(self._filesystem.cat_file(self._path, start=start, end=stop))
        try:
            file = self._idle_files.pop()
        except IndexError:
            file = _open_unbuffered(self._filesystem, self._path)
        try:
            file.seek(start)
            data = bytes(file.read(stop - start))
        except BaseException:
            file.close()
            raise
        self._idle_files.append(file)
        return data

    def _look_up(self) -> tuple[int, str | None]:
        _forget_listings(self._filesystem, self._path)
        info = self._filesystem.info(self._path)
        size, validators = int(info.get("size") or 0), [info.get(key) for key in _VALIDATORS]
        facts = ascii((self._url, size, validators)).encode()
        return size, hashlib.sha256(facts).hexdigest() if any(validators) else None


def _forget_listings(filesystem: Any, path: str) -> None:
    """A driver may take a file's size from a listing of its folder, however old that is."""
    filesystem.invalidate_cache(path)
    filesystem.invalidate_cache(filesystem._parent(path))


def _open_unbuffered(filesystem: Any, path: str) -> Any:
    """A file would otherwise fetch megabytes beyond each read."""
    try:
        return filesystem.open(path, "rb", cache_type="none")
    except TypeError:  # a driver whose files have no buffer need not know the keyword
        return filesystem.open(path, "rb")


def _download(filesystem: Any, path: str, options: Options, deadline: Deadline) -> Blob:
    _forget_listings(filesystem, path)
    with _open(filesystem, path) as file:
        size = getattr(file, "size", None)  # in some drivers it is a method
        return spooled(chunks_of(file), size if isinstance(size, int) else None, options, deadline)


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
    """Calls the driver on a thread, since fsspec has no timeout that all its drivers honour."""
    try:
        return result_by(in_background(work), deadline, DOWNLOADING)
    except (VisionError, TemporaryFaultError, RangesInDoubtError):
        raise
    except FileNotFoundError as error:
        raise MediaNotFoundError("no such object") from printable(error)
    except ImportError as error:
        raise BackendUnavailableError(
            f"{url.partition(':')[0]}:// sources need fsspec and its driver for them "
            f"(pip install fsspec; for s3://, s3fs too): {error}"
        ) from error
    except Exception as error:  # each driver has error types of its own
        if is_machine_fault(error):
            raise
        raise _translated(error) from printable(error)


def _translated(error: Exception) -> Exception:
    """Drivers wrap their HTTP library's errors, often in EIO. The status inside tells more."""
    links = list(error_chain(error))
    for link in links:
        # This comes first, since aiohttp gives the cause of a short body the status 400.
        if _BROKEN_CONNECTIONS.intersection(kind.__name__ for kind in type(link).__mro__):
            return TemporaryFaultError(summary_of(error))
        if (answer := _answer_in(link)) is not None:
            if is_temporary_status(answer[0]):
                return TemporaryFaultError(summary_of(error), requested_wait_s(*answer))
            return DownloadError(summary_of(error))
    if any(map(is_temporary_os_error, links)):
        return TemporaryFaultError(summary_of(error))
    return DownloadError(summary_of(error))


def _answer_in(error: BaseException) -> tuple[int, Mapping[str, str]] | None:
    """The status and headers of the failed HTTP response that an error carries."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):  # botocore's
        facts = response.get("ResponseMetadata", {})
        codes, headers = [facts.get("HTTPStatusCode")], facts.get("HTTPHeaders")
    else:
        holder = error if response is None else response
        codes = [getattr(holder, name, None) for name in ("status", "status_code", "code")]
        headers = getattr(holder, "headers", None)
    code = next((each for each in codes if isinstance(each, int) and 400 <= each < 600), None)
    return None if code is None else (code, CaseInsensitiveDict(headers or {}))


def check_url(url: str, options: Options) -> None:
    """Raises unless the scheme is known and the allow-lists admit what the URL names."""
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    scheme = url.partition(":")[0]
    if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
        raise InvalidElementError(f"the scheme {scheme}:// is not known")
    restricted = options.allowed_hosts is not None or options.allowed_folders is not None
    if restricted and "::" in url:
        raise LimitError("a chained URL cannot be checked against allowed_hosts or allowed_folders")
    if issubclass(fsspec.get_filesystem_class(scheme), LocalFileSystem):
        permitted_path(fsspec.core.url_to_fs(url)[1], options)
    else:
        check_host(url, options)


def _locate(url: str, options: Options) -> tuple[Any, str]:
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    check_url(url, options)
    filesystem, path = fsspec.core.url_to_fs(url)
    if isinstance(filesystem, LocalFileSystem):
        path = permitted_path(path, options)  # with its links resolved
    return filesystem, path
