"""What the torchcodec, decord and torchvision backends share.

These libraries miscount, land on wrong frames after a seek, and overlook damage. So they only
supply pixels, in order. Which frames exist, when they are shown and which way is up comes from
PyAV's packet list wherever PyAV can open the file, and from a counting pass where it cannot.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.limits import check_source_size
from qwen_vl_safe._request.orientation import UPRIGHT, Pixels
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.protocol import CannotReadError, Deliver, ReadSettings, Survey, guarding
from qwen_vl_safe._video.timeline import in_order_timeline

# Of 255. Honest conversions of 10-bit video differ by up to 3 in the mean, and 6 in a flat block.
_MOST_MEAN_ERROR, _MOST_BLOCK_ERROR = 4.0, 6.0
_BLOCK, _FLAT_RANGE, _MOST_SHIFTED_SHARE = 8, 24, 0.005


class Library(Protocol):
    @property
    def rotates(self) -> bool:
        """Whether its frames come with the display matrix's rotation applied."""

    def nominal_fps(self) -> float: ...

    def frames(self) -> Iterator[Callable[[], Pixels]]:
        """Every frame in order. Pixels are asked for only if wanted."""

    def seek(self, index: int, seconds: float) -> Pixels | None:
        """The frame, if the library can jump to it and show that it got there."""


def descriptor_path(blob: Blob) -> str:
    """A plain name for the open file, for a library that takes only paths."""
    descriptor = blob.descriptor()
    os.lseek(descriptor, 0, os.SEEK_SET)  # on macOS, opening this name shares the position
    return f"/dev/fd/{descriptor}"


def _survey(blob: Blob, settings: ReadSettings) -> Survey | None:
    if settings.pyav_crashed:
        return None
    try:
        with guarding():
            from qwen_vl_safe._video.pyav.reader import survey  # PyAV may not load

            return survey(blob, settings)
    except CannotReadError:  # then the library is on its own
        return None


class ForeignReader:
    def __init__(
        self, blob: Blob, settings: ReadSettings, open_library: Callable[[Survey | None], Library]
    ) -> None:
        self._settings, self._survey = settings, _survey(blob, settings)
        self.orientation = self._survey.orientation if self._survey else UPRIGHT
        self._turn = UPRIGHT  # what the library leaves undone
        if survey := self._survey:
            timeline = survey.timeline
            if timeline.truncated or timeline.repeated_bytes or timeline.lost.any():
                raise CannotReadError(
                    "the file is damaged, and only pyav can tell which frames are"
                )
            if survey.looks_different:
                raise CannotReadError(
                    'only pyav can show it as displayed; appearance="stored" allows others'
                )
            self.timeline, self.size = survey.timeline, survey.orientation.size(survey.stored_size)
        with guarding():
            self._library = open_library(survey)
            if survey is None:
                self._count()
            elif not self._library.rotates:
                self._turn = survey.orientation
            elif survey.orientation.mirrors:
                raise CannotReadError("it does not apply a mirrored display matrix")

    def _count(self) -> None:
        count = 0
        for count, pixels in enumerate(self._library.frames(), 1):
            self._settings.deadline.check("counting frames")
            if count == 1:
                self.size = Size(*pixels().shape[:2])
                check_source_size(self.size, self._settings.options)
        fps = self._library.nominal_fps()
        if not count or not 0 < fps < np.inf:
            raise CannotReadError("it finds no frames, or no frame rate")
        self.timeline = in_order_timeline(np.arange(count) / fps, count / fps)

    def settle(self) -> None:
        """The count was made final on opening."""

    def read(self, indices: Sequence[int], deliver: Deliver) -> None:
        expected = self._survey.first_frame if self._survey else None
        wanted = set(indices)
        for index, pixels in self._frames(sorted(wanted if expected is None else wanted | {0})):
            upright = self._turn.apply(pixels)
            if index == 0 and expected is not None and not look_alike(upright, expected):
                raise CannotReadError("its first frame has other content or colours than it should")
            if index in wanted:
                deliver(index, upright)

    def _frames(self, waiting: list[int]) -> Iterator[tuple[int, Pixels]]:
        with guarding():
            while waiting and self._survey and self._survey.seeks_reliably:
                self._settings.deadline.check("reading the video")
                pixels = self._library.seek(waiting[0], float(self.timeline.seconds[waiting[0]]))
                if pixels is None:
                    break
                yield waiting.pop(0), pixels
            frames = enumerate(self._library.frames()) if waiting else iter(())
            for index, lazy_pixels in frames:
                self._settings.deadline.check("reading the video")
                if index == waiting[0]:
                    yield waiting.pop(0), lazy_pixels()
                if not waiting:
                    return
        if waiting:
            raise CannotReadError(f"it stops before frame {waiting[0]} of {len(self.timeline)}")

    def close(self) -> None:
        del self._library


def look_alike(pixels: Pixels, expected: Pixels) -> bool:
    """Whether two libraries' conversions of a frame show the same picture in the same colours.

    Honest conversions differ at coloured edges, by how they place chroma samples. A wrong matrix or
    range shifts flat areas too, though often too few of them to move the mean.
    """
    if pixels.shape != expected.shape:
        return False
    if np.abs(pixels[::4, ::4].astype(np.int16) - expected[::4, ::4]).mean() > _MOST_MEAN_ERROR:
        return False
    given, right = _blocks(pixels), _blocks(expected)
    is_flat = np.ptp(right, axis=0).max(axis=1) <= _FLAT_RANGE
    is_shifted = np.abs(given.mean(axis=0) - right.mean(axis=0)).max(axis=1) > _MOST_BLOCK_ERROR
    return bool((is_flat & is_shifted).sum() <= _MOST_SHIFTED_SHARE * len(is_flat))


def _blocks(pixels: Pixels) -> Pixels:
    """Pixels of a block x blocks x channels."""
    rows, columns = pixels.shape[0] // _BLOCK, pixels.shape[1] // _BLOCK
    whole = pixels[: rows * _BLOCK, : columns * _BLOCK].reshape(rows, _BLOCK, columns, _BLOCK, 3)
    return whole.transpose(1, 3, 0, 2, 4).reshape(_BLOCK * _BLOCK, rows * columns, 3)
