"""What the rest of the package asks of a backend.

A backend signals trouble in one of four ways:

- ``BackendUnavailableError``: its library is absent or does not load. The next one is tried.
- ``CannotReadError``: it cannot handle this file. The next one is tried, in a child process.
- a ``MediaError``: the verdict on the file itself, which no other backend could better.
- anything else is a bug of ours. ``GuardedReader`` wraps it, so that the next one can be tried.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Orientation, Pixels
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.errors import VisionError, is_machine_fault, is_raised_by, summary_of
from qwen_vl_safe.options import Options

Deliver = Callable[[int, Pixels], None]

_DECODING_LIBRARIES = ("av", "decord", "PIL", "torch", "torchcodec", "torchvision")


class CannotReadError(Exception):
    """This backend cannot give the right frames of this file. Another might."""


class BackendCrashError(CannotReadError):
    """The backend took its process down."""


class BackendBugError(CannotReadError):
    """Our own code failed. That says nothing about the file."""

    def __init__(self, bug: Exception) -> None:
        super().__init__(bug)
        self.bug = bug

    def __str__(self) -> str:
        return summary_of(self.bug)


@dataclass(frozen=True)
class ReadSettings:
    options: Options
    threads: int
    deadline: Deadline
    pyav_crashed: bool = False  # if so, no other backend may consult it about this file
    pyavs_own_colours: bool = False
    reads_on: bool = False


@dataclass(frozen=True)
class Survey:
    """What PyAV can tell another backend about a file."""

    container: str  # FFmpeg's name for the format
    timeline: Timeline
    stored_size: Size
    orientation: Orientation
    first_frame: Pixels | None  # upright; None if it is damaged
    stream_index: int
    is_first_video_stream: bool
    ordered_by_timestamps: bool
    seeks_reliably: bool
    looks_different: bool  # it is to be shown as displayed, and that is not as stored


class Reader(Protocol):
    @property
    def timeline(self) -> Timeline:
        """The best knowledge so far. Any call below may replace it."""

    @property
    def size(self) -> Size:
        """The first frame's size: upright once a frame is delivered, perhaps turned before."""

    @property
    def orientation(self) -> Orientation | None:
        """What stands the stored pixels upright. None until a frame has told."""

    def settle(self) -> None:
        """Make the number of frames final, decoding only if the container cannot tell."""

    def read(self, indices: Sequence[int], deliver: Deliver) -> None:
        """Deliver these frames (distinct, ascending), upright, in any order, from any thread.

        A frame that cannot be delivered, or was delivered and then proved damaged, must be
        marked lost in ``timeline``. A new ``numbering`` there voids all that was delivered.
        """

    def close(self) -> None: ...


@contextmanager
def guarding(not_its_own: Sequence[Exception] = ()) -> Iterator[None]:
    """Lets a backend that fails in an unforeseen way give way to the next."""
    try:
        yield
    except (VisionError, CannotReadError):
        raise
    except Exception as error:
        if is_machine_fault(error) or any(error is each for each in not_its_own):
            raise
        if is_raised_by(error, _DECODING_LIBRARIES):
            raise CannotReadError(summary_of(error)) from error
        raise BackendBugError(error) from error


class GuardedReader:
    def __init__(self, open_reader: Callable[[], Reader]) -> None:
        with guarding():
            self._reader = open_reader()

    @property
    def timeline(self) -> Timeline:
        return self._reader.timeline

    @property
    def size(self) -> Size:
        return self._reader.size

    @property
    def orientation(self) -> Orientation | None:
        return self._reader.orientation

    def settle(self) -> None:
        with guarding():
            self._reader.settle()

    def read(self, indices: Sequence[int], deliver: Deliver) -> None:
        receivers_errors: list[Exception] = []

        def watched(index: int, pixels: Pixels) -> None:
            try:
                deliver(index, pixels)
            except Exception as error:
                receivers_errors.append(error)
                raise

        try:
            with guarding(receivers_errors):
                self._reader.read(indices, watched)
        finally:  # each one's traceback leads back here, and a cycle would keep its frame
            receivers_errors.clear()

    def close(self) -> None:
        self._reader.close()
