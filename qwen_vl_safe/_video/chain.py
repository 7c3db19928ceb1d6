"""The fallback chain: tries the backends in turn, until one reads the video.

PyAV comes first by default, since only it can tell which frames of a damaged file are right. A
backend that is not installed, or that cannot handle the file, is passed over and its reason is
kept. The reasons end up in a ``backend_fallback`` repair, or in the error if no backend is left.
Each backend starts afresh, so a result never mixes the frames of two.

A ``MediaError`` ends the chain at once. It is a verdict on the file, such as too much damage, and a
backend that cannot see the damage would only return wrong frames in silence. After a failure the
remaining backends run in a child process, because a file that trips one decoder often hangs or
crashes the next.

A bug in our own code also lets the next backend try. But if none succeeds, the bug itself is
raised, and never a ``MediaError``: the record would be skipped or greyed for a fault of ours.
"""

from __future__ import annotations

import traceback
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import TypeVar

from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import check_source_size
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.frame_folders import NumberedFiles
from qwen_vl_safe._video import backends
from qwen_vl_safe._video.backends.isolated import IsolatedReader
from qwen_vl_safe._video.gaps import ReaderWithGaps
from qwen_vl_safe._video.protocol import (
    BackendBugError,
    BackendCrashError,
    CannotReadError,
    Reader,
    ReadSettings,
)
from qwen_vl_safe.errors import BackendUnavailableError, DecodeError, EmptyVideoError, MediaError

_Result = TypeVar("_Result")


class Chain:
    """Keeps the first backend that can read a blob open, and moves on when that one fails."""

    def __init__(self, blob: Blob, job: Job) -> None:
        self._blob, self._job = blob, job
        is_animation = sniffing.is_animated_webp(blob.read(0, 32))
        self._remaining = deque(["pillow"] if is_animation else job.backends)
        self._reader: Reader | None = None
        self._first_failure: CannotReadError | None = None
        self._bug: Exception | None = None
        self._has_worked = False  # the current backend has, so its later errors are its own
        self._pyav_crashed = False
        self.passed_over: list[str] = []  # each earlier backend's reason

    @property
    def backend(self) -> str:
        return self._remaining[0]

    def run(self, use: Callable[[Reader], _Result]) -> _Result:
        try:
            return self._try_each(use)
        except MediaError:
            if self._bug is None or self._has_worked:
                raise
        raise self._bug

    def _try_each(self, use: Callable[[Reader], _Result]) -> _Result:
        while self._remaining:
            try:
                result = use(self._reader or self._open())
                self._has_worked = True
                return result
            except BackendUnavailableError as error:
                self._pass_over(error)
            except CannotReadError as error:
                if isinstance(error, BackendBugError):
                    self._bug = self._bug or error.bug
                sniffing.refuse_unindexed_mp4(self._blob)
                crashed = isinstance(error, BackendCrashError)
                self._pyav_crashed |= crashed and self.backend == "pyav"
                self._first_failure = self._first_failure or error
                self._pass_over(error)
            except MediaError as error:
                _release_decoders(error)
                if isinstance(error, EmptyVideoError):  # half an index opens, and lists nothing
                    sniffing.refuse_unindexed_mp4(self._blob)
                if self.passed_over:
                    error.args = ("; ".join([*self.passed_over, f"{self.backend}: {error}"]),)
                raise
        reasons = "; ".join(self.passed_over)
        if self._first_failure is None:
            raise BackendUnavailableError(f"no video backend is available. {reasons}")
        raise DecodeError(f"no backend can read it. {reasons}") from self._first_failure

    def close(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()

    def _open(self) -> Reader:
        job, name = self._job, self.backend
        backends.screen(name, self._blob)
        settings = ReadSettings(
            job.options,
            job.threads,
            job.deadline,
            self._pyav_crashed,
            job.rendering.pyavs_own_colours,
            job.reads_on,
        )
        # A file that one decoder has failed on is likely to hang or crash the next.
        if job.options.isolate or backends.BACKENDS[name].always_isolated or self._first_failure:
            self._reader = IsolatedReader(name, self._blob, settings)
        else:
            self._reader = backends.open_here(name, self._blob, settings)
        if isinstance(self._blob, NumberedFiles) and self._blob.missing:
            self._reader = ReaderWithGaps(self._reader, self._blob.missing)
        check_source_size(self._reader.size, job.options)
        return self._reader

    def _pass_over(self, reason: Exception) -> None:
        _release_decoders(reason)
        self.close()
        self._has_worked = False
        self.passed_over.append(f"{self._remaining.popleft()}: {reason}")


def _release_decoders(error: BaseException) -> None:
    """A traceback's variables would keep a library's decoder, whose threads hang a forked child."""
    traceback.clear_frames(error.__traceback__)
    for frame, _ in islice(traceback.walk_tb(error.__traceback__), 1, None):  # the first is ours
        frame.f_locals  # noqa: B018  # before Python 3.13, a copy lasts until this renews it
    if error.__cause__ is not None:
        _release_decoders(error.__cause__)
