"""Opens an http(s) URL: whole, or by ranges where that is wanted and the server has them.

Each process has one pool of connections. Every request runs under its item's deadline, and every
failure comes out as one of our own errors.
"""

from __future__ import annotations

import email.utils
import functools
import hashlib
import os
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import requests
import requests.adapters
import requests.utils
import urllib3.exceptions

from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.download import (
    CHUNK_BYTES,
    PASSING_STATUSES,
    PassingFaultError,
    spool,
    with_retries,
)
from qwen_vl_safe._sources.names import check_host
from qwen_vl_safe._sources.ranged import FIRST_BYTES, RangedBlob, changed
from qwen_vl_safe.errors import (
    BackendUnavailableError,
    DownloadError,
    MediaNotFoundError,
    VisionError,
    is_machine_fault,
    summary_of,
)
from qwen_vl_safe.options import Options

_KEPT_PER_HOST = 32


_STALL_S = 30.0  # a silent connection is dropped and tried again
_ABSENT = (404, 410)
RANGE_NOT_SATISFIABLE = 416


_PARTIAL = 206
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class Watchdog:
    """Shuts down, at the deadline, the connection that the thread inside it is using.

    A socket's timeout bounds one read only, so a server that drips bytes would outlast it.
    """

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._connection: Any = None
        self._socket: Any = None
        self._timer = threading.Timer(deadline.remaining(), self._cut)
        self._timer.daemon = True

    def __enter__(self) -> None:
        self._timer.start()
        self._token = _WATCHDOG.set(self)

    def __exit__(self, *_: object) -> None:
        _WATCHDOG.reset(self._token)
        self._timer.cancel()
        self._timer.join()

    def watch(self, connection: Any) -> None:
        # A connection lets go of its socket if the response is the last one on it.
        self._connection, self._socket = connection, connection.sock
        if self._deadline.passed():
            self._cut()

    def _cut(self) -> None:
        if (in_use := self._socket or getattr(self._connection, "sock", None)) is not None:
            # Through a twin, which leaves any TLS state to the thread that is reading.
            with (
                suppress(OSError),  # it is closed already
                socket.fromfd(in_use.fileno(), socket.AF_INET, socket.SOCK_STREAM) as twin,
            ):
                twin.shutdown(socket.SHUT_RDWR)


_WATCHDOG: ContextVar[Watchdog] = ContextVar("qwen_vl_safe_watchdog")


@functools.cache
def _watched(connection_class: Any) -> Any:
    class Watched(connection_class):  # type: ignore[misc]
        is_watched = True

        def connect(self) -> None:
            _WATCHDOG.get().watch(self)
            super().connect()

        def getresponse(self) -> Any:
            _WATCHDOG.get().watch(self)
            return super().getresponse()

    return Watched


@functools.cache
def _default_trust(certificate_file: str | None, certificate_folder: str | None) -> ssl.SSLContext:
    """What the system trusts, which those two variables move, and what requests trusts."""
    context = ssl.create_default_context()
    context.load_verify_locations(requests.utils.DEFAULT_CA_BUNDLE_PATH)
    return context


class _Adapter(requests.adapters.HTTPAdapter):
    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """The one hook that is shown the pool of every request, direct or through a proxy."""
        super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call, unused-ignore]
        if not hasattr(conn.ConnectionCls, "is_watched"):
            conn.ConnectionCls = _watched(conn.ConnectionCls)
        if verify is True and url.lower().startswith("https"):
            where = map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR"))
            conn.ca_certs, conn.conn_kw["ssl_context"] = None, _default_trust(*where)


def shared_adapter() -> requests.adapters.HTTPAdapter:
    return _adapter_of(os.getpid())


@functools.cache
def _adapter_of(pid: int) -> _Adapter:
    """A forked child leaves its parent's pool alone: even closing it could wait on a held lock."""
    return _Adapter(pool_maxsize=_KEPT_PER_HOST)


class Client(requests.Session):
    """For one source. Its cookies are its own, as with ``requests.get``; connections are shared."""

    def __init__(self, url: str, options: Options, deadline: Deadline) -> None:
        super().__init__()
        self._url, self._options, self._deadline = url, options, deadline
        self.headers["User-Agent"] = "qwen-vl-safe"
        self.hooks["response"].append(_skip_body_of_redirect)

    def get_adapter(self, url: str) -> requests.adapters.BaseAdapter:
        """It is asked before the first request and before each redirect."""
        scheme = url.partition(":")[0].lower()
        if scheme not in ("http", "https"):
            raise DownloadError(f"it redirects to a {scheme}: address, which is not followed")
        check_host(url, self._options)
        return shared_adapter()

    @contextmanager
    def answer(self, headers: Mapping[str, str] | None = None) -> Iterator[requests.Response]:
        """One attempt. Read the body inside the block, where the deadline still holds."""
        self._deadline.check("downloading")
        timeout = min(_STALL_S, self._deadline.remaining())
        with (
            _translating(),
            Watchdog(self._deadline),
            self.get(self._url, headers=headers, stream=True, timeout=timeout) as response,
        ):
            _check_status(response)
            yield response

    def body(self, response: requests.Response) -> Blob:
        promised = None if is_encoded(response) else response.raw.length_remaining
        return spool(response.iter_content(CHUNK_BYTES), promised, self._options, self._deadline)


def is_encoded(response: requests.Response) -> bool:
    return response.headers.get("Content-Encoding", "identity").lower() != "identity"


def _skip_body_of_redirect(response: requests.Response, **_: Any) -> None:
    """requests would read it into memory, however large. A short one saves the connection."""
    length = response.raw.length_remaining
    if response.is_redirect and (length is None or length > CHUNK_BYTES or is_encoded(response)):
        response.raw.length_remaining = 0
        response.close()


def _check_status(response: requests.Response) -> None:
    code = response.status_code
    status = f"HTTP {code} {(response.reason or '')[:60]}".strip()
    if code in PASSING_STATUSES:
        raise PassingFaultError(status, _retry_after(response.headers.get("Retry-After", "")))
    if code in _ABSENT:
        raise MediaNotFoundError(status)
    empty = code == RANGE_NOT_SATISFIABLE and "Range" in response.request.headers
    if not (200 <= code < 300 or empty):
        raise DownloadError(status)


def _retry_after(header: str) -> float:
    if header.strip().isdecimal():
        return float(header)
    date = email.utils.parsedate_tz(header)
    return email.utils.mktime_tz(date) - time.time() if date else 0.0


@contextmanager
def _translating() -> Iterator[None]:
    """The outer errors quote the URL, and with it any secret, so only the innermost is kept."""
    try:
        yield
    except VisionError:
        raise
    except requests.TooManyRedirects:
        raise DownloadError("too many redirects") from None
    except requests.exceptions.InvalidSchema as error:  # other schemes never reach the adapter
        raise BackendUnavailableError("a SOCKS proxy needs: pip install PySocks") from error
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        cause = _innermost(error)
        if is_machine_fault(cause):
            raise cause from None
        if isinstance(error, ValueError):
            raise DownloadError(f"the URL is not valid ({type(error).__name__})") from None
        if _is_lasting(cause) or type(error) is OSError:  # the latter: a CA bundle that is missing
            raise DownloadError(summary_of(cause)) from cause
        raise PassingFaultError(summary_of(cause)) from cause


def _innermost(error: BaseException) -> BaseException:
    """Down to the first error that is not a wrapper of requests or urllib3."""
    wrappers = (requests.RequestException, urllib3.exceptions.HTTPError)
    while isinstance(error, wrappers):
        wrapped = (error.__cause__, getattr(error, "reason", None), *error.args)
        inner = next((each for each in wrapped if isinstance(each, BaseException)), None)
        if inner is None:
            break
        error = inner
    return error


def _is_lasting(cause: BaseException) -> bool:
    if isinstance(cause, socket.gaierror):
        return cause.errno != socket.EAI_AGAIN
    return isinstance(cause, ssl.SSLCertVerificationError)


def open_http(url: str, options: Options, deadline: Deadline, by_ranges: bool) -> Blob:
    client = Client(url, options, deadline)

    def whole() -> Blob:
        with client.answer() as response:
            return client.body(response)

    def head_first() -> Blob | None:
        with client.answer(_asking_for(0, FIRST_BYTES)) as response:
            if response.status_code not in (_PARTIAL, RANGE_NOT_SATISFIABLE):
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
    def __init__(self, client: Client, url: str, size: int, validator: str | None) -> None:
        self._client, self._validator, self.size = client, validator, size
        facts = repr((url, size, validator)).encode(errors="backslashreplace")
        self.identity = validator and hashlib.sha256(facts).hexdigest()

    @contextmanager
    def stream(self, start: int, stop: int) -> Iterator[Iterable[bytes]]:
        with self._client.answer(_asking_for(start, stop)) as response:
            if response.status_code == RANGE_NOT_SATISFIABLE:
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
    if response.status_code != _PARTIAL or found is None or is_encoded(response):
        return None
    return int(found[1]), int(found[2])


def _validator(response: requests.Response) -> str | None:
    return response.headers.get("ETag") or response.headers.get("Last-Modified")
