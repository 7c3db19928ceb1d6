"""What the rest of the package asks of a backend.

A backend signals trouble in one of three ways:

- ``BackendUnavailableError``: its library is absent or does not load. The next one is tried.
- ``CannotReadError``: it cannot handle this file. The next one is tried, in a child process.
- a ``MediaError``: the verdict on the file itself, which no other backend could better.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Orientation, Pixels
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.options import Options

Deliver = Callable[[int, Pixels], None]


class CannotReadError(Exception):
    """This backend cannot give the right frames of this file. Another might."""


class BackendCrashError(CannotReadError):
    """The backend took its process down."""


@dataclass(frozen=True)
class ReadSettings:
    options: Options
    threads: int
    deadline: Deadline
    pyav_crashed: bool = False  # if so, no other backend may consult it about this file
    pyavs_own_colours: bool = False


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
