"""Fills a canvas from one reader: plan, read, and plan again around what proves lost."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import UPRIGHT, Pixels
from qwen_vl_safe._video.backends.protocol import CannotReadError, Reader
from qwen_vl_safe._video.clip import Canvas
from qwen_vl_safe._video.sampling import Selection
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.errors import MediaError

Planner = Callable[[Timeline], Selection]
CanvasMaker = Callable[[int, Size], Canvas]  # from the number of frames and the source's size

_EMPTY = -1


class Reading(NamedTuple):
    canvas: Canvas
    selection: Selection
    timeline: Timeline


def read_planned(reader: Reader, plan: Planner, make_canvas: CanvasMaker, upright: bool) -> Reading:
    output: _Output | None = None
    while True:
        selection = _plan_on_final_count(reader, plan)
        timeline = reader.timeline
        if output is None or not output.suits(timeline, selection):
            output = _Output(reader, len(selection.indices), make_canvas, upright)
        if needed := output.assign(selection.indices):
            reader.read(needed, output.deliver)
        is_filled = not output.assign(selection.indices)
        if _tells_more(reader.timeline, timeline):
            continue
        if not is_filled or output.canvas is None:
            raise CannotReadError("it did not return the frames that were asked for")
        if reader.timeline is timeline:  # or else its times, or what it promised, have changed
            return Reading(output.canvas, selection, timeline)


def _tells_more(now: Timeline, before: Timeline) -> bool:
    if now is before:
        return False
    return now.numbering != before.numbering or bool(now.lost.sum() > before.lost.sum())


def _plan_on_final_count(reader: Reader, plan: Planner) -> Selection:
    """A refusal must not rest on a count that decoding could still correct."""
    try:
        return plan(reader.timeline)
    except MediaError:
        reader.settle()
        return plan(reader.timeline)


class _Output:
    """Knows which frame each slot holds. The canvas waits for a frame to tell its orientation."""

    def __init__(
        self, reader: Reader, frames: int, make_canvas: CanvasMaker, upright: bool
    ) -> None:
        self.canvas: Canvas | None = None
        self._reader, self._make_canvas, self._upright = reader, make_canvas, upright
        self._numbering = reader.timeline.numbering
        self._frame_in_slot = [_EMPTY] * frames
        self._slots_of_frame: dict[int, list[int]] = {}
        self._lock = threading.Lock()

    def suits(self, timeline: Timeline, selection: Selection) -> bool:
        same_length = len(selection.indices) == len(self._frame_in_slot)
        return same_length and timeline.numbering == self._numbering

    def assign(self, indices: list[int]) -> list[int]:
        """Set the frame for each slot, and return the frames that are still to be read."""
        self._slots_of_frame = {}
        for slot, index in enumerate(indices):
            if self._frame_in_slot[slot] != index:
                self._slots_of_frame.setdefault(index, []).append(slot)
        return sorted(self._slots_of_frame)

    def deliver(self, index: int, pixels: Pixels) -> None:
        size = self._reader.size
        if not self._upright:
            orientation = self._reader.orientation or UPRIGHT
            size, pixels = orientation.size(size), orientation.undo(pixels)
        with self._lock:
            if self.canvas is None:
                self.canvas = self._make_canvas(len(self._frame_in_slot), size)
        self.canvas.take(self._slots_of_frame[index], pixels)
        for slot in self._slots_of_frame[index]:
            self._frame_in_slot[slot] = index
