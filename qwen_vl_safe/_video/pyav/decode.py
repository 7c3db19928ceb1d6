"""Decodes one run of packets, and reports whether it went exactly as the layout predicts.

    stored   I0  P4  B2  b1  b3  P8  B6  b5  b7  P12 ...     b: no frame refers to it
    wanted                               x
    decoded  I0  P4  B2          P8  B6  b5                  seek to I0, skip b1 and b3, stop at b5

Each packet's pts is replaced by its number, which the decoder hands on to the frame. So every
frame that comes out says which packet it is from, whatever the file's timestamps are.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from typing import Any

import av
import numpy as np

from qwen_vl_safe._formats.av1 import Pruner
from qwen_vl_safe._formats.framing import framing_of
from qwen_vl_safe._video.pyav.layout import MAX_REORDER, UNKNOWN, DecodeRun, Layout, PacketTable
from qwen_vl_safe._video.pyav.stream import OpenStream
from qwen_vl_safe._video.timeline import Mask

OnFrame = Callable[[int, av.VideoFrame], None]  # given the frame's index


Packets = Iterator["av.Packet[Any]"]

_KEYFRAMES_BACK = (0, 1, 4)
_SEEKS_BY_DTS = ("mpegts", "mpeg")


_NOT_ZERO = re.compile(rb"[^\0]")
_SHORTEST_RUN, _LONGEST_RUN = 32, 512
_SUPERBLOCK_PIXELS = 64 * 64
_EDGE = bytes(4)
_FILL_BYTES = 8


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


def prune(pruner: Pruner, packet: av.Packet[Any], optional: bool) -> av.Packet[Any] | None:
    """The AV1 packet or, if its own picture is optional, what later frames need of it."""
    if (data := pruner.pruned(memoryview(packet), optional)) is None:
        return packet
    if not data:
        return None
    rest: av.Packet[Any] = av.Packet(len(data))  # so that FFmpeg adds the padding it needs
    rest.update(data)
    return rest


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
        elif (pruned := prune(self._av1_pruner, packet, skippable)) is not None:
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


# Gets the demuxer to a given packet. Seeks often land late, so each is checked.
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
    try:
        yield from packets
    except av.FFmpegError:
        return


class Inspector:
    """Sees the packets in order, since damage that shows in one often began in the one before.

        |data 000000 data|data|        zeros inside coded data: the first is damaged
        |data 00000000000|data|        padding
        |data 00000000000|0000 data|   both are damaged
        |data ...........|.........|   the second is malformed, so bytes were dropped or inserted
                                       somewhere before it: both are damaged
        |data            |00000000.|   the second is overwritten from its very start: only it is

    So a packet is cleared only once the next has been seen.
    """

    def __init__(self, stream: OpenStream) -> None:
        self._stream = stream
        self._framing = framing_of(stream.codec, stream.decoder.extradata or b"")
        self._run = bytes(_suspicious_zeros(stream))
        # These two have so little framing that one packet of stray bytes in fifty passes.
        self._reach = 2 if stream.codec in ("vp9", "av1") else 1
        self._seen = 0
        self._last_byte: int | None = None
        self._zeros_ran_on = False

    @property
    def knows_codec(self) -> bool:
        return self._framing is not None

    def damaged(self, packet: av.Packet[Any], number: int) -> list[int]:
        """The numbers of the packets that this one shows to be damaged."""
        if self._framing is None:
            return []
        data = bytes(packet)
        units = self._framing(data)
        # An encoder that pads one packet pads the next too.
        earlier = int(self._zeros_ran_on and not data.endswith(_EDGE))
        if units is None:
            is_fill = data.startswith(data[:1] * _FILL_BYTES)
            earlier = int(self._last_byte == data[0]) if is_fill else min(self._reach, self._seen)
        is_damaged = units is None or any(self._holds_zeros(data, *unit) for unit in units)
        self._last_byte, self._seen = data[-1], self._seen + 1
        self._zeros_ran_on = data.endswith(_EDGE) and self._is_followed_by_zeros(packet)
        return list(range(number - earlier, number + is_damaged))

    def _holds_zeros(self, data: bytes, start: int, end: int) -> bool:
        """Zeros that reach the unit's end are padding."""
        found = data.find(self._run, start, end)
        return found >= 0 and _NOT_ZERO.search(data, found, end) is not None

    def _is_followed_by_zeros(self, packet: av.Packet[Any]) -> bool:
        """In an MP4, zeros can run on into sound, where no structure is there to break."""
        if self._stream.format != "mov" or packet.pos is None:
            return False
        return self._stream.blob.read(packet.pos + packet.size, _FILL_BYTES) == bytes(_FILL_BYTES)


def _suspicious_zeros(stream: OpenStream) -> int:
    """H.264 and HEVC escape every third zero. In the others, a flat picture can code as zeros."""
    if stream.codec in ("vp9", "av1"):
        superblocks = stream.size.height * stream.size.width // _SUPERBLOCK_PIXELS
        return min(max(superblocks, _SHORTEST_RUN), _LONGEST_RUN)
    return _LONGEST_RUN if stream.codec == "vp8" else _SHORTEST_RUN


def inspect_all(stream: OpenStream, count: int) -> Mask:
    """Which of the first ``count`` packets are damaged. It reads them all, and decodes none."""
    stream.rewind()
    damaged, inspector, number = np.zeros(count, bool), Inspector(stream), -1
    try:
        for number, packet in enumerate(islice(stream.packets(), count)):
            damaged[inspector.damaged(packet, number)] = True
    except av.FFmpegError:
        damaged[number + 1 :] = True
    return damaged
