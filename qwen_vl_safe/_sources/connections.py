"""One pool of HTTP connections for each process, and a way to cut one at a deadline."""

from __future__ import annotations

import functools
import os
import socket
import ssl
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import requests.adapters
import requests.utils

from qwen_vl_safe._runtime.deadline import Deadline

_KEPT_PER_HOST = 32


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
