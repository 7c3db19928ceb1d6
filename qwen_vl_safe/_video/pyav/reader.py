"""Reads in the cheapest way that proves right for the file.

0. Onward: an open video goes on from where its last read stopped. Any surprise leads to step 1.
1. Quick: seek, skip what nothing refers to, use threads. Any surprise voids the run. If the
   packets' own bytes show damage, all packets are inspected, and what they spoil is left out.
2. In output order: if frames come in another order than their timestamps say, the runs that are
   left are decoded whole, and the decoder's order counts.
3. Careful: a run that is still in doubt is decoded again, whole and on one thread, to tell damage
   from a misleading container.
4. Counting: from the first packet, if the container's timestamps turn out to prove nothing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import av
import numpy as np

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import UPRIGHT, Orientation, Pixels
from qwen_vl_safe._runtime.threads import WorkSharingPool
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.protocol import Deliver, ReadSettings, Survey
from qwen_vl_safe._video.pyav.convert import Converter, DisplayedConverter
from qwen_vl_safe._video.pyav.counting import FrameCounter
from qwen_vl_safe._video.pyav.decode import Mode, OnFrame, Outcome, decode_run
from qwen_vl_safe._video.pyav.index import Streams
from qwen_vl_safe._video.pyav.inspection import inspect_all
from qwen_vl_safe._video.pyav.layout import DecodeRun, Layout
from qwen_vl_safe._video.pyav.onward import Onward
from qwen_vl_safe._video.pyav.stream import translating
from qwen_vl_safe._video.timeline import Timeline

_LARGEST_HEADER_PACKET = 64
_PACKETS_WORTH_THREADS, _PIXELS_WORTH_A_LISTED_PACKET = 8, 5000
_ONLY_KEYFRAMES = ("mjpeg", "prores", "png")

_Doubt = tuple[DecodeRun, Outcome]  # a run that did not go as predicted


def open_reader(blob: Blob, settings: ReadSettings) -> PyAVReader:
    return PyAVReader(blob, settings)


class PyAVReader:
    """The ``Reader`` for one file. Opening it lists the packets, and decodes next to nothing.

    Its ``layout`` is replaced whenever decoding shows damage, or shows the container wrong.
    """

    def __init__(self, blob: Blob, settings: ReadSettings) -> None:
        self._settings = settings
        self._streams = Streams(blob, settings)
        self._onward = Onward(self._streams, settings.threads)
        self.index = self._streams.index
        colours = (self._streams.chroma_location, settings.pyavs_own_colours)
        self.converter = Converter(*colours)
        if settings.options.appearance != "stored":
            self.converter = DisplayedConverter(self.index.display, *colours)
        self.layout: Layout = self.index.layout
        self._counted: Timeline | None = None
        self._counter: FrameCounter | None = None  # where an open video's last read stopped
        self._mode = Mode.IN_OUTPUT_ORDER if self.layout.is_misdated else Mode.QUICK
        self._inspected = self._has_delivered = False

    @property
    def timeline(self) -> Timeline:
        return self.layout.timeline if self._counted is None else self._counted

    @property
    def size(self) -> Size:
        orientation, size = (
            self.converter.orientation,
            self.index.display.size(self.index.stored_size),
        )
        return orientation.size(size) if orientation else size

    @property
    def orientation(self) -> Orientation | None:
        return self.converter.orientation

    def settle(self) -> None:
        if not self.layout.seekable and self._counted is None:
            self.read([], lambda *_: None)

    def read(self, indices: Sequence[int], deliver: Deliver) -> None:
        with translating():
            self.decode(indices, lambda index, frame: deliver(index, self.converter.pixels(frame)))

    def decode(self, indices: Sequence[int], on_frame: OnFrame) -> None:
        self._decode(indices, on_frame)
        self._has_delivered |= bool(indices)

    def close(self) -> None:
        self._onward.stop()
        self._stop_counting()
        self._streams.close()

    def _decode(self, indices: Sequence[int], on_frame: OnFrame) -> None:
        if not self.layout.seekable:
            self._count(indices, on_frame)
            return
        runs = self.layout.runs(indices)
        if runs and self._settings.reads_on and self._mode is Mode.QUICK:
            runs = self._read_onward(runs, on_frame)
        if not runs:
            return
        doubts = self._read_quickly(runs, on_frame)
        if not self._inspected and any(outcome.bad_bytes for _, outcome in doubts):
            self._inspect()
            undecided = [index for run, _ in doubts for index in run.wanted.values()]
            spared = [index for index in undecided if not self.timeline.lost[index]]
            doubts = self._read_quickly(self.layout.runs(spared), on_frame) if spared else []
        for run, _ in doubts:
            if not self._read_carefully(run, on_frame):
                self._decode([i for i in indices if not self.timeline.lost[i]], on_frame)
                return

    def _read_onward(self, runs: list[DecodeRun], on_frame: OnFrame) -> list[DecodeRun]:
        """Returns the runs that are left for the other ways."""
        if not self._onward.expects(runs):
            return runs
        self._streams.fetch_for(runs)
        pool, offload = self._pool_for(runs, on_frame)
        waiting = deque(runs)
        pool.run([partial(self._onward.read, self.layout, waiting, offload)])
        return list(waiting)

    def _pool_for(
        self, runs: list[DecodeRun], on_frame: OnFrame
    ) -> tuple[WorkSharingPool, OnFrame]:
        """A pool, and a function that has ``on_frame`` called on one of its idle threads."""
        frames = sum(len(run.wanted) for run in runs)
        pool = WorkSharingPool(max(1, min(self._settings.threads, frames)))

        def offload(index: int, frame: av.VideoFrame) -> None:
            self.converter.observe(frame)
            pool.offload(partial(on_frame, index, frame))

        return pool, offload

    def _read_quickly(self, runs: list[DecodeRun], on_frame: OnFrame) -> list[_Doubt]:
        doubts: list[_Doubt] = []
        if self._mode is Mode.QUICK:
            doubts, runs = self._share_out(runs, on_frame)
        if runs:
            self._mode = Mode.IN_OUTPUT_ORDER
            doubts += self._share_out(list(map(self.layout.up_to_next_keyframe, runs)), on_frame)[0]
        return sorted(doubts, key=lambda doubt: doubt[0].start)

    def _share_out(
        self, runs: list[DecodeRun], on_frame: OnFrame
    ) -> tuple[list[_Doubt], list[DecodeRun]]:
        """Decodes on threads. Also returns the runs given up because the timestamps are wrong."""
        self._streams.fetch_for(runs)
        threads = self._settings.threads
        decoders = min(threads, len(runs))
        pool, offload = self._pool_for(runs, on_frame)
        waiting = deque(runs)
        doubts: list[_Doubt] = []
        given_up: list[DecodeRun] = []

        def decode() -> None:
            with self._streams.borrow() as stream:
                if self._is_worth_threads(runs):
                    stream.use_threads(threads // decoders)
                try:
                    while (run := _take(waiting)) is not None:
                        if given_up:
                            given_up.append(run)
                            continue
                        outcome = decode_run(stream, self.layout, run, offload, self._mode)
                        if outcome.only_timestamps_are_wrong:
                            given_up.append(run)
                        elif not outcome.is_clean(run.start):
                            doubts.append((run, outcome))
                            stream.is_reusable = False
                finally:
                    waiting.clear()  # after an error, the other decoders stop too

        pool.run([decode] * decoders)
        return doubts, given_up

    def _inspect(self) -> None:
        """Inspects every packet, since damage seldom comes alone and all of it counts."""
        layout, self._inspected = self.layout, True
        with self._streams.borrow() as stream:
            damaged = np.flatnonzero(inspect_all(stream, len(layout.table))).tolist()
        self.layout = layout.with_damage((n, layout.next_keyframe(n)) for n in damaged)

    def _is_worth_threads(self, runs: list[DecodeRun]) -> bool:
        """Whether threads pay. A threaded decoder cannot be kept, and reopening takes time."""
        packets = sum(run.stop - run.start + 1 for run in runs)
        pixels = packets * self.index.stored_size.height * self.index.stored_size.width
        return packets >= _PACKETS_WORTH_THREADS and (
            pixels > _PIXELS_WORTH_A_LISTED_PACKET * len(self.layout.table)
        )

    def _read_carefully(self, run: DecodeRun, on_frame: OnFrame) -> bool:
        """Decodes a doubtful run again.

        It returns False if the container proved misleading, and the whole read must then start
        again.

        It starts one keyframe early, to show whether the run's own keyframe is at fault:

            K . . . . K . . . . x        which of the two does the decoder confirm?
            lead-in   start   wanted
            any       yes                errors from the start on are damage
            yes       no, with errors    the keyframe itself is damaged
            otherwise                    the container's keyframes are not real ones
        """
        layout = self.layout
        lead_in = int(
            layout.keyframes[max(0, int(np.searchsorted(layout.keyframes, run.start)) - 1)]
        )
        with self._streams.borrow() as stream:
            stream.is_reusable = False
            outcome = decode_run(
                stream, layout, run._replace(start=lead_in), on_frame, Mode.CAREFUL
            )
        if outcome.could_start_at(run.start):
            outcome.corrupt = {n for n in outcome.corrupt if layout.decodes_from(run.start, n)}
            outcome.frameless = {n for n in outcome.frameless if layout.decodes_from(run.start, n)}
        elif not (outcome.could_start_at(lead_in) and outcome.corrupt):
            self.layout = layout.with_keyframes(layout.keyframes[:1])
            return False
        if outcome.corrupt or self._dropped_frames(outcome):
            self._mark_lost(run, outcome)
        elif outcome.frameless or outcome.out_of_order:
            # Counting delivers this call's frames again, so only earlier calls' need voiding.
            numbering = layout.timeline.numbering + self._has_delivered
            timeline = replace(layout.timeline, numbering=numbering)
            self.layout = replace(layout, timeline=timeline, seekable=False)
            return False
        return True

    def _dropped_frames(self, outcome: Outcome) -> bool:
        """Whether packets that gave no frame were damaged, rather than never meant to give one."""
        if self.index.codec not in ("h264", "hevc") or outcome.interlaced or outcome.out_of_order:
            return False
        frameless = np.array(sorted(outcome.frameless), np.int64)
        layout = self.layout
        own_keyframe = layout.keyframes[np.searchsorted(layout.keyframes, frameless, "right") - 1]
        leading = layout.start_of(frameless) != own_keyframe  # as after a splice
        return bool((~leading & (layout.table.size[frameless] > _LARGEST_HEADER_PACKET)).any())

    def _mark_lost(self, run: DecodeRun, outcome: Outcome) -> None:
        """Damage is mostly silent, so nothing is trusted until the decoder confirms a keyframe."""
        beyond = self.layout.next_keyframe(run.stop)
        recoveries = outcome.true_keyframes - outcome.corrupt
        # Damage that only the decoder sees often began in the packet before, which still decoded.
        unexplained = set() if outcome.bad_bytes else outcome.corrupt
        earlier = {n - 1 for n in unexplained if n and not self.layout.table.keyframe[n]}
        spans = [
            (n, min((k for k in recoveries if k > n), default=beyond))
            for n in outcome.corrupt | outcome.frameless | earlier
        ]
        self.layout = self.layout.with_damage(spans)

    def _count(self, indices: Sequence[int], on_frame: OnFrame) -> None:
        is_first_pass = self._counted is None
        if self._counter is not None and not self._counter.reaches(indices):
            self._stop_counting()
        counter, self._counter = self._counter, None
        stream = self._streams.take() if counter is None else counter.stream
        try:
            if is_first_pass:
                stream.blob.expect_full_read()
            counter = counter or FrameCounter(stream, self.layout)
            counter.decode(set(indices), on_frame, to_the_end=is_first_pass)
            if self._settings.reads_on and not is_first_pass:
                self._counter = counter
        finally:
            if self._counter is None:
                stream.close()
        if is_first_pass:
            self._counted = counter.timeline(self.layout.timeline)

    def _stop_counting(self) -> None:
        counter, self._counter = self._counter, None
        if counter is not None:
            counter.stream.close()


def _take(waiting: deque[DecodeRun]) -> DecodeRun | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def survey(blob: Blob, settings: ReadSettings) -> Survey:
    with closing(PyAVReader(blob, settings)) as reader:
        reader.settle()
        first: dict[int, Pixels] = {}
        if not reader.timeline.lost[0]:
            reader.read([0], first.__setitem__)
        index, layout, table = reader.index, reader.layout, reader.layout.table
        packets = np.arange(len(table))
        closed_gops = np.array_equal(
            layout.start_of(packets), np.maximum.accumulate(packets * table.keyframe)
        )
        # An MP4 without a list of keyframes calls every frame one.
        true_keyframes = not table.keyframe.all() or index.codec in _ONLY_KEYFRAMES
        return Survey(
            index.format,
            reader.timeline,
            index.stored_size,
            reader.converter.orientation or UPRIGHT,
            first.get(0),
            index.stream_index,
            index.is_first_video_stream,
            ordered_by_timestamps=layout.seekable,
            seeks_reliably=index.format in ("mov", "matroska")
            and layout.seekable
            and not layout.is_misdated
            and closed_gops
            and true_keyframes
            and not (table.hidden.any() or table.parameters_change or table.preambles),
            looks_different=bool(index.display.differences()),
        )
