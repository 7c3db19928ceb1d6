"""A file's sound track, decoded, with each block of samples at its place in time.

Upstream lays the decoded samples end to end. That is right for a good file, and we do the same for
as long as the timestamps agree to within 15 ms, so that the samples are upstream's. Timestamps
jitter, so one that is further off proves nothing. If the next sixteen are all late, or all early,
the sound really starts late, has a gap or overlaps itself, and it is moved to where they say.

Formats without timestamps are always laid end to end, with room for what their bytes show is lost.
So are the recordings of a joined file, each of which has a clock of its own.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice

import av

from qwen_vl_safe._audio.conforming import Conformer
from qwen_vl_safe._audio.decoding import Decoder
from qwen_vl_safe._audio.losses import Decoded, seconds_of
from qwen_vl_safe._audio.seeking import seek, skim
from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._formats.sound import Recording, raw
from qwen_vl_safe._formats.sound.recordings import recordings_in
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.pyav.joins import joined_recordings
from qwen_vl_safe._video.timeline import Timeline
from qwen_vl_safe.errors import DecodeError

_TOLERANCE_S = 0.015  # above the delays of AC-3, MP2 and Opus, and under what anyone can notice
_WMA_TOLERANCE_S = 0.1  # encoders differ on whether its timestamps count its delay
_WITNESSES = 16
_RESTART_S = 1.0  # a clock that goes back further than this is that of a second, joined file
_ONE_CLOCK = ("ogg", "flac", "asf", "matroska")  # where the joins are found, it is repeated bytes
_RATES = range(1_000, 3_072_001)
_LOOK_AHEAD_S = 2.0

_Placed = tuple[int, av.AudioFrame]  # with its position, in samples


class Track:
    """Use it inside ``translating``. The file past ``until_s`` may be left unexamined."""

    def __init__(
        self, blob: Blob, picture: Timeline | None, until_s: float, deadline: Deadline
    ) -> None:
        if picture is not None:
            blob = joined_recordings(blob, deadline) or blob
        self._blob, self._picture, self._deadline = blob, picture, deadline
        self._until_s = until_s + _LOOK_AHEAD_S
        self._recordings = recordings_in(blob, self._until_s, picture is not None, deadline)
        self._decoder = self._open_first()
        self._conformer: Conformer | None = None
        self._position = 0
        self._start_s = 0.0  # the reading of the current recording's clock at position 0
        self._earlier_bad_packets = 0
        self.format = self._decoder.format
        self.rate = 0  # that of the first decoded frame; a header's may be half of it
        self.gaps: list[tuple[int, int]] = []  # from and to which position sound is missing
        self.cut_off: int | None = None  # the samples missing at the end, once that is reached

    def _open_first(self) -> Decoder:
        """Bare frames may start late. Containers hold such frames too, so FFmpeg is asked first."""
        try:
            decoder = self._open(self._recordings[0])
        except DecodeError as error:
            is_container = sniffing.is_video_container(self._blob.read(0, 512))
            if is_container or not isinstance(error.__cause__, av.FFmpegError):
                raise
            framing = raw.framing_after_junk(self._blob, self._deadline)
            if framing is None:
                raise
        else:
            framing = raw.framing_named(decoder.format)
            if framing is None or decoder.recording.raw_format is not None:
                return decoder
            decoder.close()
        found = raw.recordings(self._blob, framing, self._until_s, self._deadline)
        self._recordings = found or self._recordings
        return self._open(self._recordings[0])

    def _open(self, recording: Recording) -> Decoder:
        return Decoder(recording, self._picture is not None, self._deadline)

    @property
    def bad_packets(self) -> int:
        return self._earlier_bad_packets + self._decoder.bad_packets

    @property
    def stated_s(self) -> float:
        """The position, in seconds, at which the header says that this recording ends."""
        return max(0.0, self._decoder.stated_end_s - self._start_s)

    def counted_s(self) -> float:
        """How long the sound is at least, without decoding it."""
        seconds = 0.0
        for recording in self._recordings:
            with closing(self._open(recording)) as decoder:
                seconds += decoder.seconds_of_packets()
        return seconds

    @property
    def states_exact_length(self) -> bool:
        return self._decoder.states_exact_length

    def placed(self, from_s: float) -> Iterator[_Placed]:
        """Each frame with its position. Those before ``from_s`` may be left out, or silent.

        Positions count from the first frame of the picture, or without one from the first sample.
        """
        frames = self._first_frames(from_s)
        assert self._conformer is not None
        yield from self._place(frames, 0, self._conformer)
        for index in range(1, len(self._recordings)):
            self._leave_gap(self.cut_off or 0)
            later = self._frames_of(self._recordings[index])
            if later is None:
                bytes_before = sum(each.file.size for each in self._recordings[:index])
                self.cut_off = self._position * self._recordings[index].file.size // bytes_before
            else:
                yield from self._place(later, self._position, self._conformer)

    def _first_frames(self, from_s: float) -> Iterator[Decoded]:
        decoder, picture = self._decoder, self._picture
        frames = decoder.frames()
        if (first := next(frames, None)) is None:
            raise DecodeError("none of its sound can be decoded")
        frame, time_s, _ = first
        self.rate = frame.sample_rate
        if self.rate not in _RATES:
            raise DecodeError(f"its header gives {self.rate:,} samples a second")
        self._conformer = Conformer(frame)
        if picture is not None:
            self._start_s = (
                decoder.time_of_picture() if picture.start_s is None else picture.start_s
            )
        else:
            self._start_s = decoder.time_of_start(time_s)
        if len(self._recordings) > 1 or decoder.bad_packets:
            return chain([first], frames)
        if picture is None:
            landed = seek(decoder, self._start_s, from_s, self.rate)
            if landed is not None:
                self._position = landed[0]
                return landed[1]
        skimmed = skim(decoder, frame, self._start_s, from_s, self._until_s)
        return chain([first], skimmed or frames)

    def _frames_of(self, recording: Recording) -> Iterator[Decoded] | None:
        """Goes on to a later recording. None if it is unreadable, which leaves a gap or a cut."""
        try:
            decoder = self._open(recording)
        except DecodeError as error:
            if not isinstance(error.__cause__, av.FFmpegError):
                raise  # reading failed, or the recording is sound that we cannot give
            return None
        self._earlier_bad_packets = self.bad_packets
        self._decoder.close()
        self._decoder = decoder
        frames = decoder.frames()
        if (first := next(frames, None)) is None:
            return None
        _, time_s, _ = first
        self._start_s = decoder.time_of_start(time_s) - self._position / self.rate
        return chain([first], frames)

    def _place(
        self, frames: Iterator[Decoded], first_position: int, conformer: Conformer
    ) -> Iterator[_Placed]:
        decoder, rate = self._decoder, self.rate
        if decoder.is_timed:
            frames = self._following_the_clock(frames)
        for frame, _, lost_s in frames:
            if lost_s:
                self._leave_gap(round(lost_s * rate))
            if frame.sample_rate in _RATES:
                for each in conformer.convert(frame):
                    yield self._position, each
                    self._position += each.samples
        for each in conformer.flush():
            yield self._position, each
            self._position += each.samples
        start_s = self._start_s + first_position / rate
        length_s = (self._position - first_position) / rate
        is_cut = self._picture is not None and self._picture.truncated
        cut_off_s = decoder.seconds_cut_off(start_s, length_s, is_cut)
        self.cut_off = None if cut_off_s is None else round(cut_off_s * rate)

    def _following_the_clock(self, frames: Iterator[Decoded]) -> Iterator[Decoded]:
        """Passes the frames on, and moves the position wherever their timestamps demand it."""
        rate, clock_s = self.rate, self._start_s  # the clock's reading at position 0
        tolerance_s = _WMA_TOLERANCE_S if self._decoder.codec.startswith("wma") else _TOLERANCE_S
        may_restart = self._picture is not None or self._decoder.format not in _ONE_CLOCK
        is_first, last_drift_s = self._picture is not None, 0.0  # a late start is no loss there
        ahead = deque(islice(frames, _WITNESSES + 1))
        while ahead:
            _, time_s, _ = ahead[0]
            due_s = clock_s + self._position / rate
            drift_s = 0.0 if time_s is None else time_s - due_s
            if abs(drift_s) > tolerance_s:
                shift_s = _lasting_drift(ahead, due_s)
                # A clock that runs a little fast gets here by degrees, and nothing is missing.
                is_sudden = not is_first and drift_s - last_drift_s > tolerance_s / 2
                if shift_s < -_RESTART_S and may_restart and not is_first:
                    own_clock_s = clock_s + shift_s
                    clock_s = self._clock_of_picture(own_clock_s)
                    self._position += round((own_clock_s - clock_s) * rate)
                elif shift_s > tolerance_s and is_sudden:
                    self._leave_gap(round(shift_s * rate))
                elif abs(shift_s) > tolerance_s:
                    self._position += round(shift_s * rate)
                drift_s -= shift_s
            is_first, last_drift_s = False, drift_s
            yield ahead.popleft()
            if (later := next(frames, None)) is not None:
                ahead.append(later)

    def _clock_of_picture(self, own_s: float) -> float:
        """After a join, the reading at position 0 of the clock that the picture goes by."""
        if self._picture is None:
            return own_s
        shifts_s = self._picture.clock_shifts_s
        if self._picture.repeated_bytes:  # then it may be no join, and the picture plays them once
            shifts_s = (0.0, *shifts_s)
        clocks_s = [self._start_s - shift_s for shift_s in shifts_s]
        return min(clocks_s, key=lambda clock_s: abs(clock_s - own_s), default=own_s)

    def _leave_gap(self, samples: int) -> None:
        self.gaps.append((self._position, self._position + samples))
        self._position += samples

    def close(self) -> None:
        if self._conformer is not None:
            self._conformer.close()
        self._decoder.close()


def _lasting_drift(ahead: deque[Decoded], due_s: float) -> float:
    """The seconds by which all these frames are late. It is negative if all are early."""
    drifts = []
    for frame, time_s, _ in ahead:
        if time_s is not None:
            drifts.append(time_s - due_s)
        due_s += seconds_of(frame)
    return max(0.0, min(drifts)) + min(0.0, max(drifts))
