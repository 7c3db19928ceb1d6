"""Requests over http(s), each under the item's deadline, with every failure in our own terms."""

from __future__ import annotations

import email.utils
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import requests
import urllib3.exceptions

from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.access import check_host
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.connections import Watchdog, shared_adapter
from qwen_vl_safe._sources.download import CHUNK_BYTES, PASSING_STATUSES, PassingFaultError, spool
from qwen_vl_safe.errors import (
    BackendUnavailableError,
    DownloadError,
    MediaNotFoundError,
    VisionError,
    is_machine_fault,
    summary_of,
)
from qwen_vl_safe.options import Options

_STALL_S = 30.0  # a silent connection is dropped and tried again
_ABSENT = (404, 410)
RANGE_NOT_SATISFIABLE = 416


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
