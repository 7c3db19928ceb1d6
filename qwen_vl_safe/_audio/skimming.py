"""Reads the packets before a range without decoding them, where a seek would lose their count.

A sample's position is the number of samples before it, which timestamps give only to within 15 ms.
So the packets are taken in groups, and one frame of silence stands for each group that is evenly
timed. Any other group is decoded, and the track places both kinds as it always does.

The range's samples are the same only if they do not depend on what was left out. Where they might,
the track is read again from its start.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import TypeAlias, cast

import av
import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._audio.losses import seconds_of, silence_like

Packet: TypeAlias = "av.Packet[av.AudioStream]"

# By format and codec: the seconds for which a decoder must run before its past is forgotten.
RUN_UP_S = {
    ("mov", "aac"): 1.0,
    ("mov", "opus"): 3.0,
    ("matroska", "opus"): 3.0,
    ("wav", "adpcm_ms"): 1.0,
    ("wav", "adpcm_ima_wav"): 1.0,
}
_GROUP = 32  # more packets than the track looks ahead before it moves any
_EARLY_TRIAL = 16  # trying this group spares the walk to most files that would fail in the range
_FIRST_OPUS_MUSIC_MODE = 16 << 3  # of a packet's first byte
_OPUS_FRAME_LENGTH = 0b11 << 3  # there too
_AAC_CHANNEL_ELEMENTS = {0, 1}  # one channel, and a pair; a packet's first three bits name it
if not hasattr(av.Packet, "has_sidedata"):  # PyAV 15 would not show that the format changes
    del RUN_UP_S["mov", "aac"]


class SeekInDoubtError(Exception):
    """The track has to be opened again, and read from its start."""


def is_speech_coded(packet: Packet) -> bool:
    """Whether Opus is in its speech mode here, which depends on all that came before."""
    return packet.size > 0 and memoryview(packet)[0] < _FIRST_OPUS_MUSIC_MODE


class Skimmer:
    """Chooses the packets to decode, and decodes them. It leaves out none from ``until_pts`` on."""

    def __init__(self, context: av.AudioCodecContext, unit_s: float, until_pts: float) -> None:
        self._context, self._unit_s, self._until_pts = context, unit_s, until_pts
        self._codec = context.codec.canonical_name
        self._last_frames: list[av.AudioFrame] = []  # of the latest packet that was decoded
        self._left_out: Packet | None = None  # it stands for its group
        self._forms: set[int] = set()  # what the packets' first bytes have said of their format
        self._silence: av.AudioFrame | None = None

    def chosen(self, before: Packet, packets: Iterator[Packet]) -> Iterator[Packet]:
        was_even = False
        for number in count(1):
            group = list(islice(packets, _GROUP))
            if not group:
                return
            self._require_one_format(group)
            joined = [before, *group]
            is_even = self._is_even(joined)
            if not is_even and _goes_back(joined):
                # After a join, the clock no longer says where the range is.
                self._until_pts = -math.inf
            last_pts = group[-1].pts
            is_early = last_pts is not None and last_pts < self._until_pts
            may_leave_out = is_early and was_even and is_even
            may_be_changed = self._left_out is not None and not is_early
            is_tried = may_be_changed or (may_leave_out and number == _EARLY_TRIAL)
            if self._codec == "aac" and is_tried:
                self._require_no_noise(joined)
            if may_leave_out:
                self._left_out = group[0]
                yield group[0]
            else:
                yield from group
            before, was_even = group[-1], is_even

    def decode(self, packet: Packet) -> list[av.AudioFrame]:
        if packet is self._left_out:
            return [self._silence_at(packet.pts)]
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError as error:  # the damage may have begun in what was left out
            raise SeekInDoubtError from error
        self._last_frames = frames
        return frames

    def _require_one_format(self, packets: list[Packet]) -> None:
        """The decoder must see a change of format, and what it gives then depends on its past."""
        if self._codec not in ("aac", "opus"):
            return
        first_bytes = {memoryview(packet)[0] for packet in packets if packet.size}
        if self._codec == "opus":
            self._forms |= {byte & _OPUS_FRAME_LENGTH for byte in first_bytes}
            is_odd = any(map(is_speech_coded, packets))
        else:
            self._forms |= {byte >> 5 for byte in first_bytes} & _AAC_CHANNEL_ELEMENTS
            is_odd = any(packet.has_sidedata("new_extradata") for packet in packets)
        if is_odd or len(self._forms) > 1:
            raise SeekInDoubtError

    def _silence_at(self, pts: int | None) -> av.AudioFrame:
        samples = _GROUP * sum(frame.samples for frame in self._last_frames)
        if self._silence is None or self._silence.samples != samples:
            self._silence = silence_like(self._last_frames[0], samples)
        self._silence.pts = pts
        return self._silence

    def _is_even(self, packets: list[Packet]) -> bool:
        """Whether each follows the last by exactly the length of the last decoded one."""
        first = packets[0].pts
        units = sum(map(seconds_of, self._last_frames)) / self._unit_s
        step = round(units)
        if len(packets) <= _GROUP or first is None or not step:
            return False
        if abs(units - step) > 1e-6 or packets[-1].is_discard:
            return False
        times = [packet.pts for packet in packets]
        return times == list(range(first, first + step * len(packets), step))

    def _require_no_noise(self, packets: list[Packet]) -> None:
        """AAC may draw on a generator that has run since the start. Then no two decodes agree."""
        trial = cast("av.AudioCodecContext", av.CodecContext.create(self._context.name, "r"))
        trial.sample_rate, trial.layout = self._context.sample_rate, self._context.layout
        trial.extradata = self._context.extradata
        try:
            once, again = (_samples_of(trial, packets) for _ in range(2))
        except av.FFmpegError as error:
            raise SeekInDoubtError from error
        if not all(map(np.array_equal, once[1:], again[1:])):  # the first has another overlap
            raise SeekInDoubtError


def _samples_of(codec: av.AudioCodecContext, packets: list[Packet]) -> list[NDArray[np.generic]]:
    frames = (frame for packet in packets if packet.size for frame in codec.decode(packet))
    return [frame.to_ndarray() for frame in frames]


def _goes_back(packets: list[Packet]) -> bool:
    times = [packet.pts for packet in packets if packet.pts is not None]
    return times != sorted(times)
