"""Tries the backends in turn. Each starts afresh, so a result never mixes two."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TypeVar

from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import check_source_size
from qwen_vl_safe._sources import identify
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.backends import registry
from qwen_vl_safe._video.backends.isolated import IsolatedReader
from qwen_vl_safe._video.backends.protocol import (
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
        is_animation = identify.is_animated_webp(blob.read(0, 32))
        self._remaining = deque(["pillow"] if is_animation else job.backends)
        self._reader: Reader | None = None
        self._first_failure: CannotReadError | None = None
        self._pyav_crashed = False
        self.passed_over: list[str] = []  # each earlier backend's reason

    @property
    def backend(self) -> str:
        return self._remaining[0]

    def run(self, use: Callable[[Reader], _Result]) -> _Result:
        while self._remaining:
            try:
                return use(self._reader or self._open())
            except BackendUnavailableError as error:
                self._pass_over(error)
            except CannotReadError as error:
                identify.refuse_unindexed_mp4(self._blob)
                crashed = isinstance(error, BackendCrashError)
                self._pyav_crashed |= crashed and self.backend == "pyav"
                self._first_failure = self._first_failure or error
                self._pass_over(error)
            except MediaError as error:
                if isinstance(error, EmptyVideoError):  # half an index opens, and lists nothing
                    identify.refuse_unindexed_mp4(self._blob)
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
        registry.screen(name, self._blob)
        settings = ReadSettings(
            job.options,
            job.threads,
            job.deadline,
            self._pyav_crashed,
            job.rendering.pyavs_own_colours,
        )
        # A file that one decoder has failed on is likely to hang or crash the next.
        if job.options.isolate or registry.BACKENDS[name].always_isolated or self._first_failure:
            self._reader = IsolatedReader(name, self._blob, settings)
        else:
            self._reader = registry.open_here(name, self._blob, settings)
        check_source_size(self._reader.size, job.options)
        return self._reader

    def _pass_over(self, reason: Exception) -> None:
        self.close()
        self.passed_over.append(f"{self._remaining.popleft()}: {reason}")
