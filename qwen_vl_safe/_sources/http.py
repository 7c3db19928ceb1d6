"""http(s) downloads under one deadline. The body is fetched whole, so no ranges are needed."""

from __future__ import annotations

import base64
import email.utils
import functools
import gzip
import http.client
import os
import socket
import ssl
import string
import threading
import time
import urllib.error
import urllib.request
import zlib
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit, urlunsplit

from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.access import check_host
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.download import PassingFaultError, spool, with_retries
from qwen_vl_safe.errors import DownloadError, MediaError, MediaNotFoundError, summary_of
from qwen_vl_safe.options import Options

_MOST_REDIRECTS = 10
_STALL_S = 30.0  # a silent connection is dropped and tried again
_REDIRECTS = (301, 302, 303, 307, 308)
_PASSING = (408, 425, 429, 500, 502, 503, 504)
_ABSENT = (404, 410)


def download(url: str, options: Options, deadline: Deadline) -> Blob:
    return with_retries(lambda: _attempt(url, options, deadline), deadline)


def _attempt(url: str, options: Options, deadline: Deadline) -> Blob:
    try:
        with _Connections(deadline) as connections:
            for _ in range(_MOST_REDIRECTS + 1):
                request = _request(url)
                check_host(request.full_url, options)
                with connections.fetch(request) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return _body(response, options, deadline)
                    location = response.headers["Location"]
                    url = urljoin(url, quote(location, string.punctuation, "latin-1"))
        raise DownloadError(f"more than {_MOST_REDIRECTS} redirects")
    except MediaError:
        raise
    except (ValueError, http.client.InvalidURL) as error:
        # Their messages quote the URL, and with it any secret in the query.
        raise DownloadError(f"the URL is not valid ({type(error).__name__})") from None
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        reason = error.reason if isinstance(error, urllib.error.URLError) else error
        text = summary_of(reason) if isinstance(reason, BaseException) else reason
        if _is_lasting(reason):
            raise DownloadError(text) from error
        raise PassingFaultError(text) from error


def _is_lasting(reason: object) -> bool:
    if isinstance(reason, socket.gaierror):
        return reason.errno != socket.EAI_AGAIN
    return isinstance(reason, (str, ssl.SSLCertVerificationError))


def _request(url: str) -> urllib.request.Request:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise DownloadError(f"it redirects to a {parts.scheme}: address, which is not followed")
    headers = {"User-Agent": "qwen-vl-safe", "Accept": "*/*"}
    login, _, host = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = "Basic " + base64.b64encode(unquote(login).encode()).decode()
    path, query = (quote(text, string.punctuation) for text in (parts.path, parts.query))
    return urllib.request.Request(
        urlunsplit((parts.scheme, host, path, query, "")), headers=headers
    )


def _body(response: http.client.HTTPResponse, options: Options, deadline: Deadline) -> Blob:
    status = f"HTTP {response.status} {response.reason[:60]}".strip()
    if response.status in _PASSING:
        raise PassingFaultError(status, _retry_after(response.headers.get("Retry-After", "")))
    if response.status in _ABSENT:
        raise MediaNotFoundError(status)
    if not 200 <= response.status < 300:
        raise DownloadError(status)
    if response.headers.get("Content-Encoding") == "gzip":  # object stores send it unasked
        return spool(gzip.GzipFile(fileobj=response).read, None, options, deadline)
    return spool(response.read, response.length, options, deadline)


def _retry_after(header: str) -> float:
    if header.strip().isdecimal():
        return float(header)
    date = email.utils.parsedate_tz(header)
    return email.utils.mktime_tz(date) - time.time() if date else 0.0


@functools.cache
def _tls_context(bundle: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=bundle)


class _Connections(urllib.request.AbstractHTTPHandler):
    """Opens connections and cuts them at the deadline.

    A socket's timeout bounds one read only, so a server that drips bytes would outlast it.
    """

    def __init__(self, deadline: Deadline) -> None:
        super().__init__()
        self._deadline = deadline
        self._sockets: list[socket.socket] = []
        self._timer = threading.Timer(deadline.remaining(), self._cut)
        self._timer.daemon = True

    def __enter__(self) -> _Connections:
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self._timer.join()
        for twin in self._sockets:
            twin.close()

    def fetch(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(self)
        response: http.client.HTTPResponse = opener.open(
            request, timeout=min(_STALL_S, self._deadline.remaining())
        )
        return response

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(functools.partial(self._watched, http.client.HTTPConnection), request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        context = _tls_context(os.environ.get("REQUESTS_CA_BUNDLE") or None)
        connect = functools.partial(self._watched, http.client.HTTPSConnection)
        return self.do_open(connect, request, context=context)

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def _watched(self, connection_class: Any, *args: Any, **kwargs: Any) -> Any:
        connection = connection_class(*args, **kwargs)
        connection._create_connection = self._connect
        return connection

    def _connect(self, *args: Any) -> socket.socket:
        connected = socket.create_connection(*args)
        self._sockets.append(connected.dup())  # TLS takes over the original
        if self._deadline.passed():
            self._cut()
        return connected

    def _cut(self) -> None:
        for twin in self._sockets:
            with suppress(OSError):  # the peer has closed it already
                twin.shutdown(socket.SHUT_RDWR)
