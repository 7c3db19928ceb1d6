"""Killable child processes that work inside daemonic DataLoader workers and from any thread."""

from __future__ import annotations

import atexit
import importlib
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe.errors import BackendUnavailableError, is_from_signal_handler, summary_of

_HEADER = struct.Struct("=Qd")  # the message's length, and the seconds allowed for answering it
_IDLE_LIFE_S = 60.0
_REUSE_WITHIN_S = 45.0  # well short of the idle life, so that a child never ends as it is taken
_PARENT_POLL_S = 0.1
_GRACE_S = 5.0
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from qwen_vl_safe._runtime.processes import run_child; run_child(*sys.argv[1:4])"
)


class ChildDiedError(Exception):
    """The child ended without answering. The message says how."""


def _send(link: socket.socket, message: object, seconds: float, descriptor: int | None) -> None:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    socket.send_fds(
        link, [_HEADER.pack(len(body), seconds)], [] if descriptor is None else [descriptor]
    )
    link.sendall(body)


def _fill(link: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := link.recv_into(buffer)):
            raise EOFError
        buffer = buffer[count:]


def _receive(link: socket.socket) -> tuple[Any, float, int | None]:
    start, descriptors, _, _ = socket.recv_fds(link, _HEADER.size, 1)
    header = bytearray(start.ljust(_HEADER.size, b"\0"))
    _fill(link, memoryview(header)[len(start) :])
    length, seconds = _HEADER.unpack(header)
    body = bytearray(length)
    _fill(link, memoryview(body))
    return pickle.loads(body), seconds, descriptors[0] if descriptors else None


@contextmanager
def _holding_back_ctrl_c() -> Iterator[None]:
    """A child inherits the mask, so Ctrl-C cannot end it during its imports."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Child:
    """The parent's handle on a process that runs ``module.serve``."""

    def __init__(self, module: str) -> None:
        if os.name != "posix":
            raise BackendUnavailableError("child processes are supported on Linux and macOS only")
        self._link, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        package_root = str(Path(__file__).absolute().parents[2])
        arguments = [
            module,
            str(theirs.fileno()),
            str(os.getpid()),
            *map(str, sys.path),
            package_root,
        ]
        with theirs, _holding_back_ctrl_c():
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
        self._last_used = time.monotonic()
        _CHILDREN.add(self)

    def send(
        self, message: object, deadline: Deadline, doing: str, descriptor: int | None = None
    ) -> None:
        self._exchange(
            lambda: _send(self._link, message, deadline.remaining(), descriptor), deadline, doing
        )

    def receive(self, deadline: Deadline, doing: str) -> Any:
        return self._exchange(lambda: _receive(self._link)[0], deadline, doing)

    def _exchange(self, step: Callable[[], object], deadline: Deadline, doing: str) -> Any:
        deadline.check(doing)
        self._link.settimeout(deadline.remaining())
        try:
            return step()
        except (TimeoutError, EOFError, ConnectionError) as error:
            if is_from_signal_handler(error):
                raise
            if isinstance(error, TimeoutError):
                raise deadline.error(doing) from error
            raise ChildDiedError(self._cause_of_death()) from error
        finally:
            self._last_used = time.monotonic()

    def _cause_of_death(self) -> str:
        try:
            code = self._process.wait(_GRACE_S)
        except subprocess.TimeoutExpired:
            return "it closed its connection"
        if code < 0:
            return f"signal {-code}, {signal.strsignal(-code)}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 1000))
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"exit code {code}: {last_line}"

    def is_fresh(self) -> bool:
        """Alive, and not about to end for want of work."""
        return time.monotonic() - self._last_used < _REUSE_WITHIN_S and self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()
        try:
            self._process.wait(_GRACE_S)
        except subprocess.TimeoutExpired:  # stuck in the kernel, as on a lost mount
            threading.Thread(target=self._process.wait, daemon=True).start()
        self.disown()

    def disown(self) -> None:
        self._link.close()
        self._log.close()
        if self._process.returncode is None:
            self._process.returncode = 0  # keeps Popen from signalling or warning about it
        _CHILDREN.discard(self)


class ChildPool:
    """Keeps idle children for a short while, since starting one can take seconds."""

    def __init__(self, module: str, most_idle: int) -> None:
        self._module, self._most_idle = module, most_idle
        self._forget()
        _POOLS.add(self)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[str, list[Child]] = {}

    def take(self, kind: str) -> Child:
        while True:
            with self._lock:
                if not self._idle.get(kind):
                    break
                child = self._idle[kind].pop()
            if child.is_fresh():
                return child
            child.kill()
        return Child(self._module)

    def give_back(self, kind: str, child: Child) -> None:
        with self._lock:
            idle = self._idle.setdefault(kind, [])
            idle.append(child)
            surplus = idle.pop(0) if len(idle) > self._most_idle else None
        if surplus is not None:
            surplus.kill()

    def clear(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, {}
        for children in idle.values():
            for child in children:
                child.kill()


_CHILDREN: weakref.WeakSet[Child] = weakref.WeakSet()
_POOLS: weakref.WeakSet[ChildPool] = weakref.WeakSet()


def child_pids() -> list[int]:
    return [child._process.pid for child in list(_CHILDREN)]


def _disown_after_fork() -> None:
    for child in list(_CHILDREN):
        child.disown()
    for pool in _POOLS:
        pool._forget()


@atexit.register
def _kill_all() -> None:
    for child in list(_CHILDREN):
        child.kill()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)


class Parent:
    """The child's handle on the process that started it."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._allowed_s = 0.0

    def requests(self) -> Iterator[tuple[Any, int | None]]:
        while True:
            # The alarm ends even a child that spins in C code with the interpreter locked.
            signal.setitimer(signal.ITIMER_REAL, _IDLE_LIFE_S)
            try:
                message, self._allowed_s, descriptor = _receive(self._link)
            except (EOFError, ConnectionError):
                return
            self.renew_time()
            yield message, descriptor

    def renew_time(self) -> None:
        """Start the request's allowance again, for a request that holds several items."""
        signal.setitimer(signal.ITIMER_REAL, self._allowed_s + _GRACE_S)

    def send(self, message: object) -> None:
        with self._lock:
            _send(self._link, message, 0.0, None)


def run_child(module: str, descriptor: str, parent_pid: str) -> None:
    def end_with_parent() -> None:
        while os.getppid() == int(parent_pid):
            time.sleep(_PARENT_POLL_S)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    link = socket.socket(fileno=int(descriptor))
    link.setblocking(True)
    # A usual exit waits for a decoder's threads, which may never end, and can take seconds.
    try:
        importlib.import_module(module).serve(Parent(link))
    except BaseException as error:
        sys.stderr.write(f"\n{summary_of(error)}\n")  # the parent reports the last line
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)
