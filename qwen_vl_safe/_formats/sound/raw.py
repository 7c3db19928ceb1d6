"""Streams of bare frames, such as MP3 files: which bytes are frames, and what lies between them.

Such a stream has no timestamps. FFmpeg glues whatever is not a frame to a frame, drops both, and
closes the gap. So it is given the frames alone, and the bytes left out tell how much is lost:

    |ID3|frame|frame|fra0000000000me|frame|frame|TAG|ID3|Xing|frame|frame|junk|
        |--- run ---|---- hole -----|--- run ---|       |- another recording -|
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from qwen_vl_safe._formats import Readable
from qwen_vl_safe._formats.sound import Cut, Hole, Recording, View, id3_end
from qwen_vl_safe._formats.sound.frames import FRAMINGS, HEADER_BYTES, Framing, stated_frames
from qwen_vl_safe._runtime.deadline import Deadline

_READ_BYTES = 1 << 18
_FRAMES_AS_PROOF, _LONGEST_FRAME = 3, 1 << 13
_PROOF_BYTES = _FRAMES_AS_PROOF * _LONGEST_FRAME + HEADER_BYTES
_LATEST_START = 1 << 20
_TAG = re.compile(rb"ID3[\x02-\x04]\0|TAG|APETAGEX|LYRICSBEGIN")
_ZERO_TAIL_BYTES = 512
_MOST_PADDING = 1 << 13  # of zeros around the frames, as taggers leave
_MISCOUNTED_FRAMES = 2  # writers differ on whether the first and last frames count


@dataclass
class _Run:
    """Frames that follow each other directly."""

    start: int
    stated: int | None  # see ``stated_frames``
    end: int = 0
    frames: int = 0
    seconds: float = 0.0
    last_bytes: int = 0  # of its last frame
    frame_s: float = 0.0  # of the last frame that has a time of its own
    changes_rate: bool = False
    ends_in_mid_frame: bool = False


def framing_at_start(file: Readable) -> Framing | None:
    data = file.read(id3_end(file), _PROOF_BYTES)
    return next((each for each in FRAMINGS if _starts_a_run(data, 0, each)), None)


def framing_named(demuxer: str) -> Framing | None:
    """The framing of what FFmpeg calls by this name."""
    name = "ac3" if demuxer == "eac3" else demuxer
    return next((each for each in FRAMINGS if each.format == name), None)


def framing_after_junk(file: Readable, deadline: Deadline) -> Framing | None:
    """The framing, if frames start late and then make up most of the file."""
    start = id3_end(file)
    head = View(file, range(min(file.size, start + _LATEST_START)))
    for framing in FRAMINGS:
        if (first := _next_run(head, start, framing, deadline)) is not None:
            runs = _runs(file, framing, float("inf"), deadline)
            if sum(run.end - run.start for run in runs) > (file.size - first) / 2:
                return framing
    return None


def recordings(
    file: Readable, framing: Framing, until_s: float, deadline: Deadline
) -> list[Recording]:
    """A stream that is intact up to ``until_s`` is not looked at any further."""
    groups: list[list[_Run]] = []
    for run in _runs(file, framing, until_s, deadline):
        if not groups or run.stated is not None:
            groups.append([])
        groups[-1].append(run)
    ends = [*(group[0].start for group in groups[1:]), file.size]
    return [
        _recording(file, framing, group, end, is_first=group is groups[0])
        for group, end in zip(groups, ends, strict=False)
    ]


def _runs(file: Readable, framing: Framing, until_s: float, deadline: Deadline) -> list[_Run]:
    runs: list[_Run] = []
    at = 0
    while (start := _next_run(file, id3_end(file, at), framing, deadline)) is not None:
        run = _Run(start, _stated_at(file, start, framing), end=start)
        _follow(run, file, framing, until_s, deadline)
        runs.append(run)
        at, until_s = max(run.end, start + 1), float("inf")
        if run.ends_in_mid_frame:
            break
    return [run for run in runs if run.seconds]


def _stated_at(file: Readable, at: int, framing: Framing) -> int | None:
    return stated_frames(file.read(at, 64)) if framing.format == "mp3" else None


def _follow(
    run: _Run, file: Readable, framing: Framing, until_s: float, deadline: Deadline
) -> None:
    frame_at = framing.frame_at
    next_file = -1 if not run.stated else run.stated + 1  # the frame at which one could start
    while len(data := file.read(run.end, _READ_BYTES)) >= HEADER_BYTES:
        deadline.check("reading the audio")
        if run.seconds > until_s:
            run.end, run.stated = file.size, None
            return
        offset, at, last = run.end, 0, len(data) - HEADER_BYTES
        while at <= last:
            if (frame := frame_at(data, at)) is None:
                return
            size, seconds = frame
            if run.frames == next_file and _stated_at(file, run.end, framing) is not None:
                return
            at += size
            if offset + at > file.size:
                run.ends_in_mid_frame = True
                return
            if seconds != run.frame_s and seconds:
                run.changes_rate, run.frame_s = bool(run.frame_s), seconds
            run.end, run.last_bytes = offset + at, size
            run.frames += 1
            run.seconds += seconds


def _next_run(file: Readable, start: int, framing: Framing, deadline: Deadline) -> int | None:
    step = _LONGEST_FRAME
    while start < file.size:
        deadline.check("reading the audio")
        data = file.read(start, step + _PROOF_BYTES)
        at = 0
        while (found := framing.sync.search(data, at, step + HEADER_BYTES)) is not None:
            if _starts_a_run(data, found.start(), framing):
                return start + found.start()
            at = found.start() + 1
        start, step = start + step, min(2 * step, _READ_BYTES)
    return None


def _starts_a_run(data: bytes, at: int, framing: Framing) -> bool:
    """Any bytes may look like one header, but not like several in a row."""
    lengths = set()
    for count in range(_FRAMES_AS_PROOF):
        if at == len(data) and count:
            break
        if at + HEADER_BYTES > len(data) or (frame := framing.frame_at(data, at)) is None:
            return False
        if framing.format == "mp3" and stated_frames(data, at) is not None:
            return True
        at += frame[0]
        lengths.add(frame[1])
    return len(lengths - {0.0}) == 1


def _recording(
    file: Readable, framing: Framing, runs: list[_Run], end: int, is_first: bool
) -> Recording:
    first, last = runs[0], runs[-1]
    byte_rate = sum(run.end - run.start for run in runs) / sum(run.seconds for run in runs)
    pieces = [range(run.start, run.end) for run in runs]
    lost_bytes = [0] * len(runs)  # before each run
    if is_first and first.stated is None:
        lost_bytes[0] = _zeroed_start(file, first.start)
    for index, run in enumerate(runs[:-1]):
        if not _holds_a_tag(file, run.end, runs[index + 1].start):
            if run.frames > 1:  # the damage starts inside the last one
                pieces[index] = pieces[index][: -run.last_bytes]
            lost_bytes[index + 1] = runs[index + 1].start - pieces[index].stop
    unwritten = _unwritten_bytes(file, framing, last, end)
    is_cut = last.ends_in_mid_frame or unwritten > 0
    lost_s = [count / byte_rate for count in lost_bytes]
    missing_s = max(unwritten / byte_rate, last.frame_s)
    if first.stated:
        spoilt = sum(piece.stop < run.end for piece, run in zip(pieces, runs, strict=True))
        kept = sum(run.frames for run in runs) - spoilt - 1
        absent_s = (first.stated - kept) * first.frame_s
        if any(lost_s) and not is_cut and absent_s > 0:  # the count is exact, unlike a mean rate
            lost_s = [each * absent_s / sum(lost_s) for each in lost_s]
        missing_s = absent_s - sum(lost_s)
        is_cut = missing_s > _MISCOUNTED_FRAMES * first.frame_s or (is_cut and missing_s > 0)
    holes, at = [], 0
    for run, piece, seconds in zip(runs, pieces, lost_s, strict=True):
        if seconds:
            holes.append(Hole(at, max(1, round(seconds / run.frame_s)) * run.frame_s))
        at += len(piece)
    held_s = sum(run.seconds for run in runs) + sum(lost_s)
    cut = Cut(at, round(at * missing_s / held_s)) if is_cut else None
    changes_rate = any(run.changes_rate or run.frame_s != first.frame_s for run in runs)
    return Recording(View(file, *pieces), cut, tuple(holes), framing.format, changes_rate)


def _holds_a_tag(file: Readable, start: int, end: int) -> bool:
    """An APE tag may have only a footer."""
    return bool(_TAG.match(file.read(start, 16))) or b"APETAGEX" in file.read(
        max(0, end - 160), 160
    )


def _zeroed_start(file: Readable, first_frame: int) -> int:
    count = first_frame - id3_end(file)
    if count > _MOST_PADDING and not any(file.read(first_frame - count // 2, _ZERO_TAIL_BYTES)):
        return count
    return 0


def _unwritten_bytes(file: Readable, framing: Framing, last: _Run, end: int) -> int:
    """The zeros of an unfinished download. Those after a whole frame of an MP3 may be padding."""
    count = end - last.end
    written = file.read(last.end, _ZERO_TAIL_BYTES).rstrip(b"\0")
    starts_in_header = len(written) < HEADER_BYTES and written[:1] == file.read(last.start, 1)
    if count < _ZERO_TAIL_BYTES or (written and not starts_in_header):
        return 0
    starts_in_frame = starts_in_header or not any(file.read(last.end - 2, 2))
    if starts_in_frame or (framing.format != "mp3" and count > _MOST_PADDING):
        return count
    return 0
