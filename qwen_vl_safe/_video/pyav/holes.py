"""Marks the packets that damage in the middle of a container has spoiled.

Demuxers skip what they cannot parse and say nothing, so each container has its own signs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qwen_vl_safe._formats import GAP_STEPS, matroska, occurrences
from qwen_vl_safe._formats.mp4 import Box, boxes_at, mp4_boxes, words
from qwen_vl_safe._formats.mpegts import TransportStream
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.pyav.layout import UNKNOWN, PacketTable
from qwen_vl_safe._video.pyav.stream import OpenStream
from qwen_vl_safe._video.timeline import Mask

_FRAGMENT_HEADER = b"moof\0\0\0\x10mfhd"
_BOX_SIZE_BYTES, _BOX_HEADER_BYTES = 4, 8
_MFRO_BYTES = 16  # the box that ends a file, and gives the size of the mfra around it
_FLV_AUDIO, _FLV_VIDEO, _FLV_SCRIPT = 8, 9, 18
_FLV_TAG_HEADER_BYTES, _FLV_TAG_FOOTER_BYTES, _LARGEST_FLV_CODEC_HEADER = 11, 4, 128


def with_matroska_damage(
    stream: OpenStream, table: PacketTable, positions: list[int], end_byte: int
) -> PacketTable:
    """``positions`` are those of every stream's packets, and the last ends near ``end_byte``."""
    blob, declared = stream.blob, matroska.declared_bytes(stream.blob)
    ends_properly = blob.size - end_byte < 64 or matroska.CUES_ID in blob.read(end_byte, 64)
    starts_properly = table.keyframe[0] and table.pts[0] <= table.duration[0]
    if (
        declared in (0, blob.size)
        and starts_properly
        and ends_properly
        and not table.after_hole.any()
    ):
        return table
    # Valid files can look like that too, so the elements decide. Bytes that the demuxer passed
    # over are a hole only if they hold a block, and not if they are padding, tags or an index.
    breaks, blocks = matroska.walk(blob, end_byte, declared, stream.settings.deadline)
    starts, ends = np.array(blocks, np.int64).reshape(-1, 2).T
    read = np.sort(positions)
    unread = starts[read.searchsorted(starts) == read.searchsorted(ends)]
    following = np.maximum.accumulate(table.position).searchsorted(unread)
    lost_a_block = table.damaged | np.isin(np.arange(len(table)), following)
    table = replace(table, after_hole=table.after_hole & lost_a_block)
    return table.with_breaks(np.array(breaks, np.int64))


def with_flv_damage(blob: Blob, table: PacketTable) -> PacketTable:
    """Bytes that the demuxer passed over are no hole if they are whole tags, such as cue points."""
    after_hole = table.after_hole.copy()
    for number in np.flatnonzero(after_hole & ~table.damaged).tolist():
        after_hole[number] = not _are_whole_tags(blob, *table.position[number - 1 : number + 1])
    return replace(table, after_hole=after_hole)


def _are_whole_tags(blob: Blob, start: int, end: int) -> bool:
    """Whether FLV tags lead from one video packet to the next, with no other frame among them."""
    position = int(start)
    while position < end:
        header = blob.read(position, 4).ljust(4, b"\0")
        kind, size = header[0], int.from_bytes(header[1:], "big")
        is_lost_frame = kind == _FLV_VIDEO and position > start and size > _LARGEST_FLV_CODEC_HEADER
        if is_lost_frame or kind not in (_FLV_AUDIO, _FLV_VIDEO, _FLV_SCRIPT):
            return False
        position += _FLV_TAG_HEADER_BYTES + size + _FLV_TAG_FOOTER_BYTES
    return bool(position == end)


def with_mpegts_damage(blob: Blob, table: PacketTable, flagged: Mask) -> PacketTable:
    """``flagged`` marks where the demuxer saw the video's continuity counter jump."""
    # A packet whose start is lost has neither time nor place, and goes with the one before it.
    dated = (table.position >= 0) & (table.dts != UNKNOWN)
    if dated.sum() < 2:
        return replace(table, damaged=flagged, after_hole=flagged)
    owner = (np.cumsum(dated) - 1).clip(0)
    own_flags = np.bincount(owner, flagged) > 0
    columns = (table.position[dated], table.dts[dated], table.keyframe[dated], own_flags)
    damaged = TransportStream(blob, *columns).damaged()[owner]
    # Some muxers date only some packets. Elsewhere, the undated are remains that give no frame.
    remains = damaged & ~dated & (dated | damaged).all()
    return replace(
        table,
        damaged=damaged,
        after_hole=damaged,
        hidden=table.hidden | remains,
        keyframe=table.keyframe & ~remains,
    )


# What a fragmented MP4 has lost. It has no index, only a header (moof) before each fragment.
#
# Where the row of boxes breaks, the demuxer stops as if the file ended there. What survives further
# on still tells how long the video was:
#
#     |moov|moof|mdat|moof|mda~~~~~|????????????|moof|mdat|moof|mdat|mfra|
#                             ^ damage                    ^         ^ lists each fragment's time
#                                  ^ break                the last header gives the end


class _Fragment(NamedTuple):
    """Our track's part of a fragment."""

    position: int
    samples: int
    first_dts: int | None


def with_fragment_damage(stream: OpenStream, table: PacketTable) -> PacketTable:
    if len(table) < 2 or not boxes_at(stream.blob, None, b"moov", b"mvex"):
        return table
    usual_step = float(np.median(np.diff(table.dts)))
    table = _with_holes(stream, table, usual_step)
    unread = list(_fragments_from(stream, int(table.position[-1] + table.size[-1])))
    listed_end = _end_in_mfra(stream, table)
    if not (unread or listed_end):
        return table
    ends = [listed_end]
    if unread and (last := unread[-1]).first_dts is not None:
        ends.append(_clock_offset(stream, table) + last.first_dts + last.samples * usual_step)
    return replace(
        table,
        damaged=table.damaged | (np.arange(len(table)) == len(table) - 1),
        truncated=True,
        declared_frames=max(table.declared_frames, len(table) + sum(f.samples for f in unread)),
        declared_end_s=table.seconds(max(ends)),
    )


def _with_holes(stream: OpenStream, table: PacketTable, usual_step: float) -> PacketTable:
    """A fragment that is gone, or whose header is unsound, leaves no more than a gap in time."""
    apart = table.position[:-1] + table.size[:-1] < table.position[1:]
    after_gap = np.append(table.dts[0] > usual_step, np.diff(table.dts) > GAP_STEPS * usual_step)
    after_gap[1:] &= apart
    if not after_gap.any():
        return table
    blob = stream.blob
    headers = boxes_at(blob, None, b"moof")
    numbers = [int.from_bytes(blob.read(header.start + 12, 4), "big") for header in headers]
    steps = np.diff(numbers, prepend=numbers[:1])
    jumps = steps > max(1, np.median(steps[1:])) if len(steps) > 1 else steps > 0
    following = np.searchsorted(table.position, [header.start for header in headers])
    breaks = [
        header.start
        for header, packet, jump in zip(headers, following, jumps, strict=True)
        if packet < len(table) and after_gap[packet] and (jump or not _is_sound(blob, header))
    ]
    return table.with_breaks(np.array(breaks, np.int64))


def _is_sound(blob: Blob, header: Box) -> bool:
    tracks = boxes_at(blob, header, b"traf")
    for track in tracks:
        inside = list(mp4_boxes(blob, track.start, track.end))
        if not inside or inside[-1].end != track.end or not all(b.kind.isalnum() for b in inside):
            return False
        if any(words(blob, box)[0] == 0 for box in inside if box.kind in (b"tfhd", b"trun")):
            return False  # no track has the number 0, and no run is written without samples
    return bool(tracks)


def _fragments_from(stream: OpenStream, start: int) -> Iterator[_Fragment]:
    """The fragments with samples of our track, found by their bytes wherever they lie."""
    blob = stream.blob
    start = max(start, _BOX_SIZE_BYTES)
    for found in occurrences(blob, _FRAGMENT_HEADER, start, stream.settings.deadline):
        position = found - _BOX_SIZE_BYTES
        for header in mp4_boxes(blob, position, position + _BOX_HEADER_BYTES):
            for track in boxes_at(blob, header, b"traf"):
                ids = [words(blob, box)[0] for box in boxes_at(blob, track, b"tfhd")]
                samples = sum(int(words(blob, run)[0]) for run in boxes_at(blob, track, b"trun"))
                if ids == [stream.video.id] and 0 < samples < blob.size:
                    yield _Fragment(position, samples, _first_dts(blob, track))


def _first_dts(blob: Blob, track: Box) -> int | None:
    for box in boxes_at(blob, track, b"tfdt"):
        width = 8 if blob.read(box.start, 1) == b"\1" else 4
        return int.from_bytes(blob.read(box.start + 4, width), "big")
    return None


def _clock_offset(stream: OpenStream, table: PacketTable) -> int:
    """What to add to a fragment's dts to get the demuxer's pts.

    Reordering and an edit list both shift it.
    """
    first = next(_fragments_from(stream, 0), None)
    if first is None or first.first_dts is None or table.position[-1] < first.position:
        return 0
    return int(table.pts[table.position > first.position].min()) - first.first_dts


def _end_in_mfra(stream: OpenStream, table: PacketTable) -> float:
    """About when the video ends, if the mfra lists a fragment later than all that was read."""
    blob = stream.blob
    footer = blob.read(blob.size - _MFRO_BYTES)
    if footer[4:8] != b"mfro":
        return 0.0
    start = blob.size - int.from_bytes(footer[12:], "big") + _BOX_HEADER_BYTES
    for box in boxes_at(blob, Box(b"mfra", start, blob.size), b"tfra"):
        head = blob.read(box.start, 16)
        track, entries = int.from_bytes(head[4:8], "big"), int.from_bytes(head[12:], "big")
        if track != stream.video.id or entries < 2 or box.end > blob.size:
            continue
        width, entry_bytes = 8 if head[0] else 4, (box.end - box.start - 16) // entries
        last_entry = blob.read(box.end - entry_bytes, 2 * width)
        if int.from_bytes(last_entry[width:], "big") <= table.position[-1]:
            continue
        first = int.from_bytes(blob.read(box.start + 16, width), "big")
        last = int.from_bytes(last_entry[:width], "big")
        if last - first > table.pts.max() - table.pts.min():
            return int(table.pts.min()) + (last - first) * entries / (entries - 1)
    return 0.0
