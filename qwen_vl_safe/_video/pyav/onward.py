"""Lets an open video's next read go on from where its decoder stands, with no seek.

    stored   I0  P4  B2  b1  b3  P8  B6  b5  b7  P12 ...     b: no frame refers to it
    wanted           x
    decoded  I0  P4  B2      b3  P8  B6                      b1 is shown earlier, so it is skipped
    held                     3   and 4; 6 and 8 are still inside the decoder

A decoder that is drained cannot go on, so it is fed until the frames come out by themselves. That
means all the frames that a drained run would have checked: 2 is not trusted until 4, which it
refers to, has come out whole. A read thus sees all the damage that a fresh one would, and perhaps
more. So a surprise decides nothing here: the decoder is dropped, and the run is read afresh.

The decoder has no threads, since they would hang a child that is forked between two reads.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import av

from qwen_vl_safe._video.pyav.decode import Numbered, OnFrame, RunDecoder
from qwen_vl_safe._video.pyav.index import Streams
from qwen_vl_safe._video.pyav.layout import MAX_REORDER, DecodeRun, Layout
from qwen_vl_safe._video.pyav.stream import OpenStream

_MOST_PACKETS_ON_ONE_THREAD = 64  # beyond, threads gain more than starting again costs


class Onward:
    """Keeps a decoder from one read to the next, for as long as the reads come in order."""

    def __init__(self, streams: Streams, threads: int) -> None:
        self._streams, self._threads = streams, threads
        self._paused: _PausingDecoder | None = None
        self._last_run: DecodeRun | None = None
        self._was_in_order = True
        self._troubled_start: int | None = None  # where it is not tried again

    def expects(self, runs: list[DecodeRun]) -> bool:
        """Takes note of a read, and says whether it should go through ``read``.

        A decoder that pauses is a few packets ahead, so reads that keep jumping go without. So
        does a jump that could use threads.
        """
        last, self._last_run = self._last_run, runs[-1]
        was_in_order = self._was_in_order
        self._was_in_order = is_in_order = last is not None and _follows(runs[0], last)
        if self._threads == 1:
            is_expected = is_in_order or was_in_order
        else:
            packets = runs[-1].stop - min(runs[0].wanted)
            is_expected = is_in_order and packets <= _MOST_PACKETS_ON_ONE_THREAD
        if not is_expected:
            self.stop()
        return is_expected

    def read(self, layout: Layout, waiting: deque[DecodeRun], on_frame: OnFrame) -> None:
        """Takes the runs that it has read off the queue. If any are left, it keeps no decoder."""
        while waiting:
            run = waiting[0]
            if self._paused is not None and not self._paused.reaches(run):
                self.stop()
            ends_with_a_seek = len(waiting) > 1 and not _follows(waiting[1], run)
            if self._paused is None and (ends_with_a_seek or run.start == self._troubled_start):
                return
            if not self._read_run(layout, run, on_frame):
                self._troubled_start = run.start
                return
            waiting.popleft()

    def stop(self) -> None:
        paused, self._paused = self._paused, None
        if paused is not None:
            paused.stream.decoder.flush_buffers()
            self._streams.give_back(paused.stream)

    def _read_run(self, layout: Layout, run: DecodeRun, on_frame: OnFrame) -> bool:
        decoder, self._paused = self._paused, None
        stream = self._streams.take() if decoder is None else decoder.stream
        try:
            decoder = decoder or _PausingDecoder(stream, layout, run.start)
            if decoder.read(run, on_frame):
                self._paused = decoder
        finally:
            if self._paused is None:
                stream.close()
        return self._paused is not None


def _follows(run: DecodeRun, earlier: DecodeRun) -> bool:
    """Whether it wants only later frames, and no seek would spare a packet on the way there."""
    is_later = min(run.wanted.values()) >= max(earlier.wanted.values())
    return is_later and run.start <= earlier.stop + 1


class _PausingDecoder:
    def __init__(self, stream: OpenStream, layout: Layout, start: int) -> None:
        self.stream, self._layout = stream, layout
        self._decoder = RunDecoder(stream, layout, start, skips=True)
        self._held: dict[int, av.VideoFrame] = {}  # by packet: the last frame read, and later ones
        self._inspected: av.Packet[Any] | None = None  # the next to send, if it has been read

    def reaches(self, run: DecodeRun) -> bool:
        """Whether no wanted frame has been skipped or let go, and no seek would be quicker."""
        decoder = self._decoder
        passed = {number for number in run.wanted if number < decoder.position}
        gone = passed - self._held.keys() - decoder.outcome.frameless
        return not gone and decoder.start <= run.start <= decoder.position

    def read(self, run: DecodeRun, on_frame: OnFrame) -> bool:
        """Returns False at the first surprise."""
        decoder, outcome, layout = self._decoder, self._decoder.outcome, self._layout
        last_pts = max(map(layout.pts.item, run.wanted))
        undelivered = set(run.wanted)

        def receive(frames: list[Numbered]) -> None:
            for number, frame in frames:
                if number in run.wanted:
                    undelivered.discard(number)
                    on_frame(run.wanted[number], frame)
                if layout.pts.item(number) >= last_pts:
                    self._held[number] = frame

        held, self._held = self._held, {}
        receive(list(held.items()))
        while not self._has_given_all_to(run.stop):
            number = decoder.position
            if number == len(layout.table) or number > run.stop + MAX_REORDER:
                return False  # a frame has not come out
            packet, self._inspected = self._next_packet(), None
            if packet is None:
                return False
            is_needed = number in run.wanted or layout.pts.item(number) > last_pts
            receive(decoder.send(packet, is_needed))
            if decoder.position == len(layout.table):
                receive(decoder.drain(number))
            if outcome.corrupt or outcome.out_of_order:
                return False
        if decoder.position == run.stop + 1 < len(layout.table):
            self._inspected = self._next_packet()  # damage in the last one may show only here
        is_surprised = outcome.corrupt or outcome.out_of_order
        return not (undelivered or is_surprised) and outcome.could_start_at(run.start)

    def _next_packet(self) -> av.Packet[Any] | None:
        return self._decoder.next_packet() if self._inspected is None else self._inspected

    def _has_given_all_to(self, stop: int) -> bool:
        """Whether every frame up to that packet is out."""
        decoder = self._decoder
        return decoder.position > stop and all(each > stop for each in decoder.outcome.frameless)
