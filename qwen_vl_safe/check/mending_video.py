"""An intact MP4 from a damaged video: its own packets if it is only cut, or else new ones."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch

from qwen_vl_safe._request.job import Job
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video import files, picking
from qwen_vl_safe._video.backends.pyav.versions import LENIENT_TAGS
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.errors import DecodeError, MediaError, is_machine_fault, summary_of

_MOST_REORDERED = 16  # H.264's limit on how far a frame is stored from where it is shown
_BYTES_AT_ONCE = 128 << 20
_TICKS_A_SECOND = 90_000
_QUALITY = {"crf": "16", "preset": "veryfast"}


def write_intact_video(source: Any, target: Path, job: Job) -> None:
    with files.VideoFile(source, job) as video:
        timeline, _ = video.inspect(files.every_frame)
        good = int(timeline.lost.argmax()) if timeline.lost.any() else len(timeline)
        if timeline.truncated and good and good >= len(timeline) - _MOST_REORDERED:
            try:
                with _as_decode_error():
                    _copy_packets(source, target, good, job)
                if _is_intact_start_of(video, good, target, job):
                    return
            except MediaError:  # MP4 cannot hold this codec or these timestamps
                target.unlink(missing_ok=True)
        with _as_decode_error():
            _encode(video, timeline, target, job)


@contextmanager
def _as_decode_error() -> Iterator[None]:
    """FFmpeg's refusal of the content is the record's fault, and a failure of the disk is not."""
    try:
        yield
    except (av.FFmpegError, ValueError, TypeError) as error:
        if isinstance(error, (MediaError, OSError)) or is_machine_fault(error):
            raise
        raise DecodeError(f"no intact copy can be made ({summary_of(error)})") from error


def _copy_packets(source: Any, target: Path, frames: int, job: Job) -> None:
    """Keeps the longest run of packets that shows at most ``frames`` frames, with no gap."""
    with open_source(source, job.options, job.deadline) as blob:
        with av.open(blob.cursor(), "r", **LENIENT_TAGS) as container:
            stamps: list[Any] = [
                p.pts for p in container.demux(video=0) if p.size and not p.is_discard
            ]
        if None in stamps:
            raise DecodeError("its packets have no times")
        latest, shown = np.maximum.accumulate(stamps), np.sort(stamps)
        whole = np.flatnonzero((latest == shown)[:frames])
        # The frames shown just before the last one may have been stored after the cut.
        step = np.median(np.diff(shown)) if len(shown) > 1 else 0
        gaps = np.flatnonzero(np.diff(shown) > 1.5 * step)
        late_gaps = gaps[gaps >= len(shown) - _MOST_REORDERED]
        whole = whole[whole <= late_gaps[0]] if len(late_gaps) else whole
        if not len(whole):
            raise DecodeError("no run of its packets is whole")
        with (
            av.open(blob.cursor(), "r", **LENIENT_TAGS) as container,
            av.open(str(target), "w", "mp4") as out,
        ):
            picture = container.streams.video[0]
            sounds = [s for s in container.streams.audio if s.codec_context.name == "aac"]
            copies = {s.index: out.add_stream_from_template(s, True) for s in (picture, *sounds)}
            left = int(whole[-1]) + 1
            for packet in container.demux(picture, *sounds):
                if packet.size and not packet.is_corrupt:
                    left -= packet.stream.index == picture.index and not packet.is_discard
                    packet.stream = copies[packet.stream.index]
                    out.mux(packet)
                if not left:
                    break


def _is_intact_start_of(video: files.VideoFile, good: int, target: Path, job: Job) -> bool:
    with files.VideoFile(str(target), job) as copy:
        timeline, _ = copy.inspect(files.every_frame)
        if timeline.truncated or timeline.lost.any():
            return False
        ends = [0, len(timeline) - 1]
        is_long_enough = good - _MOST_REORDERED <= len(timeline) <= good
        return is_long_enough and torch.equal(_read(copy, ends, job), _read(video, ends, job))


def _read(video: files.VideoFile, indices: list[int], job: Job) -> torch.Tensor:
    return video.load(partial(picking.by_index, indices=indices, options=job.options))[0].frames


def _encode(video: files.VideoFile, timeline: Timeline, target: Path, job: Job) -> None:
    """Every frame keeps its time. A damaged one shows its nearest intact neighbour."""
    height, width = video.frame_size()
    rate = Fraction(timeline.fps).limit_denominator(1001)
    tick = Fraction(1, _TICKS_A_SECOND) if timeline.is_variable_rate else 1 / rate
    at_once = max(1, _BYTES_AT_ONCE // (3 * height * width))
    with av.open(str(target), "w", "mp4") as out:
        stream = out.add_stream("h264", rate, _QUALITY)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.time_base = height, width, tick
        encoder.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        encoder.thread_count = job.threads
        pts = -1
        for first in range(0, len(timeline), at_once):
            indices = list(range(first, min(first + at_once, len(timeline))))
            for index, pixels in zip(indices, _read(video, indices, job), strict=True):
                frame = av.VideoFrame.from_ndarray(pixels.permute(1, 2, 0).contiguous().numpy())
                timed = round(timeline.seconds[index] / tick) if timeline.is_variable_rate else 0
                pts = max(pts + 1, timed)
                frame.pts, frame.time_base = pts, tick
                out.mux(stream.encode(frame))
        out.mux(stream.encode())
