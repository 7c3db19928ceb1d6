"""Makes HTTP requests, through ``requests``.

Each process has one pool of connections. Every request runs under its item's deadline, and every
failure comes out as one of our own errors.
"""

from __future__ import annotations

import functools
import os
import socket
import ssl
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple

import requests
import requests.adapters
import requests.utils
import urllib3.exceptions

from qwen_vl_safe._runtime.deadline import DOWNLOADING, Deadline
from qwen_vl_safe._sources.download import (
    CHUNK_BYTES,
    TemporaryFaultError,
    is_temporary_status,
    printable,
    requested_wait_s,
)
from qwen_vl_safe._sources.names import check_host
from qwen_vl_safe._sources.ranged import RangesInDoubtError
from qwen_vl_safe.errors import (
    BackendUnavailableError,
    DownloadError,
    MediaNotFoundError,
    VisionError,
    error_chain,
    is_from_signal_handler,
    is_machine_fault,
    safe_line,
    summary_of,
)
from qwen_vl_safe.options import Options

_KEPT_PER_HOST = 32
_WRAPPERS = (requests.RequestException, urllib3.exceptions.HTTPError)
_STALL_S = 30.0  # a silent connection is dropped and tried again
_CALLERS_STALL_S: ContextVar[float | None] = ContextVar("qwen_vl_safe_stall_s", default=None)
_ABSENT, _FORBIDDEN = (404, 410), (401, 403)
_CRASHED = (500, 502)
_CRASHES_THAT_BLAME_RANGES = 3


@contextmanager
def stalling_after(seconds: float | None) -> Iterator[None]:
    """Sets how long this thread's requests wait for a silent server. None is the usual time."""
    token = _CALLERS_STALL_S.set(seconds)
    try:
        yield
    finally:
        _CALLERS_STALL_S.reset(token)


class Address(NamedTuple):
    url: str
    headers: Mapping[str, str] = MappingProxyType({})
    has_credentials: bool = False  # a token or a signature, which no entry of .netrc may replace


class _Target(NamedTuple):
    """Where a URL led. Preparing a request anew would take as long as sending it."""

    request: requests.PreparedRequest  # with only the credentials that are meant for its host
    settings: Mapping[str, Any]  # the proxies and certificates that the environment names
    is_redirected: bool


class _Watchdog:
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


_WATCHDOG: ContextVar[_Watchdog] = ContextVar("qwen_vl_safe_watchdog")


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
        """Sets what a pool trusts.

        requests shows this hook every pool, direct or through a proxy.
        """
        super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call, unused-ignore]
        if not hasattr(conn.ConnectionCls, "is_watched"):
            conn.ConnectionCls = _watched(conn.ConnectionCls)
        if verify is True and url.lower().startswith("https"):
            where = map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR"))
            conn.ca_certs, conn.conn_kw["ssl_context"] = None, _default_trust(*where)


@functools.cache
def _adapter_of(pid: int) -> _Adapter:
    """A forked child leaves its parent's pool alone: even closing it could wait on a held lock."""
    return _Adapter(pool_maxsize=_KEPT_PER_HOST)


class Client(requests.Session):
    """Makes the requests for one source. It has its own cookies, and shares connections.

    Redirects are followed once. Later requests go straight to their target, until it refuses one,
    as it does when its signature has expired.
    """

    def __init__(self, address: Address, options: Options, deadline: Deadline) -> None:
        super().__init__()
        self.url, self.limits, self.deadline = address.url, options, deadline
        self.headers["User-Agent"] = "qwen-vl-safe"
        self.headers.update(address.headers)
        with _translating():
            login = requests.utils.get_auth_from_url(address.url)
        self._has_credentials = address.has_credentials or any(login)
        if self._has_credentials:  # with an ``auth``, requests does not look in .netrc
            self.auth = login if any(login) else lambda request: request
        self.hooks["response"].append(_skip_body_of_redirect)
        self._target: _Target | None = None
        self._has_ranges, self._crashes = False, 0

    def get_adapter(self, url: str) -> requests.adapters.BaseAdapter:
        """Checks the host. requests calls this before the first request and each redirect."""
        scheme = url.partition(":")[0].lower()
        if scheme not in ("http", "https"):
            raise DownloadError(f"it redirects to a {scheme}: address, which is not followed")
        check_host(url, self.limits)
        return _adapter_of(os.getpid())

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: Any) -> None:
        """After a redirect, requests would look in .netrc whatever ``auth`` is."""
        if not self._has_credentials:
            super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]
        elif self.should_strip_auth(response.request.url, prepared_request.url):  # type: ignore[no-untyped-call]
            prepared_request.headers.pop("Authorization", None)

    @contextmanager
    def answer(self, span: tuple[int, int] | None = None) -> Iterator[requests.Response]:
        """Makes one request, for the whole object or for a range.

        Read the body inside the block, where the deadline still holds.
        """
        self.deadline.check(DOWNLOADING)
        with _translating(), _Watchdog(self.deadline), self._response(span) as response:
            if span is not None:
                self._check_range_status(response)
            _check_status(response)
            yield response

    def _response(self, span: tuple[int, int] | None) -> requests.Response:
        timeout = min(_CALLERS_STALL_S.get() or _STALL_S, self.deadline.remaining())
        if span is None:  # the plain way takes no short cut at all
            return self.get(self.url, stream=True, timeout=timeout)
        headers = {"Range": f"bytes={span[0]}-{span[1] - 1}", "Accept-Encoding": "identity"}
        if (target := self._target) is not None:
            (request := target.request.copy()).headers.update(headers)
            response = self.send(request, timeout=timeout, **target.settings)
            if response.ok or is_temporary_status(response.status_code) or not target.is_redirected:
                return response
            response.close()
            self._target = None
        response = self.get(self.url, headers=headers, stream=True, timeout=timeout)
        if response.ok:
            (request := response.request.copy()).headers.pop("Cookie", None)
            request.prepare_cookies(self.cookies.copy())
            settings = self.merge_environment_settings(request.url, {}, True, None, None)
            self._target = _Target(request, settings, bool(response.history))
        return response

    def _check_range_status(self, response: requests.Response) -> None:
        """Raises if it may be the ``Range`` header that the server objects to."""
        code = response.status_code
        self._has_ranges |= response.ok
        self._crashes += code in _CRASHED
        if not self._has_ranges and self._crashes >= _CRASHES_THAT_BLAME_RANGES:
            raise RangesInDoubtError
        if not (response.ok or is_temporary_status(code) or code in (*_ABSENT, *_FORBIDDEN)):
            raise RangesInDoubtError


def is_encoded(response: requests.Response) -> bool:
    return response.headers.get("Content-Encoding", "identity").lower() != "identity"


def _skip_body_of_redirect(response: requests.Response, **_: Any) -> None:
    """Skips a redirect's body, which requests would read into memory however large it is.

    A short body is read, so that the connection can be used again.
    """
    length = response.raw.length_remaining
    if response.is_redirect and (length is None or length > CHUNK_BYTES or is_encoded(response)):
        response.raw.length_remaining = 0
        response.close()


def _check_status(response: requests.Response) -> None:
    code = response.status_code
    status = f"HTTP {code} {safe_line((response.reason or '')[:60])}".strip()
    if is_temporary_status(code):
        raise TemporaryFaultError(status, requested_wait_s(code, response.headers))
    if code in _ABSENT:
        raise MediaNotFoundError(status)
    if not 200 <= code < 300:
        raise DownloadError(status)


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
        # A wrapper may carry the traceback of the handler whose error it wraps.
        unwrapped = (each for each in error_chain(error) if not isinstance(each, _WRAPPERS))
        cause = next(filter(is_from_signal_handler, unwrapped), None) or _innermost(error)
        if is_machine_fault(cause):
            raise cause from None
        if isinstance(error, ValueError):
            raise DownloadError(f"the URL is not valid ({type(error).__name__})") from None
        if _is_lasting(cause) or type(error) is OSError:  # the latter: a CA bundle that is missing
            raise DownloadError(summary_of(cause)) from printable(cause)
        raise TemporaryFaultError(summary_of(cause)) from printable(cause)


def _innermost(error: BaseException) -> BaseException:
    """The first error behind this one that is not a wrapper from requests or urllib3."""
    while isinstance(error, _WRAPPERS):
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
