"""Makes a backend that breaks in an unforeseen way fail like any other, and so fall back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Orientation, Pixels
from qwen_vl_safe._video.backends.protocol import CannotReadError, Deliver, Reader
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.errors import VisionError, is_machine_fault, summary_of


@contextmanager
def guarding(not_its_own: Sequence[Exception] = ()) -> Iterator[None]:
    try:
        yield
    except (VisionError, CannotReadError):
        raise
    except Exception as error:
        if is_machine_fault(error) or any(error is each for each in not_its_own):
            raise
        raise CannotReadError(summary_of(error)) from error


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

        with guarding(receivers_errors):
            self._reader.read(indices, watched)

    def close(self) -> None:
        self._reader.close()
