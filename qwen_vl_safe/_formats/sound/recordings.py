"""Divides a file into the recordings that were joined in it. FFmpeg mostly reads only the first."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise

from qwen_vl_safe._formats import Readable, matroska, occurrences, sniffing
from qwen_vl_safe._formats.mp4 import mp4_boxes
from qwen_vl_safe._formats.sound import Cut, Recording, View, flac, headers, id3_end, ogg, raw
from qwen_vl_safe._runtime.deadline import Deadline

_HEAD_BYTES = 64
_MATROSKA = re.compile(rb"\x1a\x45\xdf\xa3.{,48}(webm|matroska)", re.DOTALL)
# The block of WavPack that holds the first channel, by its flag, from sample 0 on.
_FIRST_CHANNEL = re.escape(bytes(flags for flags in range(256) if flags & 0x08))
_WAVPACK = rb"wvpk.{12}\0{4}(?!\0{4}).{5}[%b]" % _FIRST_CHANNEL
_OTHER_START = re.compile(rb"#!AMR(-WB)?\n|TTA1\x01\0|" + _WAVPACK, re.DOTALL)
_MP4_MEDIA = (b"mdat", b"moof")
_COMPARED_BYTES = 1 << 16


def recordings_in(
    file: Readable, until_s: float, has_picture: bool, deadline: Deadline
) -> list[Recording]:
    """A video stays in one piece, since its sound has to follow the clock of its picture."""
    if 0 < (start := id3_end(file)) < file.size:
        file = View(file, range(start, file.size))
    head = file.read(0, _HEAD_BYTES)
    family = next((each for each in headers.FAMILIES if each.signature.match(head)), None)
    joins: Iterable[int]
    describe: Callable[[Readable], Recording | None]
    if family is not None:
        joins, describe = _joins_by_header(file, family, deadline), partial(_by_header, family)
    elif head.startswith(ogg.PAGE):
        joins, describe = ogg.joins(file, deadline), partial(ogg.recording_of, deadline=deadline)
    elif flac.SIGNATURE.match(head):
        joins = _starts(file, flac.SIGNATURE, deadline) if flac.may_be_joined(file) else ()
        describe = Recording
    elif _OTHER_START.match(head):
        joins, describe = _starts(file, _OTHER_START, deadline), Recording
    elif _MATROSKA.match(head):
        is_whole = matroska.declared_bytes(file) == file.size
        joins = () if is_whole else _starts(file, _MATROSKA, deadline)
        describe = _matroska
    elif sniffing.is_mp4(head):
        joins, describe = _mp4_joins(file), _mp4
    elif (framing := raw.framing_at_start(file)) is not None:
        return raw.recordings(file, framing, until_s, deadline) or [Recording(file)]
    else:
        return [Recording(file)]
    bounds = [0, *([] if has_picture else joins), file.size]
    parts = [View(file, range(start, end)) for start, end in pairwise(bounds)]
    restarted = [part for part, later in pairwise(parts) if _is_start_of(part, later)]
    found = [describe(part) for part in parts if part not in restarted]
    return [each for each in found if each is not None] or [Recording(file)]


def starts_with_damage(file: Readable, first_packet: int, deadline: Deadline) -> bool:
    """Whether sound is lost before the first packet. If not, its clock only starts late."""
    head = file.read(0, _HEAD_BYTES)
    if head.startswith(ogg.PAGE):
        return ogg.is_damaged_before(file, first_packet, deadline)
    if _MATROSKA.match(head):
        before = View(file, range(first_packet))
        return bool(matroska.walk(before, first_packet, 0, deadline).breaks)
    return bool(flac.SIGNATURE.match(head)) and flac.starts_with_damage(file)


def _is_start_of(part: Readable, later: Readable) -> bool:
    """Whether a download broke off, and its second try was appended."""
    if part.size >= later.size:
        return False
    count = min(part.size, _COMPARED_BYTES)
    return all(part.read(at, count) == later.read(at, count) for at in (0, part.size - count))


def _starts(file: Readable, signature: re.Pattern[bytes], deadline: Deadline) -> Iterator[int]:
    """Where another file of the same kind starts."""
    for at in occurrences(file, file.read(0, 4), 1, deadline):
        if signature.match(file.read(at, _HEAD_BYTES)):
            yield at


def _joins_by_header(
    file: Readable, family: headers.HeaderFormat, deadline: Deadline
) -> Iterable[int]:
    header = family.header(file)
    if header is None or (header.file_end == file.size and header.end > header.start):
        return ()
    return (at for at in _starts(file, family.signature, deadline) if at >= header.start)


def _by_header(family: headers.HeaderFormat, file: Readable) -> Recording | None:
    if (header := family.header(file)) is None:
        return Recording(file)
    if header.start == file.size:  # some servers send a header by itself first
        return None
    return headers.recording_of(file, header)


def _matroska(file: Readable) -> Recording:
    return Recording(file, Cut(file.size) if matroska.declared_bytes(file) > file.size else None)


def _mp4_joins(file: Readable) -> Iterator[int]:
    for earlier, box in pairwise(mp4_boxes(file, 0, file.size)):
        if box.kind == b"ftyp":
            yield earlier.end


def _mp4(file: Readable) -> Recording:
    boxes = mp4_boxes(file, 0, file.size)
    is_cut = any(box.kind in _MP4_MEDIA and box.end > file.size for box in boxes)
    return Recording(file, Cut(file.size) if is_cut else None)
