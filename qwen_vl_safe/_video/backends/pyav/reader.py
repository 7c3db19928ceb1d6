"""Reads in the cheapest way that proves right for the file.

1. Quick: seek, skip what nothing refers to, use threads. Any surprise voids the run.
2. Careful: that run again, whole and on one thread, to tell damage from a misleading container.
3. Counting: from the first packet, if the container's timestamps turn out to prove nothing.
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
from qwen_vl_safe._runtime.threads import Crew
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.backends.protocol import Deliver, ReadSettings, Survey
from qwen_vl_safe._video.backends.pyav.converter import Converter
from qwen_vl_safe._video.backends.pyav.counting import Counter
from qwen_vl_safe._video.backends.pyav.layout import Layout, Run, lay_out
from qwen_vl_safe._video.backends.pyav.media import Media, translating
from qwen_vl_safe._video.backends.pyav.scan import list_packets
from qwen_vl_safe._video.backends.pyav.sparse import OnFrame, Outcome, decode_run
from qwen_vl_safe._video.timeline import Timeline

_LARGEST_HEADER_PACKET = 64


def open_reader(blob: Blob, settings: ReadSettings) -> PyAVReader:
    return PyAVReader(blob, settings)


def survey(blob: Blob, settings: ReadSettings) -> Survey:
    with closing(PyAVReader(blob, settings)) as reader:
        reader.settle()
        first: dict[int, Pixels] = {}
        if not reader.timeline.lost[0]:
            reader.read([0], first.__setitem__)
        layout, table = reader.layout, reader.layout.table
        packets = np.arange(len(table))
        closed_groups = np.array_equal(
            layout.entry(packets), np.maximum.accumulate(packets * table.key)
        )
        # An MP4 without a list of keyframes calls every frame one.
        honest_keys = not table.key.all() or reader.codec in ("mjpeg", "prores", "png")
        return Survey(
            reader.format,
            reader.timeline,
            reader.stored_size,
            reader.converter.orientation or UPRIGHT,
            first.get(0),
            reader.stream_index,
            reader.is_first_video_stream,
            ordered_by_timestamps=layout.seekable,
            seeks_reliably=reader.format in ("mov", "matroska")
            and layout.seekable
            and closed_groups
            and honest_keys
            and not table.hidden.any(),
        )


class PyAVReader:
    def __init__(self, blob: Blob, settings: ReadSettings) -> None:
        self._blob, self._settings = blob, settings
        self.converter = Converter()
        with translating():
            media = Media(blob, settings)
            try:
                self.layout: Layout = lay_out(list_packets(media))
            except BaseException:
                media.close()
                raise
        self.format, self.codec = media.format, media.codec
        self.stored_size = media.size
        self.stream_index = media.stream.index
        self.is_first_video_stream = media.stream is media.container.streams.video[0]
        self._unused_media = [media]
        self._counted: Timeline | None = None

    @property
    def timeline(self) -> Timeline:
        return self.layout.timeline if self._counted is None else self._counted

    @property
    def size(self) -> Size:
        orientation = self.converter.orientation
        return orientation.size(self.stored_size) if orientation else self.stored_size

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
        if not self.layout.seekable:
            self._count(indices, on_frame)
            return
        for run in self._read_quickly(self.layout.runs(indices), on_frame):
            if not self._read_carefully(run, on_frame):
                self.decode([i for i in indices if not self.timeline.lost[i]], on_frame)
                return

    def close(self) -> None:
        while self._unused_media:
            self._unused_media.pop().close()

    def _media(self) -> closing[Media]:
        try:
            return closing(self._unused_media.pop())
        except IndexError:
            return closing(Media(self._blob, self._settings))

    def _read_quickly(self, runs: list[Run], on_frame: OnFrame) -> list[Run]:
        """Returns the runs that did not go as predicted."""
        threads = self._settings.threads
        decoders = min(threads, len(runs))
        crew, waiting, doubtful = Crew(threads), deque(runs), []

        def shed(index: int, frame: av.VideoFrame) -> None:
            self.converter.observe(frame)
            crew.shed(partial(on_frame, index, frame))

        def decode() -> None:
            with self._media() as media:
                media.use_threads(threads // decoders)
                try:
                    while (run := _take(waiting)) is not None:
                        outcome = decode_run(media, self.layout, run, shed, skip=True)
                        if not outcome.is_clean(run.start):
                            doubtful.append(run)
                finally:
                    waiting.clear()  # after an error, the other decoders stop too

        crew.run([decode] * decoders)
        return sorted(doubtful)

    def _read_carefully(self, run: Run, on_frame: OnFrame) -> bool:
        """False if the container proved misleading, so that the whole read must start again."""
        layout = self.layout
        # Starting a keyframe earlier shows whether the run's own keyframe is really at fault.
        lead_in = int(layout.keys[max(0, int(np.searchsorted(layout.keys, run.start)) - 1)])
        with self._media() as media:
            outcome = decode_run(media, layout, run._replace(start=lead_in), on_frame, skip=False)
        if outcome.entered(run.start):
            outcome.bad = {n for n in outcome.bad if layout.decodes_from(run.start, n)}
            outcome.absent = {n for n in outcome.absent if layout.decodes_from(run.start, n)}
        elif not (outcome.entered(lead_in) and outcome.bad):
            self.layout = layout.with_keys(layout.keys[:1])  # its keyframes are not real ones
            return False
        if outcome.bad or self._dropped_frames(outcome):
            self._mark_lost(run, outcome)
        elif outcome.absent or outcome.disordered:
            timeline = replace(layout.timeline, numbering=layout.timeline.numbering + 1)
            self.layout = replace(layout, timeline=timeline, seekable=False)
            return False
        return True

    def _dropped_frames(self, outcome: Outcome) -> bool:
        """Whether packets that gave no frame were damaged, rather than never meant to give one."""
        if self.codec not in ("h264", "hevc") or outcome.interlaced or outcome.disordered:
            return False
        absent = np.array(sorted(outcome.absent), np.int64)
        layout = self.layout
        own_key = layout.keys[np.searchsorted(layout.keys, absent, "right") - 1]
        leading = layout.entry(absent) != own_key  # as after a splice
        return bool((~leading & (layout.table.size[absent] > _LARGEST_HEADER_PACKET)).any())

    def _mark_lost(self, run: Run, outcome: Outcome) -> None:
        """Damage is mostly silent, so nothing is trusted until the decoder confirms a keyframe."""
        beyond = self.layout.next_key(run.stop)
        recoveries = outcome.clean_keys - outcome.bad
        spans = [
            (n, min((k for k in recoveries if k > n), default=beyond))
            for n in outcome.bad | outcome.absent
        ]
        self.layout = self.layout.spoiled(spans)

    def _count(self, indices: Sequence[int], on_frame: OnFrame) -> None:
        counter = Counter(self.layout, set(indices), on_frame)
        with self._media() as media:
            counter.decode(media, None if self._counted is None else max(indices, default=0))
        if self._counted is None:
            self._counted = counter.timeline(self.layout.timeline)


def _take(waiting: deque[Run]) -> Run | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
