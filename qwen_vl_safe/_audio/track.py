"""A file's sound track, decoded, with each block of samples at its place in time.

Upstream lays the decoded samples end to end. That is right for a good file, and we do the same for
as long as the timestamps agree to within 15 ms, so that the samples are upstream's. Timestamps
jitter, so one that is further off proves nothing. If the next sixteen are all late, or all early,
the sound really starts late, has a gap or overlaps itself, and it is moved to where they say.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import av
import av.stream

from qwen_vl_safe._audio.conforming import Conformer
from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._formats.endings import ending_of
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob, DeferringCursor
from qwen_vl_safe._video.pyav.versions import open_container
from qwen_vl_safe.errors import DecodeError, EmptyVideoError

_TOLERANCE_S = 0.015  # above the delays of AC-3, MP2 and Opus, and under what anyone can notice
_WITNESSES = 16
_RESTART_S = 1.0  # a clock that goes back further than this is that of a second, joined file
_RATES = range(1_000, 3_072_001)
_READ_BYTES = 1 << 16
# Their decoders give the same samples after a seek, once they have run for so many seconds. AAC and
# AC-3 add noise from a generator that has run since the start of the file.
_RUN_UP_S = {"wav": 0.0, "w64": 0.0, "aiff": 0.0, "flac": 0.0, "mp3": 1.0, "ogg": 1.0}
_SHORTEST_SEEK_S = 2.0
# FFmpeg would search a WAV's samples for a hidden codec, for as long as 30 s of them take to load.
_PLAIN_WAV = {"max_probe_packets": "1"}
_WITHOUT_FRAMING = ("aac", "ac3", "eac3")  # only the decoder can tell that these end in mid-packet

_Timed = tuple[av.AudioFrame, float | None]  # with its time on the container's clock, in seconds


class Track:
    """The track that FFmpeg's command would take. Use it inside ``translating``."""

    def __init__(self, blob: Blob, deadline: Deadline) -> None:
        self._deadline = deadline
        self._conformer: Conformer | None = None
        self._input = DeferringCursor(blob, deadline, "reading the audio")
        demuxing = _PLAIN_WAV if blob.read(8, 4) == b"WAVE" else None
        try:
            self._container = open_container(self._input, demuxing, buffer_size=_READ_BYTES)
        except av.FFmpegError as error:
            self._input.raise_failure()
            sniffing.refuse_unindexed_mp4(blob)
            raise DecodeError(f"the file is neither audio nor video ({error.strerror})") from error
        self.format: str = self._container.format.name.partition(",")[0]
        try:
            self._input.raise_failure()
            self._stream = self._choose_stream(blob)
            self._stream.codec_context.thread_count = 1  # a traceback would keep threads alive
            self.ending = ending_of(blob, self.format)
        except BaseException:
            self.close()
            raise
        self.rate = 0  # that of the first decoded frame; a header's may be half of it
        self.origin_s = 0.0  # the time on the container's clock from which positions count
        self.gaps: list[tuple[int, int]] = []  # from and to which position sound is missing
        self.bad_packets = 0  # since the caller last set this to 0
        self.breaks_off = False

    def _choose_stream(self, blob: Blob) -> av.AudioStream:
        streams = [each for each in self._container.streams.audio if each.codec_context]
        if streams:
            return max(streams, key=_preference)
        if self._container.streams.audio:
            raise DecodeError("PyAV has no decoder for the codec of its sound")
        if sniffing.is_video_container(blob.read(0, 512)):
            raise EmptyVideoError("the video has no sound track")
        raise DecodeError("the file is neither audio nor video")

    @property
    def declared_s(self) -> float:
        """Where the header says that the sound ends, counted from the origin; 0 if unknown."""
        stream, container = self._stream, self._container
        if stream.duration and stream.time_base:
            end_s = float(((stream.start_time or 0) + stream.duration) * stream.time_base)
        else:
            end_s = ((container.start_time or 0) + (container.duration or 0)) / av.time_base
        return max(0.0, end_s - self.origin_s)

    def time_of_picture(self, known_s: float | None) -> float:
        """The first frame's time: exact if PyAV read the video, or else from the header."""
        if known_s is not None:
            return known_s
        video = self._container.streams.best("video")
        return float((video.start_time or 0) * (video.time_base or 0)) if video else 0.0

    def placed(self, origin_s: float | None, from_s: float) -> Iterator[tuple[int, av.AudioFrame]]:
        """Each frame with its position, in samples. Those before ``from_s`` may be left out.

        Positions count from ``origin_s``, or without it from the first sample.
        """
        frames = self._decoded()
        ahead = deque(islice(frames, 1))
        if not ahead:
            raise DecodeError("none of its sound can be decoded")
        self.rate = rate = ahead[0][0].sample_rate
        if rate not in _RATES:
            raise DecodeError(f"its header gives {rate:,} samples a second")
        self.origin_s = (ahead[0][1] or 0.0) if origin_s is None else origin_s
        position, clock_s = 0, self.origin_s  # the clock's reading at position 0
        if origin_s is None and (landed := self._seek(from_s)) is not None:
            frames, ahead = landed[1], deque([landed[0]])
            position = round(((landed[0][1] or 0.0) - clock_s) * rate)
        ahead += islice(frames, _WITNESSES)
        is_first, last_drift_s = True, 0.0
        self._conformer = Conformer(ahead[0][0])
        while ahead:
            frame, time_s = ahead[0]
            drift_s = 0.0 if time_s is None else time_s - clock_s - position / rate
            if abs(drift_s) > _TOLERANCE_S:
                shift_s = _lasting_drift(ahead, clock_s + position / rate)
                if shift_s < -_RESTART_S and not is_first:
                    clock_s += shift_s
                elif abs(shift_s) > _TOLERANCE_S:
                    shift = round(shift_s * rate)
                    # A clock that runs a little fast gets here by degrees, and nothing is missing.
                    if not is_first and drift_s - last_drift_s > _TOLERANCE_S / 2 and shift > 0:
                        self.gaps.append((position, position + shift))
                    position += shift
                drift_s -= shift_s
            is_first, last_drift_s = False, drift_s
            ahead.popleft()
            ahead += islice(frames, 1)
            if frame.sample_rate not in _RATES:
                continue
            for each in self._conformer.convert(frame):
                yield position, each
                position += each.samples

    def _seek(self, from_s: float) -> tuple[_Timed, Iterator[_Timed]] | None:
        """The first frame after a seek, and the rest; or None if it does not seek."""
        run_up_s, unit = _RUN_UP_S.get(self.format), self._stream.time_base
        is_safe = run_up_s is not None and not (self.ending.is_cut or self.ending.is_chained)
        if not (is_safe and unit and _SHORTEST_SEEK_S <= from_s < self.declared_s):
            return None
        try:
            target_s = self.origin_s + from_s - (run_up_s or 0.0)
            self._container.seek(int(target_s / unit), stream=self._stream)
        except av.FFmpegError as error:
            raise SeekInDoubtError from error
        finally:
            self._input.raise_failure()
        first = next(frames := self._decoded(), None)
        if first is None or first[1] is None or first[1] > self.origin_s + from_s:
            raise SeekInDoubtError
        return first, frames

    def _decoded(self) -> Iterator[_Timed]:
        unit_s, failures = float(self._stream.time_base or 0), 0
        decode = self._stream.codec_context.decode
        try:
            with closing(self._container.demux(self._stream)) as packets:  # type: ignore[type-var]
                for packet in packets:
                    self._deadline.check("decoding the audio")
                    try:
                        frames = decode(packet)
                    except av.FFmpegError:
                        failures += 1
                        continue
                    if failures and packet.size:  # a failure at the very end is often only a tag
                        self.bad_packets, failures = self.bad_packets + failures, 0
                    for frame in frames:
                        yield frame, None if frame.pts is None else frame.pts * unit_s
        except IndexError:  # PyAV's closing step, if a stream appeared in the middle of the file
            pass
        except av.FFmpegError:
            self.breaks_off = True
        self._input.raise_failure()
        self.breaks_off |= failures > (self.format not in _WITHOUT_FRAMING)

    def close(self) -> None:
        if self._conformer is not None:
            self._conformer.close()
        self._container.close()


class SeekInDoubtError(Exception):
    """The track has to be opened again, and read from its start."""


def _preference(stream: av.AudioStream) -> tuple[bool, int]:
    return bool(stream.disposition & av.stream.Disposition.default), stream.layout.nb_channels


def _lasting_drift(ahead: deque[_Timed], due_s: float) -> float:
    """The seconds by which all these frames are late. It is negative if all are early."""
    drifts = []
    for frame, time_s in ahead:
        if time_s is not None:
            drifts.append(time_s - due_s)
        due_s += frame.samples / (frame.sample_rate or 1)
    return max(0.0, min(drifts)) + min(0.0, max(drifts))
