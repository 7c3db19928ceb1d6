"""The package's errors.

A DataLoader rebuilds a worker's error as ``cls(text)``, so every class takes one string,
the class is the category, and the message holds everything else.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

# A password may hold any character, so all up to the @ goes unless the colon starts a port.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/?#\s]*|[^/:@\s]*:(?!\d*[/?#])[^@\s]*)@")
_QUERY = re.compile(r"(://[^?#]*)[?#]\S*")
_MACHINE_ERRNOS = (
    errno.ENOMEM,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EROFS,
)


class VisionError(Exception):
    """Base of every error that this package raises."""


class RequestError(VisionError, ValueError):
    """A function's argument or an option is wrong. Never skipped."""


class BackendUnavailableError(VisionError):
    """The environment lacks something that the call needs. Never skipped."""


class TooManyFailuresError(VisionError):
    """A skip helper's failure budget is spent."""


class MediaError(VisionError):
    """This record is bad. The skip helpers catch it."""

    # Kept apart from the message for the ledger and the dataset check.
    _source: str | None = None
    _cause: str | None = None


class InvalidElementError(MediaError, ValueError):
    """A content part is malformed or asks the impossible."""


class MediaNotFoundError(MediaError, FileNotFoundError):
    """The file or URL does not exist."""


class EmptyVideoError(MediaError, ValueError):
    """There are no frames: an empty list, no video stream, or an empty time range."""


class DecodeError(MediaError, OSError):
    """The media is unreadable, or damaged beyond ``max_damage``."""


class DownloadError(MediaError, OSError):
    """A remote source could not be fetched."""


class LimitError(MediaError, ValueError):
    """A size, aspect ratio, host or folder was refused."""


class MediaTimeoutError(MediaError, TimeoutError):
    """The item took longer than ``timeout_s``."""


def is_machine_fault(error: BaseException) -> bool:
    """Whether memory, descriptors or disk ran out. No record is to blame for that."""
    return isinstance(error, MemoryError) or (
        isinstance(error, OSError) and error.errno in _MACHINE_ERRNOS
    )


@contextmanager
def naming(source: str, place: str = "") -> Iterator[None]:
    """Put the source and its place in front of any MediaError that does not name one yet."""
    try:
        yield
    except MediaError as error:
        if error._source is None:
            error._source, error._cause = source, str(error)
            error.args = (f"{source}{f' ({place})' if place else ''}: {error}",)
        raise


def source_of(error: BaseException) -> str | None:
    """The source that an error is about, if it knows one."""
    if isinstance(error, MediaError):
        return error._source
    filename = getattr(error, "filename", None)
    return None if filename is None else str(filename)


def cause_of(error: BaseException) -> str:
    """An error's message without the source and place in front of it."""
    return (error._cause if isinstance(error, MediaError) else None) or str(error)


def without_secrets(text: str) -> str:
    """The text with the credentials and query string taken out of every URL in it."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def summary_of(error: BaseException) -> str:
    """Another library's error as one short line."""
    lines = without_secrets(str(error)[:2000]).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
