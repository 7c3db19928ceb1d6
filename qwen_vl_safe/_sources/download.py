"""What every kind of download shares: the spool, the byte cap and the retries."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Callable, Iterable, Iterator
from time import sleep
from typing import Any, TypeVar

from qwen_vl_safe._request.limits import check_download
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob, FileBlob, MemoryBlob
from qwen_vl_safe.errors import DownloadError
from qwen_vl_safe.options import Options

_Result = TypeVar("_Result")

PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_ATTEMPTS = 4
_FIRST_PAUSE_S = 0.25
CHUNK_BYTES = 1 << 18
_IN_MEMORY_BYTES = 16 << 20
_JITTER = random.SystemRandom()  # the shared generator belongs to the trainer's seed


class PassingFaultError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, reason: str, retry_after_s: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


def with_retries(attempt: Callable[[], _Result], deadline: Deadline) -> _Result:
    number = 0
    while True:
        number += 1
        try:
            return attempt()
        except PassingFaultError as fault:
            if deadline.passed():
                raise deadline.error("downloading") from fault
            if number == _ATTEMPTS:
                raise DownloadError(f"{fault}, after {number} attempts") from fault
            back_off = _FIRST_PAUSE_S * 2 ** (number - 1) * _JITTER.uniform(0.75, 1.25)
            pause = max(fault.retry_after_s, back_off)
            if pause >= deadline.remaining():
                raise DownloadError(
                    f"{fault}; waiting {pause:.1f} s to try again would pass timeout_s"
                ) from fault
            sleep(pause)


def chunks_of(file: Any) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def spool(
    chunks: Iterable[bytes], promised: int | None, options: Options, deadline: Deadline
) -> Blob:
    """Copy a stream into memory or, if it is large, into a temporary file without a name."""
    check_download(promised or 0, options)
    file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
    try:
        for chunk in chunks:
            check_download(file.tell() + len(chunk), options)
            deadline.check("downloading")
            file.write(chunk)
        deadline.check("downloading")
        if promised is not None and file.tell() < promised:
            raise PassingFaultError(f"the body ended after {file.tell():,} of {promised:,} bytes")
        if file.tell() > _IN_MEMORY_BYTES:
            return FileBlob(file)
    except BaseException:
        file.close()
        raise
    with file:
        file.seek(0)
        return MemoryBlob(file.read())
