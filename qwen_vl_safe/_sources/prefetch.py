"""Downloads that run ahead of decoding, so that their waits overlap whatever ``threads`` is."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from qwen_vl_safe._runtime.deadline import DOWNLOADING, Deadline, in_background, result_by
from qwen_vl_safe._runtime.signals import uninterrupted
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe.options import Options


@dataclass(frozen=True)
class Wanted:
    url: str
    by_ranges: bool = False
    whole_up_to: int = field(default=0, compare=False)  # bytes; see ``resolve.whole_up_to``


class Opener(Protocol):
    def __call__(self, wanted: Wanted, options: Options, deadline: Deadline) -> Blob: ...


class _Started(NamedTuple):
    wanted: Wanted
    outcome: Future[Blob]
    deadline: Deadline


class _Downloads:
    """A queue of downloads, of which at most ``width`` are under way or waiting to be taken."""

    def __init__(
        self, wanted: Iterable[Wanted], open_url: Opener, options: Options, width: int
    ) -> None:
        self._waiting, self._open_url, self.options = deque(wanted), open_url, options
        self._width, self._started = width, list[_Started]()
        self._lock = threading.Lock()
        # A list inside a conversation shares the conversation's connections.
        outer = _UNDER_WAY.get()
        self._slots: threading.Semaphore = outer[0]._slots if outer else threading.Semaphore(width)

    def start_more(self) -> None:
        with self._lock:
            while self._waiting and len(self._started) < self._width:
                wanted, deadline = self._waiting.popleft(), Deadline(self.options.timeout_s)
                outcome = in_background(partial(self._download, wanted, deadline))
                self._started.append(_Started(wanted, outcome, deadline))

    def _download(self, wanted: Wanted, deadline: Deadline) -> Blob:
        with self._slots:
            return self._open_url(wanted, self.options, deadline)

    def take(self, wanted: Wanted, deadline: Deadline) -> Blob | None:
        with self._lock:
            started = next((each for each in self._started if each.wanted == wanted), None)
            if started is None:
                if wanted in self._waiting:  # the caller gets it sooner by itself
                    self._waiting.remove(wanted)
                return None
            self._started.remove(started)
        started.deadline.end_with(deadline)  # a blob that is read by ranges goes on using it
        try:
            blob = result_by(started.outcome, deadline, DOWNLOADING)
        except BaseException:
            _abandon(started)
            raise
        finally:
            self.start_more()
        return blob

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
            while self._started:
                _abandon(self._started.pop())


def _abandon(started: _Started) -> None:
    def release(outcome: Future[Blob]) -> None:
        if outcome.exception() is None:  # an error concerns an item that nobody loads any more
            outcome.result().close()

    started.deadline.end_with(Deadline(0))
    started.outcome.add_done_callback(release)


_UNDER_WAY: ContextVar[tuple[_Downloads, ...]] = ContextVar("qwen_vl_safe_downloads", default=())


@contextmanager
@uninterrupted
def downloading(
    wanted: list[Wanted], open_url: Opener, options: Options, width: int
) -> Iterator[None]:
    """Inside the block, ``take`` hands these over. They are started in this order."""
    if min(len(wanted), width) <= 1:
        yield
        return
    downloads = _Downloads(wanted, open_url, options, width)
    token = _UNDER_WAY.set((*_UNDER_WAY.get(), downloads))
    try:
        downloads.start_more()
        yield
    finally:
        _UNDER_WAY.reset(token)
        downloads.close()


def take(wanted: Wanted, options: Options, deadline: Deadline) -> Blob | None:
    for downloads in reversed(_UNDER_WAY.get()):
        if downloads.options == options and (blob := downloads.take(wanted, deadline)) is not None:
            return blob
    return None
