"""Keeps Ctrl-C from getting lost inside a C library's callback."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_raised: list[BaseException] = []  # only the main thread handles signals


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """The program's own handler still runs. What it raises is sure to leave this block.

    FFmpeg reads through Python callbacks, so that is where a signal handler often runs; and an
    exception cannot cross FFmpeg's C code, so PyAV drops it.
    """
    handler = signal.getsignal(signal.SIGINT) if _on_main_thread() else None
    if not callable(handler):
        yield
        return

    def noting(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as interrupt:
            _raised.append(interrupt)
            raise

    try:
        signal.signal(signal.SIGINT, noting)
        yield
    finally:
        try:
            signal.signal(signal.SIGINT, handler)
        finally:
            raise_lost_interrupt()


def raise_lost_interrupt() -> None:
    if _raised and _on_main_thread():
        interrupt = _raised.pop()
        _raised.clear()
        raise interrupt


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
