"""Tells a remote MP4 which bytes FFmpeg is about to read, so that they come in few round trips.

    ftyp | mdat: v v a v v a v v a v v a v v a v v a v v a | moov        v: video, a: sound
    head                                                     index       1. and 2.
                 -----                             -----                 3. opening checks both ends
                             -----       -----                           4. the runs, side by side

A plan that misses something costs only a further request, since the blob fetches whatever is read.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np

from qwen_vl_safe._formats import mp4
from qwen_vl_safe._runtime.process_cache import BoundedCache
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._sources.ranged import RangedBlob
from qwen_vl_safe._video.pyav.layout import MAX_REORDER, UNKNOWN, DecodeRun, PacketTable

_PACKETS_AT_EACH_END = MAX_REORDER + 8
_PACKETS_AFTER_A_RUN = 2  # damage in its last packet may show only in the next
_OTHER_TRACKS_MARGIN_S = 0.25
_LARGEST_INDEX_SHARE = 1 / 10
_BOX_HEADER_BYTES = 16
_TAIL_BYTES = 1024  # zeros there would show an unfinished download


class _Tracks(NamedTuple):
    samples: dict[int, mp4.Samples]  # by the track's number, which is FFmpeg's stream index too
    index_start: int
    index_stop: int


_TRACKS: BoundedCache[_Tracks] = BoundedCache(most_entries=256, most_bytes=32 << 20)


def fetch_for_opening(blob: Blob) -> None:
    if not _needs_a_plan(blob):
        return
    tracks = _tracks_of(blob)
    # The main video is as a rule the track with the most bytes.
    totals = {number: int(each.size.sum()) for number, each in tracks.samples.items()}
    ranges = [(tracks.index_start, tracks.index_stop), (blob.size - _TAIL_BYTES, blob.size)]
    if totals:
        main = max(totals, key=totals.__getitem__)
        count = len(tracks.samples[main].size)
        ends = [(0, _PACKETS_AT_EACH_END), (count - _PACKETS_AT_EACH_END, count)]
        ranges += _ranges_read(tracks, main, ends)
    starts, stops = zip(*ranges, strict=True)
    blob.prefetch(starts, stops)


def fetch_for_runs(blob: Blob, track: int, table: PacketTable, runs: Sequence[DecodeRun]) -> None:
    if not runs or not _needs_a_plan(blob):
        return
    tracks = _tracks_of(blob)
    if track not in tracks.samples:
        return
    stretches = []
    for run in runs:
        first = run.start
        if table.position[first] != UNKNOWN:  # an edit list may leave samples out
            first = int(tracks.samples[track].position.searchsorted(table.position[first]))
        stretches.append((first, first + run.stop - run.start + 1 + _PACKETS_AFTER_A_RUN))
    starts, stops = zip(*_ranges_read(tracks, track, stretches), strict=True)
    blob.prefetch(starts, stops)


def _needs_a_plan(blob: Blob) -> TypeGuard[RangedBlob]:
    return isinstance(blob, RangedBlob) and blob.is_read_in_parts and not blob.is_complete


def _ranges_read(
    tracks: _Tracks, track: int, stretches: Iterable[tuple[int, int]]
) -> list[tuple[int, int]]:
    """The bytes of these stretches of samples. The demuxer reads the other tracks alongside."""
    video, ranges = tracks.samples[track], list[tuple[int, int]]()
    for start, stop in stretches:
        first = min(max(start, 0), len(video.size) - 1)
        seconds = video.seconds[first : max(stop, first + 1)]
        window = (seconds[0] - _OTHER_TRACKS_MARGIN_S, seconds[-1] + _OTHER_TRACKS_MARGIN_S)
        for each in tracks.samples.values():
            low, high = first, first + len(seconds)
            if each is not video:
                low, high = each.seconds.searchsorted(window, "right").tolist()
                low = max(0, low - 1)  # the sample that is under way
            ranges += _joined(each.position[low:high], each.size[low:high])
    return ranges


def _joined(positions: mp4.Numbers, sizes: mp4.Numbers) -> Iterable[tuple[int, int]]:
    """Samples that lie end to end, as one range."""
    stops = positions + sizes
    is_first, is_last = np.ones((2, len(sizes)), bool)
    is_first[1:] = is_last[:-1] = positions[1:] != stops[:-1]
    return zip(positions[is_first].tolist(), stops[is_last].tolist(), strict=True)


def _tracks_of(blob: RangedBlob) -> _Tracks:
    if (tracks := _TRACKS.get(blob.identity())) is not None:
        return tracks
    index, samples = _fetch_index(blob), {}
    for number, track in enumerate(mp4.boxes_at(blob, index, b"trak") if index else ()):
        if (found := mp4.samples_of(blob, track)) is not None:
            samples[number] = found
    tracks = _Tracks(samples, *(_extent(index) if index else (0, 0)))
    if (identity := blob.identity()) is not None:
        _TRACKS.put(identity, tracks, sum(a.nbytes for each in samples.values() for a in each))
    return tracks


def _fetch_index(blob: RangedBlob) -> mp4.Box | None:
    for box in mp4.mp4_boxes(blob, 0, blob.size):
        if box.kind == b"moov":
            start, stop = _extent(box)
            blob.prefetch([start], [stop])
            return box
        # What little follows the samples is the index. One request gets it, header and all.
        if box.kind == b"mdat" and blob.size - box.end <= blob.size * _LARGEST_INDEX_SHARE:
            blob.prefetch([box.end], [blob.size])
    return None


def _extent(box: mp4.Box) -> tuple[int, int]:
    """The box's byte range, with its own header and that of the next box."""
    return box.start - _BOX_HEADER_BYTES, box.end + 2 * _BOX_HEADER_BYTES
