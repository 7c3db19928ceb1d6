"""Decodes one run of packets, and reports whether it went exactly as the layout predicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

import av
import numpy as np

from qwen_vl_safe._video.backends.pyav.av1 import Pruner
from qwen_vl_safe._video.backends.pyav.layout import Layout, Run
from qwen_vl_safe._video.backends.pyav.media import Media
from qwen_vl_safe._video.backends.pyav.table import REORDER_REACH, UNKNOWN
from qwen_vl_safe._video.backends.pyav.zeros import ZeroWatch

OnFrame = Callable[[int, av.VideoFrame], None]

_SEEK_STEPS_BACK = (0, 1, 4)


@dataclass
class Outcome:
    bad: set[int] = field(default_factory=set)  # packets that failed or came out corrupt
    clean_keys: set[int] = field(default_factory=set)  # what the decoder itself calls keyframes
    absent: set[int] = field(default_factory=set)  # should have given a frame, and did not
    disordered: bool = False
    interlaced: bool = False  # two packets may then make one frame

    def entered(self, start: int) -> bool:
        return start == 0 or start in self.clean_keys

    def is_clean(self, start: int) -> bool:
        return self.entered(start) and not (self.bad or self.absent or self.disordered)


def decode_run(media: Media, layout: Layout, run: Run, on_frame: OnFrame, skip: bool) -> Outcome:
    """With ``skip``, frames that are neither wanted nor referred to are left out."""
    outcome, table, ticks = Outcome(), layout.table, layout.ticks
    packets = _packets_from(media, layout, run.start)
    skip = skip and media.can_skip_frames() and (layout.reorders or not table.has_delay)
    pruner = Pruner() if skip and media.codec == "av1" else None
    media.decoder.open(strict=False)  # a failure here is the decoder's, not damage
    expected = set(run.wanted)
    latest, zeros = UNKNOWN, ZeroWatch(media.codec)
    counts = partial(layout.decodes_from, run.start)

    def decode(packet: av.Packet[Any] | None, number: int) -> None:
        nonlocal latest
        try:
            frames = media.decoder.decode(packet)
        except av.FFmpegError:
            if counts(number):
                outcome.bad.add(number)
            return
        for frame in frames:
            source = frame.pts
            if source is None or not run.start <= source <= run.stop:
                outcome.disordered = True
            elif counts(source) and not table.hidden[source]:
                outcome.disordered |= bool(ticks[source] <= latest)
                latest = ticks[source]
                expected.discard(source)
                outcome.interlaced |= bool(frame.interlaced_frame)
                if frame.is_corrupt:
                    outcome.bad.add(source)
                elif frame.key_frame:
                    outcome.clean_keys.add(source)
                if source in run.wanted and (run.start == 0 or outcome.clean_keys):
                    on_frame(run.wanted[source], frame)

    for number in range(run.start, run.stop + 1):
        packet = next(packets, None)
        if packet is None or packet.size != table.size[number]:
            outcome.disordered = True
            break
        damaged = zeros.first_damaged(packet, number)
        if damaged is not None and counts(damaged):
            outcome.bad.add(damaged)
        optional = skip and not (outcome.interlaced or number == run.start or number in run.wanted)
        if pruner is None:
            media.decoder.skip_frame = "NONREF" if optional else "DEFAULT"
        elif (packet := pruner.to_decode(packet, optional)) is None:
            continue
        if not optional and counts(number) and not table.hidden[number]:
            expected.add(number)
        packet.pts = number  # the decoder hands it on to the frame, which identifies the frame
        decode(packet, number)
    if zeros.last_ended_in_zeros and (following := next(packets, None)) is not None:
        outcome.bad |= {run.stop} & {zeros.first_damaged(following, run.stop + 1)}
    decode(None, run.stop)
    media.decoder.flush_buffers()
    outcome.absent = expected
    return outcome


def _packets_from(media: Media, layout: Layout, start: int) -> Iterator[av.Packet[Any]]:
    """Seeks often land late, so each is checked. The last resort is to read from the start."""
    if not (start == 0 and media.at_start):
        slot = int(np.searchsorted(layout.keys, start))
        for key in dict.fromkeys(layout.keys[max(0, slot - back)] for back in _SEEK_STEPS_BACK):
            if (found := _seek(media, layout, int(key), start)) is not None:
                return found
    media.rewind()
    return _until_error(islice(media.packets(), start, None))


def _seek(media: Media, layout: Layout, key: int, start: int) -> Iterator[av.Packet[Any]] | None:
    table = layout.table
    by_decode_time = media.format in ("mpegts", "mpeg") and table.dts[key] != UNKNOWN
    try:
        media.container.seek(
            int((table.dts if by_decode_time else table.pts)[key]), stream=media.stream
        )
    except av.FFmpegError:
        return None
    packets = _until_error(media.packets())
    beyond = table.pts[start : start + REORDER_REACH].max()
    for packet in packets:
        if packet.pts == table.pts[start] and packet.size == table.size[start]:
            return chain([packet], packets)
        if packet.pts is not None and packet.pts >= beyond:
            break
    return None


def _until_error(packets: Iterator[av.Packet[Any]]) -> Iterator[av.Packet[Any]]:
    """The caller sees the packets run out early, and treats that as trouble."""
    try:
        yield from packets
    except av.FFmpegError:
        return
