"""Puts the frames that follow damage in their place, where FFmpeg would close the gap."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

import av

from qwen_vl_safe._formats import Readable
from qwen_vl_safe._formats.sound import Hole, ogg

_SHORTEST_LOST_PAGE_S = 0.06  # above what a long block of Vorbis can be misdated by
_MP3_RESERVOIR_BYTES, _MP3_SIDE_BYTES = 511, 38


# Plain tuples, since Vorbis has hundreds of frames a second.
# A frame, its time on the container's clock, and the seconds lost just before it, in a format
# whose clock would not show that.
Decoded = tuple[av.AudioFrame, float | None, float]
# A packet's position, which in Ogg is that of its page, its size, and its frames.
DecodedPacket = tuple[int | None, int, list[Decoded]]


def seconds_of(frame: av.AudioFrame) -> float:
    return frame.samples / (frame.sample_rate or 1)


def silence_like(model: av.AudioFrame | av.AudioCodecContext, samples: int) -> av.AudioFrame:
    frame = av.AudioFrame(model.format.name, model.layout.name, samples)
    frame.sample_rate = model.sample_rate
    for plane in frame.planes:
        plane.update(bytes(plane.buffer_size))
    return frame


def timed_by_pages(
    packets: Iterable[DecodedPacket], file: Readable, unit_s: float, delay_s: float, sought: bool
) -> Iterator[Decoded]:
    """FFmpeg times an Ogg page from the end of the one that it read last, whichever that was.

    So the first page after a seek gets no times, and one after damage gets those that it states.
    """
    for position, group in groupby(packets, key=itemgetter(0)):
        page = [each for _, _, frames in group for each in frames]
        if not page:
            continue
        error_s, (last, last_s, _) = 0.0, page[-1]
        if position is not None and last_s is not None:
            granule = ogg.granule_at(file, position)
            late_s = granule * unit_s - delay_s - last_s - seconds_of(last)
            early_s = -late_s - seconds_of(last)  # its last packet may end on the next page
            if granule > 0 and max(late_s, early_s) > _SHORTEST_LOST_PAGE_S:
                error_s = late_s
        if sought:
            page = [(frame, None, 0.0) for frame, _, _ in page]
        elif error_s:
            page = [(frame, (time_s or 0.0) + error_s, 0.0) for frame, time_s, _ in page]
        yield from page
        sought = False


def around_holes(
    packets: Iterable[DecodedPacket], holes: Iterable[Hole], is_mp3: bool
) -> Iterator[Decoded]:
    """After a hole, an MP3 stays silent until its frames no longer borrow bits from it."""
    ahead, lost_s, borrowed_bytes = deque(holes), 0.0, 0
    for position, size, frames in packets:
        while ahead and (position or 0) >= ahead[0].at:
            lost_s += ahead.popleft().seconds
            borrowed_bytes = _MP3_RESERVOIR_BYTES * is_mp3
        for frame, time_s, failed_s in frames:
            lost_s += failed_s
            if borrowed_bytes > 0 and not frame.to_ndarray().any():
                borrowed_bytes -= max(1, size - _MP3_SIDE_BYTES)
                # One sample is enough to carry the loss, even if no frame follows.
                lost_s += seconds_of(frame) - 1 / frame.sample_rate
                frame = silence_like(frame, 1)
            else:
                borrowed_bytes = 0
            yield frame, time_s, lost_s
            lost_s = 0.0
