"""Opens an http(s) URL: whole, or by ranges where that is wanted and the server has them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import requests

from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources import http
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.download import CHUNK_BYTES, with_retries
from qwen_vl_safe._sources.ranged import FIRST_BYTES, RangedBlob, changed
from qwen_vl_safe.errors import DownloadError
from qwen_vl_safe.options import Options

_PARTIAL = 206
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


def open_url(url: str, options: Options, deadline: Deadline, by_ranges: bool) -> Blob:
    client = http.Client(url, options, deadline)

    def whole() -> Blob:
        with client.answer() as response:
            return client.body(response)

    def head_first() -> Blob | None:
        with client.answer(_asking_for(0, FIRST_BYTES)) as response:
            if response.status_code not in (_PARTIAL, http.RANGE_NOT_SATISFIABLE):
                return client.body(response)  # the server has no ranges
            if (extent := _extent(response)) is None or extent[0] != 0:
                return None
            body = client.body(response)
        if body.size >= extent[1]:
            return body
        with body:
            remote = _WebObject(client, url, extent[1], _validator(response))
            return RangedBlob(remote, body.read(), options, deadline)

    blob = with_retries(head_first, deadline) if by_ranges else None
    return blob or with_retries(whole, deadline)


class _WebObject:
    def __init__(self, client: http.Client, url: str, size: int, validator: str | None) -> None:
        self._client, self._validator, self.size = client, validator, size
        facts = repr((url, size, validator)).encode(errors="backslashreplace")
        self.identity = validator and hashlib.sha256(facts).hexdigest()

    @contextmanager
    def stream(self, start: int, stop: int) -> Iterator[Iterable[bytes]]:
        with self._client.answer(_asking_for(start, stop)) as response:
            if response.status_code == http.RANGE_NOT_SATISFIABLE:
                raise changed()
            # One server of several behind an address may send it all.
            first, size = _extent(response) or (0, response.raw.length_remaining or self.size)
            if (size, _validator(response)) != (self.size, self._validator):
                raise changed()
            if first > start or (response.status_code == _PARTIAL and not _extent(response)):
                raise DownloadError("the server sends other bytes than those asked for")
            yield _cut(response.iter_content(CHUNK_BYTES), start - first, stop - first)

    def check_unchanged(self) -> None:
        """Every response has been held against the first."""


def _cut(chunks: Iterable[bytes], start: int, stop: int) -> Iterator[bytes]:
    """It reads a body of the right length to its end, which lets the connection be reused."""
    position = 0
    for chunk in chunks:
        if position >= stop:
            return
        yield chunk[max(0, start - position) : stop - position]
        position += len(chunk)


def _asking_for(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def _extent(response: requests.Response) -> tuple[int, int] | None:
    """Where a partial response starts, and the whole object's size."""
    found = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "").strip())
    if response.status_code != _PARTIAL or found is None or http.is_encoded(response):
        return None
    return int(found[1]), int(found[2])


def _validator(response: requests.Response) -> str | None:
    return response.headers.get("ETag") or response.headers.get("Last-Modified")
