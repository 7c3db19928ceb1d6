"""Decodes from the first packet and counts, for files whose timestamps prove nothing."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from typing import Any

import av
import numpy as np

from qwen_vl_safe._video.protocol import CannotReadError
from qwen_vl_safe._video.pyav.decode import OnFrame
from qwen_vl_safe._video.pyav.inspection import Inspector
from qwen_vl_safe._video.pyav.layout import MAX_REORDER, MISSING, Layout
from qwen_vl_safe._video.pyav.stream import OpenStream
from qwen_vl_safe._video.timeline import Timeline


class FrameCounter:
    """Counts frames in one pass. After damage it trusts no frame until the next keyframe."""

    def __init__(self, stream: OpenStream, layout: Layout) -> None:
        stream.rewind()
        stream.decoder.open(strict=False)
        self.stream, self._layout, self._inspector = stream, layout, Inspector(stream)
        self._unread = enumerate(islice(stream.packets(), len(layout.table)))
        self._number = -1  # of the last packet read
        self._has_ended = False
        self._out: dict[int, av.VideoFrame] = {}  # by index: the frames of the last packet
        # For each packet, the index that its frame would have if every packet gave one.
        self._listed_index = np.zeros(len(layout.table), np.int64)
        present = np.flatnonzero(layout.packet_of != MISSING)
        self._listed_index[layout.packet_of[present]] = present
        self._packets: list[int] = []  # of each frame so far; MISSING for a lost one
        self._recent: list[int] = []  # packets of the last frames out, good or not
        self._last_bad: int | None = None
        self._frameless = 0  # packets so far that rightly gave no frame

    def reaches(self, wanted: Collection[int]) -> bool:
        return all(index in self._out or index >= len(self._packets) for index in wanted)

    def decode(self, wanted: Collection[int], on_frame: OnFrame, to_the_end: bool) -> None:
        """Goes on from where the last call stopped."""
        last = max(wanted, default=0)
        while True:
            for index, frame in self._out.items():
                if index in wanted:
                    on_frame(index, frame)
            if self._has_ended or (len(self._packets) > last and not to_the_end):
                return
            self._out = {}
            self._advance()

    def _advance(self) -> None:
        table = self._layout.table
        try:
            numbered = next(self._unread, None)
        except av.FFmpegError:
            numbered, self._last_bad = None, self._number + 1
        if numbered is None:
            if table.truncated and table.may_reorder:  # frames shown before held ones may be gone
                self._last_bad = len(table)
            self._has_ended = True
            self._decode_packet(None, self._number)
            return
        self._number, packet = numbered
        for damaged in self._inspector.damaged(packet, self._number):
            self._distrust_from(damaged)
        if table.damaged[self._number]:
            self._distrust_from(self._number)
        packet.pts = self._number
        self._decode_packet(packet, self._number)

    def _decode_packet(self, packet: av.Packet[Any] | None, number: int) -> None:
        try:
            frames = self.stream.decoder.decode(packet)
        except av.FFmpegError:
            if self._packets or not self._layout.table.hidden[number]:
                self._last_bad = number
            return
        for frame in frames:
            known = frame.pts is not None and 0 <= frame.pts < len(self._listed_index)
            own_packet = frame.pts if known and frame.pts is not None else number
            if not self._layout.table.hidden[own_packet]:
                self._take(frame, own_packet)

    def _take(self, frame: av.VideoFrame, own_packet: int) -> None:
        packets = self._packets
        if frame.is_corrupt:
            self._distrust_from(own_packet)
        elif frame.key_frame:
            self._resume_at(own_packet)
        self._recent = [*self._recent[-MAX_REORDER:], own_packet]
        if self._last_bad is None:
            self._out[len(packets)] = frame
            packets.append(own_packet)

    def _distrust_from(self, damaged: int) -> None:
        """Frames of later packets may have come out already, since they are shown earlier."""
        self._last_bad = max(damaged, self._last_bad or 0)
        latest = self._packets[-MAX_REORDER:]
        self._packets[-MAX_REORDER:] = [MISSING if p >= damaged else p for p in latest]

    def _resume_at(self, keyframe: int) -> None:
        """Take up the count again at a keyframe, from its place in the packet list.

            packet   0  1  2  3  4  5  6  7
                     K  .  o  K  .  x  .  K       o: gives no frame, rightly     x: damaged
            frame    0  1     2  3  -  -  6

        At packet 3 the count is one behind the list, so one packet was frameless. Packet 7 is
        therefore frame 6, whatever came out in between, and frames 4 and 5 are lost.
        """
        index = int(self._listed_index[keyframe])
        if not self._layout.reorders:  # the list is in decode order, so add the leading frames
            index += sum(packet > keyframe for packet in self._recent)
        if self._last_bad is None:
            self._frameless = index - len(self._packets)
        elif keyframe > self._last_bad:
            self._packets += [MISSING] * (index - self._frameless - len(self._packets))
            self._last_bad = None

    def timeline(self, expected: Timeline) -> Timeline:
        """What a complete pass has found."""
        packets = np.array(self._packets, np.int64)
        if self._last_bad is not None:
            tail = len(self._layout.timeline) - self._frameless - len(packets)
            packets = np.append(packets, np.full(max(0, tail), MISSING))
        if not len(packets):
            raise CannotReadError("its decoder gives no frames")
        lost = packets == MISSING
        if len(packets) == len(expected):
            return replace(expected, lost=lost | expected.lost)
        if lost.any():
            seconds = np.arange(len(packets)) * expected.duration / len(packets)
        else:
            seconds = np.sort(self._layout.timeline.seconds[self._listed_index[packets]])
        return replace(
            expected,
            seconds=seconds - seconds[0],
            duration=expected.duration - float(seconds[0]),
            lost=lost,
            depth=np.arange(len(packets)),
            numbering=expected.numbering + 1,
        )
