"""The package's errors.

A DataLoader rebuilds a worker's error as ``cls(text)``, so every class takes one string,
the class is the category, and the message holds everything else.
"""

import errno
import inspect
import re
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from traceback import walk_tb
from types import FrameType
from typing import Any, TypeVar

from qwen_vl_safe._pickling import public

# These patterns meet text of any length, so each takes linear time: a long scan either stops at
# the next place where a match could start, or succeeds and is not repeated.
_URL_START = r"(?:://|(?<=http):/|(?<=https):/)"  # pathlib folds the two slashes into one
# A password may hold any character, so all up to the @ goes unless the colon starts a port.
_CREDENTIALS = re.compile(
    rf"({_URL_START})(?:[^/?#\s]*@|[^/:@\s\[]*:(?!\d*[/?#])[^@\s]*(?:@(?:[^/?#\s]*@)?)?)"
)
_QUOTED_QUERY = re.compile(r"""(['"])([\w+.:-]{1,60}://[^'"?#\n]*)[?#][^'"\n]*\1(?!\w)""")
# urllib3 shows a URL without its scheme and host, as "url: /path?query".
_QUERY = re.compile(rf"((?:{_URL_START}|url: /)[^?#\n]*)([?#]\S*)?")
_LOOSE_QUERY = re.compile(r"([?&])([\w.%\[\]-]{1,100}=\S*)")
# http.client takes a password for a port, and requests quotes a header that it refuses.
_LOOSE_SECRET = re.compile(r"(nonnumeric port: '|\bBearer )[^\s']+")
_CLOSING_MARKS = "'\"`)]}>,.:;"

# torch and threading have no errno to give.
_MACHINE_MESSAGES = ("can't allocate memory", "not enough memory", "can't start new thread")
_MACHINE_ERRNOS = (
    errno.ENOMEM,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EROFS,
)
# What a disk, a network mount or a connection reports when it falters.
_TEMPORARY_ERRNOS = (
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN),
    *(errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.ENETDOWN, errno.ENETUNREACH),
)


@public
class VisionError(Exception):
    """Base of every error that this package raises."""


@public
class RequestError(VisionError, ValueError):
    """A function's argument or an option is wrong. Never skipped."""


@public
class BackendUnavailableError(VisionError):
    """The environment lacks something that the call needs. Never skipped."""


@public
class TooManyFailuresError(VisionError):
    """A skip helper's failure budget is spent."""


@public
class MediaError(VisionError):
    """This record is bad. The skip helpers catch it."""

    # Kept apart from the message for the ledger and the dataset check.
    _source: str | None = None
    _cause: str | None = None
    _passing = False  # see ``is_temporary``; pickles hold this name

    def __reduce__(self) -> str | tuple[Any, ...]:
        if is_temporary(self):  # a pickle leaves out the error's causes
            self._passing = True
        return super().__reduce__()


@public
class InvalidElementError(MediaError, ValueError):
    """A content part is malformed or asks the impossible."""


@public
class MediaNotFoundError(MediaError, FileNotFoundError):
    """The file or URL does not exist."""


@public
class EmptyVideoError(MediaError, ValueError):
    """There are no frames: an empty list, no video stream, or an empty time range."""


@public
class DecodeError(MediaError, OSError):
    """The media is unreadable, or damaged beyond ``max_damage``."""


@public
class DownloadError(MediaError, OSError):
    """A remote source could not be fetched."""


@public
class LimitError(MediaError, ValueError):
    """A size, aspect ratio, host or folder was refused."""


@public
class MediaTimeoutError(MediaError, TimeoutError):
    """The item took longer than ``timeout_s``."""


_Error = TypeVar("_Error", bound=MediaError)
_NOTED_FAULTS: ContextVar[tuple[list[MediaError], ...]] = ContextVar(
    "qwen_vl_safe_temporary_faults", default=()
)


def mark_temporary(error: _Error) -> _Error:
    """Says that the error's cause may go away by itself, so that the record may well be good."""
    error._passing = True
    for faults in _NOTED_FAULTS.get():
        faults.append(error)
    return error


def is_temporary_os_error(error: BaseException) -> bool:
    """Whether the system reports a fault of a disk, a mount or a connection."""
    has_errno = isinstance(error, OSError) and error.errno in _TEMPORARY_ERRNOS
    return has_errno or isinstance(error, ConnectionError)


def with_cause_weighed(error: _Error, cause: BaseException) -> _Error:
    """The error, marked as temporary if the system's error behind it is."""
    return mark_temporary(error) if is_temporary_os_error(cause) else error


def is_temporary(error: BaseException) -> bool:
    """Whether it, or an error behind it, came of a busy server, a reset or a failed read."""
    return any(isinstance(link, MediaError) and link._passing for link in error_chain(error))


@contextmanager
def noting_temporary_faults() -> Iterator[list[MediaError]]:
    """Lists the temporary errors of the block, even those that it caught and repaired.

    If there are any, the block's result says nothing lasting about its source and must not be kept.
    """
    faults: list[MediaError] = []
    token = _NOTED_FAULTS.set((*_NOTED_FAULTS.get(), faults))
    try:
        yield faults
    finally:
        _NOTED_FAULTS.reset(token)


def is_machine_fault(error: BaseException) -> bool:
    """Whether memory, descriptors or disk ran out, or a signal handler raised it.

    No record is to blame for that. Other libraries wrap such a fault in errors of their own, so
    their causes count too.
    """
    for link in error_chain(error):
        if _ran_out(link) or is_from_signal_handler(link):
            return True
        if isinstance(link, MediaError):
            break  # the code that raised it has weighed its cause
    return False


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler can raise any type on any line, so only the traceback tells its errors apart."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if any(frame.f_code in codes for frame in frames):
        return True
    # Not the first, which caught the error. To look at its variables would leave it a copy of them,
    # and that copy would keep the error, and all that was half loaded, until the collector runs.
    return any(map(_is_called_as_handler, frames[1:]))


def _is_called_as_handler(frame: FrameType) -> bool:
    """Finds one that is no plain function, or has removed itself: it is given its own caller."""
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest is not None and isinstance(more := values.get(rest), tuple):
        given += more
    return frame.f_back is not None and any(value is frame.f_back for value in given)


def error_chain(error: BaseException) -> Iterator[BaseException]:
    """The error, and then each earlier one behind it."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        yield link
        seen.add(id(link))
        link = earlier_error(link)


def is_raised_by(error: BaseException, libraries: Collection[str]) -> bool:
    """Whether the innermost frame of its traceback belongs to one of these packages.

    Decoders report bad data with most builtin types, so an error's type cannot tell their verdict
    on a file from a bug of ours. Where it was raised can. NumPy only does as it is told, so its
    errors count as its caller's.
    """
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    packages = [name for module in modules if (name := module.partition(".")[0]) != "numpy"]
    return bool(packages) and packages[-1] in libraries


def _ran_out(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _MACHINE_ERRNOS:
        return True
    if isinstance(error, RuntimeError):
        on_a_gpu = type(error).__name__ == "OutOfMemoryError"
        return on_a_gpu or any(message in str(error) for message in _MACHINE_MESSAGES)
    return isinstance(error, MemoryError)


def earlier_error(error: BaseException) -> BaseException | None:
    """The error that this one was raised from, was given, or was raised while handling."""
    given = next((each for each in error.args if isinstance(each, BaseException)), None)
    return error.__cause__ or given or (None if error.__suppress_context__ else error.__context__)


def drop_tracebacks(error: BaseException) -> None:
    """Lets go of the frames behind an error that is dealt with, and so of what was half loaded."""
    seen: set[int] = set()
    links = [error]
    while links:
        link = links.pop()
        if id(link) not in seen:
            seen.add(id(link))
            link.__traceback__ = None
            # The context may also be an error that the program was handling before this one began.
            earlier = (earlier_error(link), link.__context__)
            links += [
                each for each in earlier if each is not None and each is not sys.exc_info()[1]
            ]


def add_advice(error: Exception, advice: str) -> None:
    """Puts a sentence at the end of an error's message, and leaves its type and cause alone."""
    if advice in str(error):
        return
    if isinstance(error, MediaError):
        error._cause = cause_of(error)
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror} ({advice})"
    else:
        error.args = (f"{str(error).rstrip().removesuffix('.')}. {advice}",)


@contextmanager
def naming(source: str, place: str = "") -> Iterator[None]:
    """Put the source and its place in front of any MediaError that does not name one yet."""
    try:
        yield
    except MediaError as error:
        name_source(error, source, place)
        raise


def name_source(error: MediaError, source: str, place: str = "") -> MediaError:
    if error._source is None:
        error._source, error._cause = source, str(error)
        error.args = (f"{source}{f' ({place})' if place else ''}: {error}",)
    return error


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
    text = _CREDENTIALS.sub(lambda url: url[1] if url[0].endswith("@") else url[0], text)
    text = _QUOTED_QUERY.sub(r"\1\2\1", text)
    text = _QUERY.sub(lambda url: url[1] + _closing_marks(url[2] or ""), text)
    # This may be part of a file's name, so the dots show that something is left out.
    text = _LOOSE_QUERY.sub(lambda query: f"{query[1]}...{_closing_marks(query[2])}", text)
    return _LOOSE_SECRET.sub(r"\1...", text)


def _closing_marks(word: str) -> str:
    return word[len(word.rstrip(_CLOSING_MARKS)) :]


def safe_line(text: str) -> str:
    """Users' text, fit for a log or a terminal: no secrets, and escapes for what is not printable.

    So it cannot start a new line, move the cursor or change the colour.
    """
    text = without_secrets(text)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def summary_of(error: BaseException) -> str:
    """Another library's error as one short line."""
    lines = without_secrets(str(error)).strip().splitlines()
    name = type(error).__name__
    return f"{name}: {safe_line(lines[0][:300])}" if lines else name
