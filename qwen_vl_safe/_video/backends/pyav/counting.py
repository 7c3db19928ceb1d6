"""Decodes from the first packet and counts, for files whose timestamps prove nothing."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from typing import Any

import av
import numpy as np

from qwen_vl_safe._video.backends.protocol import CannotReadError
from qwen_vl_safe._video.backends.pyav.layout import Layout
from qwen_vl_safe._video.backends.pyav.media import Media
from qwen_vl_safe._video.backends.pyav.sparse import OnFrame
from qwen_vl_safe._video.backends.pyav.table import REORDER_REACH
from qwen_vl_safe._video.backends.pyav.zeros import ZeroWatch
from qwen_vl_safe._video.timeline import Timeline


class Counter:
    """One pass. After damage it distrusts every frame, and finds its place at the next keyframe."""

    def __init__(self, layout: Layout, wanted: Collection[int], on_frame: OnFrame) -> None:
        self._layout, self._wanted, self._on_frame = layout, wanted, on_frame
        self._rank = np.zeros(len(layout.table), np.int64)
        present = np.flatnonzero(layout.packet_of >= 0)
        self._rank[layout.packet_of[present]] = present
        self._packets: list[int] = []  # of each frame so far; -1 for a lost one
        self._recent: list[int] = []  # packets of the last frames out, good or not
        self._last_bad: int | None = None
        self._frameless = 0  # packets so far that rightly gave no frame

    def decode(self, media: Media, up_to_frame: int | None = None) -> None:
        table = self._layout.table
        media.rewind()
        media.decoder.open(strict=False)
        number, zeros = -1, ZeroWatch(media.codec)
        try:
            for number, packet in enumerate(islice(media.packets(), len(table))):
                if zeros.first_damaged(packet, number) is not None or table.broken[number]:
                    self._last_bad = number
                packet.pts = number
                self._decode_packet(media, packet, number)
                if up_to_frame is not None and len(self._packets) > up_to_frame:
                    return
        except av.FFmpegError:
            self._last_bad = number + 1
        if table.truncated and table.has_delay:  # frames shown before the held ones may be gone
            self._last_bad = len(table)
        self._decode_packet(media, None, number)

    def _decode_packet(self, media: Media, packet: av.Packet[Any] | None, number: int) -> None:
        try:
            frames = media.decoder.decode(packet)
        except av.FFmpegError:
            if self._packets or not self._layout.table.hidden[number]:
                self._last_bad = number
            return
        for frame in frames:
            known = frame.pts is not None and 0 <= frame.pts < len(self._rank)
            source = frame.pts if known and frame.pts is not None else number
            if not self._layout.table.hidden[source]:
                self._take(frame, source)

    def _take(self, frame: av.VideoFrame, source: int) -> None:
        packets = self._packets
        if frame.is_corrupt:
            self._last_bad = max(source, self._last_bad or 0)
            packets[-REORDER_REACH:] = [-1 if p > source else p for p in packets[-REORDER_REACH:]]
        elif frame.key_frame:
            self._anchor(source)
        self._recent = [*self._recent[-REORDER_REACH:], source]
        if self._last_bad is None:
            if len(packets) in self._wanted:
                self._on_frame(len(packets), frame)
            packets.append(source)

    def _anchor(self, key: int) -> None:
        place = int(self._rank[key])
        if not self._layout.reorders:  # the rank is in decoding order, so add the leading frames
            place += sum(packet > key for packet in self._recent)
        if self._last_bad is None:
            self._frameless = place - len(self._packets)
        elif key > self._last_bad:
            self._packets += [-1] * (place - self._frameless - len(self._packets))
            self._last_bad = None

    def timeline(self, expected: Timeline) -> Timeline:
        """What a complete pass has found."""
        packets = np.array(self._packets, np.int64)
        if self._last_bad is not None:
            tail = len(self._layout.timeline) - self._frameless - len(packets)
            packets = np.append(packets, np.full(max(0, tail), -1))
        if not len(packets):
            raise CannotReadError("its decoder gives no frames")
        lost = packets < 0
        if len(packets) == len(expected):
            return replace(expected, lost=lost | expected.lost)
        if lost.any():
            seconds = np.arange(len(packets)) * expected.duration / len(packets)
        else:
            seconds = np.sort(self._layout.timeline.seconds[self._rank[packets]])
        return replace(
            expected,
            seconds=seconds - seconds[0],
            duration=expected.duration - float(seconds[0]),
            lost=lost,
            depth=np.arange(len(packets)),
            numbering=expected.numbering + 1,
        )
