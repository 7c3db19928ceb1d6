"""The sound that a request names: its range, its damage, and how it lies against the picture."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import closing
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from qwen_vl_safe._audio.mixing import Mixdown, Samples, resampled_length, soxr
from qwen_vl_safe._audio.skimming import SeekInDoubtError
from qwen_vl_safe._audio.track import Track
from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._request.limits import check_sound
from qwen_vl_safe._request.parts import unwrap
from qwen_vl_safe._request.requests import AudioRequest, VideoFileRequest
from qwen_vl_safe._runtime.tensors import is_tensor
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.frame_folders import frames_in_folder
from qwen_vl_safe._sources.names import describe
from qwen_vl_safe._sources.resolve import open_source
from qwen_vl_safe._video.files import VideoFile
from qwen_vl_safe._video.protocol import CannotReadError
from qwen_vl_safe._video.pyav.stream import translating
from qwen_vl_safe._video.sampling import counted_from_first_frame
from qwen_vl_safe._video.timeline import Note, Timeline
from qwen_vl_safe.errors import DecodeError, EmptyVideoError, InvalidElementError
from qwen_vl_safe.repairs import Repair, refuse_past

# Upstream reads these as floats. All others reach it as 16 bits, which clips a loud passage.
_UNCLIPPED = ("wav", "w64", "aiff", "au", "caf", "flac", "mp3", "ogg")
_UNCOUNTED_SHARE = 1 / 32  # of the limit: so much is decoded before a header is doubted
_LATEST_S = 1e9
_ARRAY_RATES = (1_000, 3_072_000)


class _Range(NamedTuple):
    """A time range in seconds. In a video, they count from the first frame."""

    start: float
    end: float | None

    def positions(self, rate: int) -> tuple[int, float]:
        """The range in samples. As in upstream, the start and the length are rounded separately."""
        first = int(rate * min(self.start, _LATEST_S))
        if self.end is None or self.end > _LATEST_S:
            return first, math.inf
        return first, first + int(rate * (self.end - min(self.start, _LATEST_S)))

    def empty(self, duration_s: float | None = None) -> EmptyVideoError:
        end = "its end" if self.end is None else f"{self.end:g} s"
        known = "" if duration_s is None else f"; it lasts {duration_s:.2f} s"
        return EmptyVideoError(f"there is no sound from {self.start:g} s to {end}{known}")


def load_sound(request: AudioRequest, rate: int, job: Job) -> tuple[Samples, list[Repair]]:
    span, picture = _Range(request.start_s, request.end_s), request.picture
    if picture is None and (array := _array_in(request.source, rate)) is not None:
        return _from_array(*array, span, rate, job), []
    soxr()
    if picture is None:
        with open_source(request.source, job.options, job.deadline) as blob:
            sniffing.refuse_non_media(blob)
            samples, notes = _from_file(blob, span, None, rate, job)
    elif not isinstance(picture, VideoFileRequest) or frames_in_folder(picture.source, job.options):
        raise EmptyVideoError("the video is a list of frames, which has no sound")
    else:
        with VideoFile(picture.source, job) as video:
            video.blob.expect_full_read()
            if (timeline := _timeline_of(video)) is not None:
                moved = counted_from_first_frame(picture.sampling, timeline, job.options)
                span = _Range(max(0.0, moved.video_start or 0.0), moved.video_end)
            samples, notes = _from_file(video.blob, span, timeline, rate, job)
    name = describe(request.source)
    return samples, [Repair(note.kind, name, note.detail, note.lost) for note in notes]


def _timeline_of(video: VideoFile) -> Timeline | None:
    try:
        return video.timeline()
    except EmptyVideoError:  # there is no picture to keep step with, and loading it will say so
        return None


def _from_file(
    blob: Blob, span: _Range, picture: Timeline | None, rate: int, job: Job, seeks: bool = True
) -> tuple[Samples, list[Note]]:
    until_s = math.inf if span.end is None else span.end
    try:
        with translating(), closing(Track(blob, picture, until_s, job.deadline)) as track:
            frames = track.placed(span.start if seeks else 0.0)
            if (first := next(frames, None)) is None:
                raise DecodeError("none of its sound can be decoded")
            clips = picture is not None or track.format not in _UNCLIPPED
            mixdown = Mixdown(*span.positions(track.rate), (track.rate, rate), clips, job.options)
            check_at = _first_check_of_length(track, span, rate, job)
            reached = bad_before = 0
            for position, frame in chain([first], frames):
                if position + frame.samples > reached:
                    reached = position + frame.samples
                if reached > check_at:
                    _check_length(track.counted_s(), span, rate, job)
                    check_at = math.inf
                if reached <= mixdown.start:
                    bad_before = track.bad_packets
                else:
                    mixdown.add(position, frame)
                if reached >= mixdown.stop:
                    break
            bad_packets = track.bad_packets - bad_before
            end, notes = _judged(track, mixdown, reached, bad_packets, span, picture, job)
            return mixdown.samples(end), notes
    except SeekInDoubtError:
        return _from_file(blob, span, picture, rate, job, seeks=False)
    except CannotReadError as error:
        raise DecodeError(f"its sound cannot be decoded ({error})") from error
    finally:
        blob.check_unchanged()  # which would be the real cause of any error


def _first_check_of_length(track: Track, span: _Range, rate: int, job: Job) -> float:
    """Refuses too long a sound by its header, or gives the position at which to count its packets.

    A few kilobytes can hold days of silence, so the limit must not wait for the samples.
    """
    most_s = job.options.max_output_bytes / (4 * rate)
    if track.states_exact_length:
        _check_length(track.stated_s, span, rate, job)
    if span.end is not None and span.end - span.start <= most_s:
        return math.inf
    if track.stated_s - span.start > most_s:
        return 0
    return track.rate * max(track.stated_s + 1, span.start + _UNCOUNTED_SHARE * most_s)


def _check_length(sound_s: float, span: _Range, rate: int, job: Job) -> None:
    end_s = sound_s if span.end is None else min(sound_s, span.end)
    check_sound(int((end_s - span.start) * rate), job.options)


def _judged(
    track: Track,
    mixdown: Mixdown,
    reached: int,
    bad_packets: int,
    span: _Range,
    picture: Timeline | None,
    job: Job,
) -> tuple[int, list[Note]]:
    """The position at which the result ends, and its damage. Too much damage is refused."""
    rate, start, stop = track.rate, mixdown.start, mixdown.stop
    end, notes = int(min(stop, reached)), []
    declared = None if track.cut_off is None or reached >= stop else reached + track.cut_off
    cut_off = 0 if declared is None else max(0, int(min(stop, declared)) - max(start, end))
    if picture is not None and declared is None:
        last = int(min(stop, picture.duration * rate))
        if end <= start or mixdown.first > last:  # the picture is there, and its sound is not
            end = last
    if end <= start and not cut_off:
        raise span.empty(reached / rate if picture is None else picture.duration)
    mixdown.finish()
    gaps = [max(0, min(last, end) - max(first, start)) for first, last in track.gaps]
    missing, wanted = sum(gaps) + mixdown.spoilt, max(0, end - start) + cut_off
    if missing:
        detail = (
            f"{missing / rate:.2f} s of its sound are missing or damaged; silence replaces them"
        )
        notes.append(Note("frames_replaced", detail, missing / wanted))
    elif bad_packets:
        detail = f"{bad_packets} damaged packets of its sound are left out"
        notes.append(Note("frames_replaced", detail))
    if declared is not None:
        detail = f"the file is cut off after {reached / rate:.2f} s of sound"
        notes.append(Note("truncated", detail, cut_off / wanted))
    if notes:
        refuse_past(job.options.max_damage, (missing + cut_off) / wanted, notes[-1].detail)
    return end, notes


def _array_in(source: Any, rate: int) -> tuple[Any, Any] | None:
    """The samples and their rate, if the source is an array. A bare array has the model's rate."""
    if isinstance(source, Mapping) and source.get("array") is not None:  # as ``datasets`` gives
        return source["array"], source.get("sampling_rate") or rate
    source = unwrap(source)
    return (source, rate) if isinstance(source, (np.ndarray, list)) or is_tensor(source) else None


def _from_array(given: Any, own_rate: Any, span: _Range, rate: int, job: Job) -> Samples:
    if is_tensor(given):
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() else given
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InvalidElementError(
            "the audio is a list whose entries are not all numbers"
        ) from error
    if array.ndim != 1 or not (array.dtype.kind == "f" or array.dtype == np.int16):
        raise InvalidElementError(
            f"audio samples must be mono floats or int16, not {array.dtype} of shape {array.shape}"
        )
    if not (isinstance(own_rate, Real) and _ARRAY_RATES[0] <= float(own_rate) <= _ARRAY_RATES[1]):
        raise InvalidElementError(f"sampling_rate cannot be {own_rate!r:.60}")
    own_rate = float(own_rate)
    start, end = (int(own_rate * min(t, _LATEST_S)) for t in (span.start, span.end or _LATEST_S))
    samples = array[start:end].astype(np.float32, copy=False)
    if not len(samples):
        raise span.empty(len(array) / own_rate)
    if not np.isfinite(samples).all():
        raise InvalidElementError("some audio samples are NaN or infinite")
    samples = samples / np.float32(32768) if array.dtype == np.int16 else samples
    if own_rate == rate:
        return samples
    check_sound(length := resampled_length(len(samples), own_rate, rate), job.options)
    resampled: Samples = soxr().resample(samples, own_rate, rate)[:length]
    return np.pad(resampled, (0, length - len(resampled)))
