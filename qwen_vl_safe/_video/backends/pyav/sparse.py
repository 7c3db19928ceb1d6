"""Decodes one run of packets, and reports whether it went exactly as the layout predicts.

    stored   I0  P4  B2  b1  b3  P8  B6  b5  b7  P12 ...     b: no frame refers to it
    wanted                               x
    decoded  I0  P4  B2          P8  B6  b5                  seek to I0, skip b1 and b3, stop at b5

Each packet's pts is replaced by its number, which the decoder hands on to the frame. So every
frame that comes out says which packet it is from, whatever the file's timestamps are.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import av

from qwen_vl_safe._video.backends.pyav.av1 import Pruner
from qwen_vl_safe._video.backends.pyav.inspection import Inspector
from qwen_vl_safe._video.backends.pyav.layout import DecodeRun, Layout
from qwen_vl_safe._video.backends.pyav.seeking import packets_from
from qwen_vl_safe._video.backends.pyav.stream import OpenStream
from qwen_vl_safe._video.backends.pyav.table import UNKNOWN

OnFrame = Callable[[int, av.VideoFrame], None]  # given the frame's index


@dataclass
class Outcome:
    """What a run showed. The sets hold packet numbers."""

    corrupt: set[int] = field(default_factory=set)  # failed to decode, or came out damaged
    true_keyframes: set[int] = field(default_factory=set)  # as the decoder itself confirms
    frameless: set[int] = field(default_factory=set)  # should have given a frame, and did not
    bad_bytes: bool = False  # damage showed without decoding, so all of it can be found that way
    out_of_order: bool = False  # packets or frames did not come as the table has them
    interlaced: bool = False  # two packets may then make one frame

    def could_start_at(self, packet: int) -> bool:
        return packet == 0 or packet in self.true_keyframes

    def is_clean(self, start: int) -> bool:
        surprised = self.corrupt or self.frameless or self.out_of_order
        return self.could_start_at(start) and not surprised


def decode_run(
    stream: OpenStream, layout: Layout, run: DecodeRun, on_frame: OnFrame, skip: bool
) -> Outcome:
    """With ``skip``, frames that are neither wanted nor referred to are left out."""
    packets = packets_from(stream, layout, run.start)
    order_is_known = layout.reorders or not layout.table.may_reorder
    has_unwanted = run.stop - run.start + 1 > len({run.start, *run.wanted})
    skip = skip and has_unwanted and order_is_known and stream.can_skip_frames()
    decoder = _RunDecoder(stream, layout, run, on_frame, skip)
    outcome, inspector = decoder.outcome, Inspector(stream)
    for number in range(run.start, run.stop + 1):
        packet = next(packets, None)
        if packet is None or packet.size != layout.table.size[number]:
            outcome.out_of_order = True
            break
        decoder.blame_bytes(inspector.damaged(packet, number))
        decoder.send(packet, number)
    # Damage that begins in the last packet may show only in the next.
    after = run.stop + 1
    if (
        inspector.knows_codec
        and after < len(layout.table)
        and (packet := next(packets, None)) is not None
    ):
        decoder.blame_bytes([n for n in inspector.damaged(packet, after) if n < after])
    decoder.drain()
    return outcome


class _RunDecoder:
    """Feeds one run's packets to the decoder, and holds each frame against the layout."""

    def __init__(
        self, stream: OpenStream, layout: Layout, run: DecodeRun, on_frame: OnFrame, skip: bool
    ) -> None:
        self._codec, self._layout, self._run = stream.decoder, layout, run
        self._on_frame, self._skip = on_frame, skip
        self._av1_pruner = Pruner() if skip and stream.codec == "av1" else None
        self._latest_pts = UNKNOWN
        self.outcome = Outcome(frameless=set(run.wanted))
        self._codec.open(strict=False)  # a failure here is the decoder's, not damage

    def send(self, packet: av.Packet[Any], number: int) -> None:
        needed = number == self._run.start or number in self._run.wanted
        skippable = self._skip and not needed and not self.outcome.interlaced
        if self._av1_pruner is None:
            self._codec.skip_frame = "NONREF" if skippable else "DEFAULT"
        elif (pruned := self._av1_pruner.to_decode(packet, skippable)) is not None:
            packet = pruned
        else:
            return
        if not skippable and self._should_show(number):
            self.outcome.frameless.add(number)  # until its frame comes out
        packet.pts = number
        self._decode(packet, number)

    def drain(self) -> None:
        self._decode(None, self._run.stop)
        self._codec.flush_buffers()

    def blame(self, number: int) -> None:
        """A leading frame of the run's first keyframe fails rightly, for want of references."""
        if self._layout.decodes_from(self._run.start, number):
            self.outcome.corrupt.add(number)

    def blame_bytes(self, numbers: list[int]) -> None:
        for number in numbers:
            self.outcome.bad_bytes = True
            self.blame(number)

    def _should_show(self, number: int) -> bool:
        hidden = self._layout.table.hidden[number]
        return not hidden and self._layout.decodes_from(self._run.start, number)

    def _decode(self, packet: av.Packet[Any] | None, number: int) -> None:
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError:
            self.blame(number)
            return
        for frame in frames:
            if frame.pts is None or not self._run.start <= frame.pts <= self._run.stop:
                self.outcome.out_of_order = True
            elif self._should_show(frame.pts):
                self._receive(frame, frame.pts)

    def _receive(self, frame: av.VideoFrame, number: int) -> None:
        outcome, pts = self.outcome, int(self._layout.pts[number])
        outcome.out_of_order |= pts <= self._latest_pts
        self._latest_pts = pts
        outcome.frameless.discard(number)
        outcome.interlaced |= bool(frame.interlaced_frame)
        if frame.is_corrupt:
            outcome.corrupt.add(number)
        elif frame.key_frame:
            outcome.true_keyframes.add(number)
        if number in self._run.wanted and (self._run.start == 0 or outcome.true_keyframes):
            self._on_frame(self._run.wanted[number], frame)
