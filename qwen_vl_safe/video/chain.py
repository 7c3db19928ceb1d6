"""Tries the backends in turn. Each starts afresh, so a video never mixes two."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from qwen_vl_safe.errors import BackendUnavailableError, DecodeError, EmptyVideoError, MediaError
from qwen_vl_safe.job import Job
from qwen_vl_safe.limits import check_source_size
from qwen_vl_safe.sources import identify
from qwen_vl_safe.sources.resolve import open_source
from qwen_vl_safe.video.backends import registry
from qwen_vl_safe.video.backends.isolated import IsolatedReader
from qwen_vl_safe.video.backends.protocol import (
    BackendCrashError,
    CannotReadError,
    Reader,
    ReadSettings,
)

_Result = TypeVar("_Result")


class Route(NamedTuple):
    backend: str
    passed_over: str  # each earlier backend's reason; empty if the first one worked


def with_reader(source: Any, job: Job, use: Callable[[Reader], _Result]) -> tuple[_Result, Route]:
    reasons: list[str] = []
    failure: CannotReadError | None = None
    pyav_crashed = False
    with open_source(source, job.options, job.deadline) as blob:
        identify.refuse_non_media(blob)
        for name in job.backends:
            settings = ReadSettings(job.options, job.threads, job.deadline, pyav_crashed)
            isolate = job.options.isolate or registry.BACKENDS[name].always_isolated or failure
            try:
                registry.screen(name, blob)
                opener = IsolatedReader if isolate else registry.open_here
                with closing(opener(name, blob, settings)) as reader:
                    check_source_size(reader.size, job.options)
                    return use(reader), Route(name, "; ".join(reasons))
            except BackendUnavailableError as error:
                reasons.append(f"{name}: {error}")
            except CannotReadError as error:
                identify.refuse_unindexed_mp4(blob)
                reasons.append(f"{name}: {error}")
                pyav_crashed |= name == "pyav" and isinstance(error, BackendCrashError)
                failure = failure or error
            except MediaError as error:
                if isinstance(error, EmptyVideoError):  # half an index opens, and lists nothing
                    identify.refuse_unindexed_mp4(blob)
                if reasons:
                    error.args = ("; ".join([*reasons, f"{name}: {error}"]),)
                raise
    if failure is None:
        raise BackendUnavailableError(f"no video backend is available. {'; '.join(reasons)}")
    raise DecodeError(f"no backend can read it. {'; '.join(reasons)}") from failure
