"""Skips to a range, where that gives the samples that decoding from the start would.

Elsewhere it would not. AAC and AC-3 add noise from a generator that has run since the start of the
file, speech codecs adapt without end, and FFmpeg finds its place in a compressed WAV by a byte rate
that writers often get wrong. Some of those can be skimmed instead.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain

import av

from qwen_vl_safe._audio import skimming
from qwen_vl_safe._audio.conforming import MOST_PLANES
from qwen_vl_safe._audio.decoding import Decoder
from qwen_vl_safe._audio.losses import Decoded
from qwen_vl_safe._audio.skimming import SeekInDoubtError

_SHORTEST_SEEK_S = 2.0
# The seconds for which a decoder must run after a seek, by format and codec.
_RUN_UP_S = {
    ("flac", "flac"): 0.0,
    ("ogg", "vorbis"): 1.0,
    ("ogg", "opus"): 1.0,
    ("mp3", "mp3"): 1.0,
}
# Below this rate, an MP3 frame may borrow from 255 earlier ones, which can each lend one byte.
_LOW_MP3_RATE, _LOW_MP3_RUN_UP_S = 32000, 7.0
_WITNESSES = 16
_SHORTEST_SKIM_S = 10.0
_AAC_TRIAL_COST = 8  # skimming must spare so many times the range, to pay for its trial


def seek(
    decoder: Decoder, start_s: float, from_s: float, rate: int
) -> tuple[int, Iterator[Decoded]] | None:
    """The position of a frame before ``from_s``, and the frames from there on; None if it stays."""
    run_up_s, recording = _run_up_s(decoder, rate), decoder.recording
    if run_up_s is None or recording.cut or recording.holes or recording.changes_rate:
        return None
    is_past_end = 0 < decoder.stated_end_s <= start_s + from_s
    if from_s < max(_SHORTEST_SEEK_S, run_up_s + 1) or is_past_end:
        return None
    try:
        decoder.seek(start_s + from_s - run_up_s)
    except av.FFmpegError as error:
        raise SeekInDoubtError from error
    frames = decoder.frames()
    ahead, samples, timed = deque[Decoded](), 0, 0
    for frame, time_s, lost_s in frames:
        ahead.append((frame, time_s, lost_s))
        samples += frame.samples
        timed += time_s is not None
        if timed >= _WITNESSES and samples >= run_up_s * rate:
            break
    position = _agreed_position(ahead, start_s, rate)
    if position > rate * (from_s - run_up_s * 0.9) or decoder.has_met_speech_coding:
        raise SeekInDoubtError
    return position, chain(ahead, frames)


def skim(
    decoder: Decoder, first: av.AudioFrame, start_s: float, from_s: float, until_s: float
) -> Iterator[Decoded] | None:
    """The frames after the first, with silence for some before ``from_s``; None if it stays."""
    run_up_s = skimming.RUN_UP_S.get((decoder.format, decoder.codec))
    end_s = decoder.stated_end_s - start_s
    if run_up_s is None or decoder.recording.cut or not _SHORTEST_SKIM_S <= from_s < end_s:
        return None
    if decoder.codec == "aac":
        if not decoder.is_plain_aac or first.layout.nb_channels > MOST_PLANES:
            return None
        if from_s < _AAC_TRIAL_COST * (min(until_s, end_s) - from_s):
            return None
    return decoder.skimmed_frames(start_s + from_s - run_up_s)


def _run_up_s(decoder: Decoder, rate: int) -> float | None:
    if decoder.has_plain_samples:
        return 0.0
    if decoder.codec == "opus" and "libopus" not in av.codecs_available:
        return None
    if decoder.has_met_speech_coding or decoder.is_unframed:
        return None
    if decoder.format == "mp3" and rate < _LOW_MP3_RATE:
        return _LOW_MP3_RUN_UP_S
    return _RUN_UP_S.get((decoder.format, decoder.codec))


def _agreed_position(frames: deque[Decoded], start_s: float, rate: int) -> int:
    """The first frame's position, going by most of the timestamps. Some of Vorbis's are wrong."""
    votes: Counter[int] = Counter()
    samples = 0
    for frame, time_s, _ in frames:
        if time_s is not None:
            votes[round((time_s - start_s) * rate) - samples] += 1
        samples += frame.samples
    for position, count in votes.most_common(1):
        if count > votes.total() / 2:
            return position
    raise SeekInDoubtError
