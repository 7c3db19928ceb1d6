"""Opens an http(s) URL: whole, or by ranges where that is wanted and the server has them."""

from __future__ import annotations

import hashlib
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import requests

from qwen_vl_safe._request.limits import check_download
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob, MemoryBlob
from qwen_vl_safe._sources.download import (
    CHUNK_BYTES,
    Spool,
    TemporaryFaultError,
    spooled,
    with_retries,
)
from qwen_vl_safe._sources.http_client import Address, Client, is_encoded
from qwen_vl_safe._sources.prefetch import Wanted
from qwen_vl_safe._sources.ranged import HEAD_BYTES, RangedBlob, RangesInDoubtError
from qwen_vl_safe.options import Options

_PARTIAL = 206
_CONTENT_RANGE = re.compile(r"bytes (\d{1,14})-(\d{1,14})/(\d{1,13})")
_CONNECTIONS = 16
_FINGERPRINT_BYTES = 4096
# The query parameters with which S3, Google, Azure, Alibaba and the common CDNs sign a URL.
_SIGNING_PARAMETER = re.compile(
    r"(x-amz-|x-goog-|x-oss-)?(signature|credential|date|expires|security-token)"
    r"|(aws|oss)accesskeyid|googleaccessid|policy|key-pair-id|auth_key|token"
    r"|sig|se|st|sk[et]",
    re.IGNORECASE,
)


class _Extent(NamedTuple):
    start: int
    stop: int
    size: int  # of the whole object


def open_http(address: Address, wanted: Wanted, options: Options, deadline: Deadline) -> Blob:
    client = Client(address, options, deadline)
    if wanted.by_ranges:
        first_bytes = max(HEAD_BYTES, int(min(wanted.whole_up_to, options.max_download_bytes)))
        with suppress(RangesInDoubtError):
            return with_retries(lambda: _open_by_ranges(client, first_bytes), deadline)
    return _download(client)


def _open_by_ranges(client: Client, first_bytes: int) -> Blob:
    """An object that fits in the first request is read to its end, and needs no second one.

    Of a larger MP4 only the head is read, since its index will tell what else is needed.
    """
    blob = None
    with ExitStack() as on_failure:
        try:
            with client.answer((0, first_bytes)) as response:
                if _is_all_of_it(response):  # the server has no ranges
                    return _body_of(client, response, first_bytes)
                extent = _extent(response, 0)
                chunks = response.iter_content(CHUNK_BYTES)
                head = _first_bytes(chunks, HEAD_BYTES)
                if len(head) > extent.stop:
                    raise RangesInDoubtError
                if len(head) == extent.size <= HEAD_BYTES:
                    check_download(len(head), client.limits)
                    return MemoryBlob(head)
                remote = _WebObject(client, extent.size, _validator(response), head)
                blob = RangedBlob(remote, head, client.limits, client.deadline)
                on_failure.enter_context(blob)
                if extent.size <= first_bytes or not blob.is_read_in_parts:
                    blob.extend_head(chunks)
        except TemporaryFaultError:
            if blob is None:  # or else what is missing is fetched when it is needed
                raise
        on_failure.pop_all()
    return blob


def _body_of(client: Client, response: requests.Response, asked_bytes: int) -> Blob:
    chunks = response.iter_content(CHUNK_BYTES)
    blob = spooled(chunks, _promised_bytes(response), client.limits, client.deadline)
    if blob.size == asked_bytes:  # it may be the range after all, without the headers that say so
        blob.close()
        raise RangesInDoubtError
    return blob


def _first_bytes(chunks: Iterator[bytes], at_least: int) -> bytes:
    head = b""
    while len(head) < at_least and (chunk := next(chunks, b"")):
        head += chunk
    return head


def _download(client: Client) -> Blob:
    """One plain GET. If it breaks off, the next asks for the rest, as long as that works."""
    can_resume = True
    size: int | None = None
    validator: str | None = None

    def attempt() -> None:
        nonlocal size, validator, can_resume
        try:
            while can_resume and size and validator and 0 < (start := spool.size) < size:
                with _range_of(client, start, size, size, validator) as chunks:
                    spool.extend(chunks, None)
                if spool.size == size:
                    return
                if spool.size == start:
                    raise RangesInDoubtError
        except RangesInDoubtError:
            can_resume = False
        spool.clear()
        with client.answer() as response:
            if not _is_all_of_it(response):
                raise TemporaryFaultError("the server sent only a part of it")
            size, validator = _promised_bytes(response), _validator(response)
            spool.extend(response.iter_content(CHUNK_BYTES), size)

    with closing(Spool(client.limits, client.deadline)) as spool:
        with_retries(attempt, client.deadline, progress=lambda: spool.size)
        return spool.blob()


class _WebObject:
    connections = _CONNECTIONS

    def __init__(self, client: Client, size: int, validator: str | None, head: bytes) -> None:
        self._client, self._validator, self.size = client, validator, size
        fingerprint = zlib.crc32(head[:_FINGERPRINT_BYTES])
        facts = ascii((_unsigned(client.url), size, validator, fingerprint))
        self.identity = validator and hashlib.sha256(facts.encode()).hexdigest()

    def stream(self, start: int, stop: int) -> AbstractContextManager[Iterable[bytes]]:
        return _range_of(self._client, start, stop, self.size, self._validator)

    def download(self) -> Blob:
        return _download(self._client)

    def check_unchanged(self) -> None:
        """Every response has been held against the first."""

    def close(self) -> None:
        """The connections belong to the process."""


@contextmanager
def _range_of(
    client: Client, start: int, stop: int, size: int, validator: str | None
) -> Iterator[Iterable[bytes]]:
    """Requests a range, and raises unless the answer has this size and validator."""
    with client.answer((start, stop)) as response:
        extent = _extent(response, start)
        if extent.stop > stop or (extent.size, _validator(response)) != (size, validator):
            raise RangesInDoubtError
        yield response.iter_content(CHUNK_BYTES)


def _stated_extent(response: requests.Response) -> _Extent | None:
    found = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "").strip())
    return _Extent(int(found[1]), int(found[2]) + 1, int(found[3])) if found else None


def _extent(response: requests.Response, start: int) -> _Extent:
    """The range that a partial response holds. It raises unless that starts at ``start``."""
    extent = _stated_extent(response)
    if response.status_code != _PARTIAL or extent is None or is_encoded(response):
        raise RangesInDoubtError
    adds_up = response.raw.length_remaining in (None, extent.stop - extent.start)
    if not (adds_up and start == extent.start < extent.stop <= extent.size):
        raise RangesInDoubtError
    return extent


def _is_all_of_it(response: requests.Response) -> bool:
    """Whether the response is the whole object. Some servers send a part under status 200."""
    if "Range" in response.request.headers:
        return response.status_code != _PARTIAL and "Content-Range" not in response.headers
    extent = _stated_extent(response)
    return extent is None or extent.stop - extent.start >= extent.size


def _promised_bytes(response: requests.Response) -> int | None:
    return None if is_encoded(response) else response.raw.length_remaining


def _validator(response: requests.Response) -> str | None:
    return response.headers.get("ETag") or response.headers.get("Last-Modified")


def _unsigned(url: str) -> tuple[str, list[str]]:
    """The URL without its signature, which names the object however often it is signed anew."""
    parts = urlsplit(url)
    parameters = parts.query.split("&")
    naming = [each for each in parameters if not _SIGNING_PARAMETER.fullmatch(each.split("=")[0])]
    return parts._replace(query="").geturl(), naming
