"""Seeks to a run of packets, decodes it, and reports whether it went as the layout predicts.

    stored   I0  P4  B2  b1  b3  P8  B6  b5  b7  P12 ...     b: no frame refers to it
    wanted                               x
    decoded  I0  P4  B2          P8  B6  b5                  seek to I0, skip b1 and b3, stop at b5

Each packet's pts is replaced by its number, which the decoder hands on to the frame. So every
frame that comes out says which packet it is from, whatever the file's timestamps are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain, groupby, islice
from typing import Any

import av

from qwen_vl_safe._formats.av1 import Pruner
from qwen_vl_safe._video.pyav.inspection import Inspector
from qwen_vl_safe._video.pyav.layout import MAX_REORDER, UNKNOWN, DecodeRun, Layout, PacketTable
from qwen_vl_safe._video.pyav.stream import OpenStream

OnFrame = Callable[[int, av.VideoFrame], None]  # given the frame's index
Numbered = tuple[int, av.VideoFrame]  # a frame, after the number of its packet
Packets = Iterator["av.Packet[Any]"]

_KEYFRAMES_BACK = (0, 1, 4)
_SEEKS_BY_DTS = ("mpegts", "mpeg")


class Mode(Enum):
    """How a run is decoded."""

    QUICK = auto()  # leaves out what nothing needs, and gives up if frames come in the wrong order
    CAREFUL = auto()  # decodes every packet, whatever happens
    # The run must end before a keyframe. Its nth frame out is taken for its nth by timestamp.
    IN_OUTPUT_ORDER = auto()


@dataclass
class Outcome:
    """What a run showed. The sets hold packet numbers."""

    corrupt: set[int] = field(default_factory=set)  # failed to decode, or came out damaged
    true_keyframes: set[int] = field(default_factory=set)  # as the decoder itself confirms
    frameless: set[int] = field(default_factory=set)  # should have given a frame, and did not
    bad_bytes: bool = False  # damage showed without decoding, so all of it can be found that way
    out_of_order: bool = False  # packets or frames did not come as the table has them
    misdated: bool = False  # in particular, a frame came after one with a later timestamp
    interlaced: bool = False  # two packets may then make one frame

    def could_start_at(self, packet: int) -> bool:
        return packet == 0 or packet in self.true_keyframes

    @property
    def only_timestamps_are_wrong(self) -> bool:
        return self.misdated and not (self.corrupt or self.bad_bytes)

    def is_clean(self, start: int) -> bool:
        surprised = self.corrupt or self.frameless or self.out_of_order
        return self.could_start_at(start) and not surprised


def decode_run(
    stream: OpenStream, layout: Layout, run: DecodeRun, on_frame: OnFrame, mode: Mode
) -> Outcome:
    has_unwanted = run.stop - run.start + 1 > len({run.start, *run.wanted})
    skips = mode is Mode.QUICK and has_unwanted
    decoder = RunDecoder(stream, layout, run.start, skips)
    if mode is Mode.IN_OUTPUT_ORDER:
        decoder.go_by_output_order(run.stop)
    outcome = decoder.outcome
    outcome.frameless.update(run.wanted)

    def deliver(frames: list[Numbered]) -> None:
        for number, frame in frames:
            if number in run.wanted:
                on_frame(run.wanted[number], frame)

    for number in range(run.start, run.stop + 1):
        packet = decoder.next_packet()
        if packet is None:
            break
        deliver(decoder.send(packet, number in run.wanted))
        if mode is Mode.QUICK and outcome.only_timestamps_are_wrong:
            break
    else:
        decoder.inspect_one_more()
    deliver(decoder.drain(run.stop))
    return outcome


def prune(pruner: Pruner, packet: av.Packet[Any], optional: bool) -> av.Packet[Any] | None:
    """The AV1 packet or, if its own picture is optional, what later frames need of it."""
    if (data := pruner.pruned(memoryview(packet), optional)) is None:
        return packet
    return _packet_of(data) if data else None


def _packet_of(data: bytes) -> av.Packet[Any]:
    packet: av.Packet[Any] = av.Packet(len(data))  # so that FFmpeg adds the padding it needs
    packet.update(data)
    return packet


class RunDecoder:
    """Feeds packets to the decoder from a keyframe on, and holds each frame against the layout.

    If it ``skips``, it leaves out the frames that are not needed and that nothing refers to.
    """

    def __init__(self, stream: OpenStream, layout: Layout, start: int, skips: bool) -> None:
        self._packets = packets_from(stream, layout, start)
        self._codec, self._layout, self._inspector = stream.decoder, layout, Inspector(stream)
        self.start = start
        self.position = start  # the number of the packet that is sent next
        order_is_known = layout.reorders or not layout.table.may_reorder
        self._skips = skips and order_is_known and stream.can_skip_frames()
        self._av1_pruner = Pruner() if self._skips and stream.codec == "av1" else None
        self._latest_pts = UNKNOWN
        self._by_timestamp: Iterator[int] | None = None
        self.outcome = Outcome()
        self._codec.open(strict=False)  # a failure here is the decoder's, not damage

    def go_by_output_order(self, stop: int) -> None:
        shown = filter(self._should_show, range(self.start, stop + 1))
        self._by_timestamp = iter(sorted(shown, key=self._layout.pts.item))

    def next_packet(self) -> av.Packet[Any] | None:
        """The packet to send, with its bytes inspected. None if it is not as the table has it."""
        packet = next(self._packets, None)
        if packet is None or packet.size != self._layout.table.size[self.position]:
            self.outcome.out_of_order = True
            return None
        self._blame_bytes(self._inspector.damaged(packet, self.position))
        return packet

    def inspect_one_more(self) -> None:
        """Damage that begins in the last packet may show only in the next."""
        if not self._inspector.knows_codec or self.position == len(self._layout.table):
            return
        if (packet := next(self._packets, None)) is not None:
            damaged = self._inspector.damaged(packet, self.position)
            self._blame_bytes([number for number in damaged if number < self.position])

    def send(self, packet: av.Packet[Any], is_needed: bool) -> list[Numbered]:
        """The frames that come out, which may be those of earlier packets."""
        number = self.position
        self.position += 1
        is_needed = is_needed or number == self.start
        skippable = self._skips and not is_needed and not self.outcome.interlaced
        if self._av1_pruner is None:
            self._codec.skip_frame = "NONREF" if skippable else "DEFAULT"
        elif (pruned := prune(self._av1_pruner, packet, skippable)) is not None:
            packet = pruned
        else:
            return []
        if number == self.start and (preamble := self._layout.table.preamble_of(number)):
            packet = _packet_of(preamble + bytes(packet))
        if not skippable and self._should_show(number):
            self.outcome.frameless.add(number)  # until its frame comes out
        packet.pts = number
        return self._decode(packet, number)

    def drain(self, last: int) -> list[Numbered]:
        """The frames that the decoder holds back. A failure is blamed on the packet ``last``."""
        frames = self._decode(None, last)
        self._codec.flush_buffers()
        return frames

    def _blame(self, number: int) -> None:
        """A leading frame of the run's first keyframe fails rightly, for want of references."""
        if self._layout.decodes_from(self.start, number):
            self.outcome.corrupt.add(number)

    def _blame_bytes(self, numbers: list[int]) -> None:
        for number in numbers:
            self.outcome.bad_bytes = True
            self._blame(number)

    def _should_show(self, number: int) -> bool:
        hidden = self._layout.table.hidden[number]
        return not hidden and self._layout.decodes_from(self.start, number)

    def _decode(self, packet: av.Packet[Any] | None, number: int) -> list[Numbered]:
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError:
            self._blame(number)
            return []
        numbered: list[Numbered] = []
        for frame in frames:
            if frame.pts is None or not self.start <= frame.pts < self.position:
                self.outcome.out_of_order = True
            elif self._should_show(frame.pts):
                taken_for = self._check(frame, frame.pts)
                if taken_for is not None:
                    numbered.append((taken_for, frame))
        return numbered

    def _check(self, frame: av.VideoFrame, number: int) -> int | None:
        """Notes what the frame shows. It returns the packet that the frame is taken for, if any."""
        outcome = self.outcome
        outcome.frameless.discard(number)
        outcome.interlaced |= bool(frame.interlaced_frame)
        if frame.is_corrupt:
            outcome.corrupt.add(number)
        elif frame.key_frame:
            outcome.true_keyframes.add(number)
        if self._by_timestamp is not None:
            in_this_place = next(self._by_timestamp, None)
            outcome.out_of_order |= in_this_place is None  # a packet gave two frames
            return in_this_place
        pts = int(self._layout.pts[number])
        if pts <= self._latest_pts:
            outcome.out_of_order = outcome.misdated = True
        self._latest_pts = pts
        if self.start and not outcome.true_keyframes:
            return None
        return number


# Seeking gets the demuxer to a given packet. Seeks often land late, so each is checked.
#
#     keyframes   K0 . . . K1 . . . K2 . . . K3 . . .      wanted: K2
#     seek to K2                             ^ landed here, past it
#     seek to K1           ^ then read on until the packet with K2's pts and size comes
#
# The last resort is to reopen the file and count packets from its start.


def packets_from(stream: OpenStream, layout: Layout, start: int) -> Packets:
    if layout.table.parameters_change:
        stream.rewind()
    else:  # nothing asks a packet whether it is a keyframe
        stream.stop_parsing()
    if not (start == 0 and stream.at_start):
        gop = int(layout.keyframes.searchsorted(start))
        targets = (int(layout.keyframes[max(0, gop - back)]) for back in _KEYFRAMES_BACK)
        for keyframe, _ in groupby(targets):
            if (found := _seek(stream, layout.table, keyframe, start)) is not None:
                return found
    stream.rewind()
    packets = _until_error(stream.packets())
    for packet in islice(packets, start):
        _pass_over(stream, layout.table, packet)
    return packets


def _seek(stream: OpenStream, table: PacketTable, keyframe: int, start: int) -> Packets | None:
    by_dts = stream.format in _SEEKS_BY_DTS and table.dts[keyframe] != UNKNOWN
    try:
        stream.seek(int(table.dts[keyframe] if by_dts else table.pts[keyframe]))
    except av.FFmpegError:
        return None
    packets = _until_error(stream.packets())
    too_late = max(table.pts[start : start + MAX_REORDER].tolist())
    for packet in packets:
        if packet.pts == table.pts[start] and packet.size == table.size[start]:
            return chain([packet], packets)
        _pass_over(stream, table, packet)
        if packet.pts is not None and packet.pts >= too_late:
            break
    return None


def _pass_over(stream: OpenStream, table: PacketTable, packet: av.Packet[Any]) -> None:
    """The demuxer hands new codec parameters over once, with the first packet read that needs them.

        sample entry   A A A A B B B B B B B B
        keyframes      K . . . K . . . K . . .
                               ^ landed ^ wanted      B's parameters come with the one passed over

    So the decoder must see that packet, and a demuxer that has read without it starts afresh.
    """
    if table.parameters_change and packet.is_keyframe:
        with suppress(av.FFmpegError):  # if this packet is damaged, no wanted frame depends on it
            stream.decoder.decode(packet)
        stream.decoder.flush_buffers()


def _until_error(packets: Packets) -> Packets:
    """The caller sees the packets run out early, and treats that as trouble."""
    with suppress(av.FFmpegError):
        yield from packets
