"""Keeps an exception from a signal handler from getting lost inside a C library's callback.

Python runs a handler at the next line of Python that the main thread reaches. While FFmpeg works,
that is the first line of the callback through which it reads. An exception cannot cross FFmpeg's C
code: PyAV drops it or ends the process on the spot, and FFmpeg takes the failed read for damage.

So each handler is wrapped for as long as a load lasts. The handler still runs at once, but what it
raises in a callback is held back until FFmpeg has returned. So is what it raises in the few lines
that set up or undo a load's state, which the next load would inherit. What it raises anywhere else
goes its way, and is raised again at the end in case some library has swallowed it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable[..., object])
_Handler = Callable[[int, FrameType | None], object]

_SIGNALS = tuple(map(int, signal.valid_signals()))
# The public functions try to make an enum of each handler, which takes 0.14 ms for all the signals:
# a twentieth of a small frame's read.
_PLAIN_SIGNAL = getattr(signal, "_signal", signal)
_SIGACTION = ctypes.CDLL(None).sigaction if os.name == "posix" else None
_SIGACTION_BYTES = 256  # more than the struct takes on any system
# An error in contextlib's own lines would leave a generator's block entered, and never end it.
_GENERATOR_BLOCK = type(contextlib.contextmanager(lambda: iter(()))())
_UNINTERRUPTED: set[CodeType] = {
    _GENERATOR_BLOCK.__enter__.__code__,
    _GENERATOR_BLOCK.__exit__.__code__,
}


@dataclass
class _MainThread:
    is_guarded: bool = False
    raised: BaseException | None = None


_main = _MainThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _MainThread.__init__(_main))


def uninterrupted(function: _Function) -> _Function:
    """Marks a function in whose own lines no signal handler may raise while a guard is up.

    A handler may still raise in the functions that it calls.
    """
    _UNINTERRUPTED.add(function.__code__)
    return function


@dataclass(frozen=True)
class _WrappedHandler:
    handler: _Handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            if not _main.is_guarded:
                raise
            _main.raised = error
            if frame is None or frame.f_code not in _UNINTERRUPTED:
                raise


class InterruptGuard:
    """The guard of ``keeping_interrupts``.

    It is a class, because a handler can raise between a generator and its ``with`` block.
    """

    _wrappers: dict[int, _WrappedHandler] | None = None  # only the outermost guard has them

    @uninterrupted
    def __enter__(self) -> None:
        if _main.is_guarded or not _on_main_thread():
            return
        self._wrappers = {}
        try:
            for number, handler in zip(
                _SIGNALS, map(_PLAIN_SIGNAL.getsignal, _SIGNALS), strict=True
            ):
                if callable(handler):
                    if not isinstance(handler, _WrappedHandler):
                        handler = _WrappedHandler(handler)
                    self._wrappers[number] = handler
                    _replace_handler(number, handler)
        except BaseException:
            self._unwrap()
            raise
        _main.is_guarded = True

    @uninterrupted
    def __exit__(self, *_: object) -> None:
        if self._wrappers is None:
            raise_lost_interrupt()
            return
        _main.is_guarded, _main.raised, raised = False, None, _main.raised
        self._unwrap()
        if raised is not None:
            raise raised

    def _unwrap(self) -> None:
        for number, wrapper in (self._wrappers or {}).items():
            original = wrapper.handler
            if _PLAIN_SIGNAL.getsignal(number) is wrapper:  # a handler may have set another
                _replace_handler(number, original)


def keeping_interrupts() -> InterruptGuard:
    """Whatever a signal handler raises inside the block is sure to leave it."""
    return InterruptGuard()


def raise_lost_interrupt() -> None:
    """Ends the block early, if a handler has raised."""
    if _main.raised is not None and _on_main_thread():
        raise _main.raised


def _replace_handler(number: int, handler: _Handler) -> None:
    """Changes Python's handler only, and keeps the one that the system knows.

    C code may have put its own over Python's, as torch does for SIGTERM in a DataLoader worker.
    """
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    is_saved = _SIGACTION is not None and _SIGACTION(number, None, action) == 0
    try:
        _PLAIN_SIGNAL.signal(number, handler)
    finally:
        if _SIGACTION is not None and is_saved:
            _SIGACTION(number, action, None)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
