"""From a table of packets to frames: the timeline, what damage spoils, and what to decode.

Nothing here reads the file.
"""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qwen_vl_safe._formats import GAP_STEPS
from qwen_vl_safe._formats.parameter_sets import Preamble
from qwen_vl_safe._video.timeline import TOLERATED_ERROR_S, Indices, Mask, Timeline

UNKNOWN = -(2**62)  # in place of a timestamp or position that the container lacks
MAX_REORDER = 32  # no codec moves a frame further between decode order and display order
MISSING = -1  # in place of the packet of a frame that the file has lost

_LOOKAHEAD = 2  # packets
_MOST_LOST_PER_FRAME = 20  # a longer gap is a jump of the clock, not a hole
_IRREGULAR_SHARE = 0.1  # with gaps after more of the frames than this, the rate is variable


@dataclass(frozen=True, eq=False)
class PacketTable:
    """What the container says of each packet. A packet's number is its row here."""

    time_base: tuple[int, int]  # seconds per timestamp unit, as numerator and denominator
    pts: Indices  # when its frame is shown
    dts: Indices  # when it is decoded
    duration: Indices
    size: Indices  # in bytes
    position: Indices  # its byte offset in the file
    keyframe: Mask  # as the container claims
    hidden: Mask  # decoded but never shown, as before the start of an edit list
    damaged: Mask
    after_hole: Mask  # bytes went missing here, so a gap in time means lost frames
    nominal_fps: float  # the last resort, where timestamps tell nothing
    may_reorder: bool = False  # the decoder holds frames back, as it must for B-frames
    one_frame_each: bool = True  # one packet is one frame, and pts gives their order
    parameters_change: bool = False  # the container brings new ones for the codec part-way
    preambles: tuple[Preamble, ...] = ()  # if the packets themselves bring new ones
    sound_start_s: float | None = None  # on the same clock as pts
    starts_in_hole: bool = False  # the first packets are lost, in a clock that starts at zero
    truncated: bool = False
    declared_frames: int = 0  # by the header of a truncated file
    declared_end_s: float = 0.0

    def __len__(self) -> int:
        return len(self.pts)

    @property
    def shows_damage(self) -> bool:
        return bool(self.truncated or self.damaged.any() or self.after_hole.any())

    def with_breaks(self, breaks: Indices) -> PacketTable:
        """The table with damage marked at the bytes where the container's structure breaks.

        The damage began earlier, perhaps inside the last packet that was read.
        """
        following = np.searchsorted(np.maximum.accumulate(self.position), breaks)
        numbers = np.arange(len(self))
        after_hole = np.isin(numbers, following)
        lacks_references = after_hole & ~self.keyframe
        return replace(
            self,
            damaged=self.damaged | np.isin(numbers, following - 1) | lacks_references,
            after_hole=self.after_hole | after_hole,
            starts_in_hole=bool(after_hole[0]),
        )

    def preamble_of(self, keyframe: int) -> bytes:
        """What a decoder must be told to start there, beyond what the file's header told it."""
        after = bisect_right(self.preambles, keyframe, key=lambda each: each.first_packet)
        return self.preambles[after - 1].data if after else b""

    def seconds(self, timestamp: float) -> float:
        return float(timestamp) * self.time_base[0] / self.time_base[1]


class DecodeRun(NamedTuple):
    """Packets that are decoded without a seek: from a keyframe to the last one that matters."""

    start: int
    stop: int  # inclusive
    wanted: dict[int, int]  # packet number to frame index


@dataclass(frozen=True, eq=False)
class Layout:
    """Which packet holds which frame, and where decoding must start to reach it.

    Packets are numbered in decode order, and frames are indexed in display order.
    """

    table: PacketTable
    timeline: Timeline
    pts: Indices  # of each packet, on a clock that never restarts
    packet_of: Indices  # for each frame; MISSING where there is none
    keyframes: Indices  # the packets at which decoding may start
    seekable: bool  # timestamps can be trusted to say which packet is which frame
    reorders: bool  # display order differs from decode order

    @property
    def is_misdated(self) -> bool:
        """Whether the timestamps show reordering that the decoder, by its header, never does."""
        has_one_header = not (self.table.preambles or self.table.parameters_change)
        return self.reorders and has_one_header and not self.table.may_reorder

    def start_of(self, packets: Indices) -> Indices:
        """The keyframe from which each packet decodes.

        In an open GOP, the leading frames (stored after a keyframe, but shown before it) need the
        keyframe before that:

            stored  I0 P3 B1 B2 | I6 B4 B5 P9      B4 and B5 refer to P3, so they start at I0
        """
        gop = self.keyframes.searchsorted(packets, "right") - 1  # packet 0 is always among them
        leading = self.pts[packets] < self.pts[self.keyframes[gop]]
        starts: Indices = self.keyframes[np.maximum(gop - leading, 0)]
        return starts

    def runs(self, frames: Sequence[int]) -> list[DecodeRun]:
        """The least decoding that gives these frames. Frames that share a start share a run.

        packets  K . . . . . . . K . . . . . . . K . . . . . . .
        wanted       x     x                         x
        runs     [---------]                     [---]
        """
        packets = list(map(self.packet_of.item, frames))
        starts = map(operator.sub, packets, map(self.timeline.depth.item, frames))
        runs: list[DecodeRun] = []
        reached = 0  # the last wanted packet of the last run
        for start, packet, frame in sorted(zip(starts, packets, frames, strict=True)):
            stop = self._stop_for(packet)
            if runs and start <= reached:
                runs[-1].wanted[packet] = frame
                runs[-1] = runs[-1]._replace(stop=max(stop, runs[-1].stop))
            else:
                runs.append(DecodeRun(start, stop, {packet: frame}))
            reached = max(reached, packet)
        return runs

    def _stop_for(self, packet: int) -> int:
        """The last packet to decode, to be sure that this one is the frame that it is taken for.

        If the decoder may reorder and the timestamps never do, they may be wrong, which the next
        packets would show. None past a keyframe is shown earlier than this one.
        """
        if self.reorders or not self.table.may_reorder:
            return packet
        # An MP4 without a list of keyframes calls every frame one.
        names_keyframes = len(self.keyframes) < len(self.table)
        end = self.next_keyframe(packet) if names_keyframes else len(self.table)
        return min(packet + _LOOKAHEAD, end - 1)

    def up_to_next_keyframe(self, run: DecodeRun) -> DecodeRun:
        return run._replace(stop=self.next_keyframe(max(run.wanted)) - 1)

    def decodes_from(self, start: int, packet: int) -> bool:
        """Whether the packet decodes from the keyframe at ``start``. Its leading frames do not."""
        return bool(start == 0 or (packet >= start and self.pts[packet] >= self.pts[start]))

    def next_keyframe(self, packet: int) -> int:
        gop = self.keyframes.searchsorted(packet, "right")
        return int(self.keyframes[gop]) if gop < len(self.keyframes) else len(self.table)

    def with_damage(self, spans: Iterable[tuple[int, int]]) -> Layout:
        """Lose each span from a bad packet up to a keyframe, and that keyframe's leading frames.

        stored  I0 P3 B1 B2 | I6 B4 B5 P9
        bad        x
        lost       x  x  x       x  x
        """
        bad = np.zeros(len(self.table), bool)
        for first, keyframe in spans:
            bad[first:keyframe] = True
            if keyframe < len(bad):
                after = slice(keyframe, keyframe + MAX_REORDER)
                bad[after] |= self.pts[after] < self.pts[keyframe]
        lost = self.timeline.lost | bad[self.packet_of]
        return replace(self, timeline=replace(self.timeline, lost=lost))

    def with_keyframes(self, keyframes: Indices) -> Layout:
        layout = replace(self, keyframes=keyframes)
        packets = self.packet_of.clip(0)
        depth = packets - layout.start_of(packets)
        return replace(layout, timeline=replace(self.timeline, depth=depth))


def lay_out(table: PacketTable) -> Layout:
    """Sort the packets by pts, and leave an index free for each frame that a hole has taken.

    packet      0  1  2  3  (hole)  4  5
    pts         0  3  1  2          6  7

    frame       0  1  2  3  4  5  6  7
    packet_of   0  2  3  1  -  -  4  5       frames 4 and 5 are lost; 6 is still frame 6
    """
    table, pts, pts_is_the_files = _steady_clock(table)
    shown = np.flatnonzero(~table.hidden)
    display_order = shown[np.argsort(pts[shown], kind="stable")]
    steps = np.diff(pts[display_order])
    usual_step = float(np.median(steps[steps > 0])) if steps.any() else _nominal_step(table)
    furthest_move = int(np.abs(np.searchsorted(shown, display_order) - np.arange(len(shown))).max())
    reorders = furthest_move > 0
    distinct = bool(steps.all())
    seekable = (
        pts_is_the_files and table.one_frame_each and distinct and furthest_move <= MAX_REORDER
    )

    missing, damaged = _missing_frames(table, display_order, steps, usual_step, reorders)
    before = _missing_at_start(table, int(pts[display_order[0]]), usual_step)
    frame_indices = np.arange(len(shown)) + before + np.concatenate([[0], np.cumsum(missing)])
    packet_of = np.full(frame_indices[-1] + 1, MISSING)
    packet_of[frame_indices] = display_order
    timeline = _timeline(table, pts, packet_of, usual_step)

    # A hidden keyframe gives no frame, so landing on it could not be confirmed.
    keyframes = np.union1d([0], np.flatnonzero(table.keyframe & ~table.hidden))
    layout = Layout(table, timeline, pts, packet_of, keyframes, seekable, reorders)
    spans = [(bad, layout.next_keyframe(bad)) for bad in np.flatnonzero(damaged).tolist()]
    return layout.with_damage(spans).with_keyframes(keyframes if seekable else keyframes[:1])


def _timeline(table: PacketTable, pts: Indices, packet_of: Indices, usual_step: float) -> Timeline:
    present = np.flatnonzero(packet_of != MISSING)
    first, last = packet_of[present[0]], packet_of[-1]
    start = int(pts[first]) - round(present[0] * usual_step)
    last_step = int(table.duration[last]) or usual_step
    if table.seconds(usual_step) > TOLERATED_ERROR_S:
        # Muxers give a time-lapse's last frame a nominal length, which would skew the mean rate.
        last_step = max(last_step, usual_step)
    end = int(pts[last]) + last_step
    since_start = np.interp(np.arange(len(packet_of)), present, pts[packet_of[present]] - start)
    since_start[: present[0]] = np.arange(present[0]) * usual_step
    duration_s = table.seconds(end) - table.seconds(start)
    if not duration_s > 0:  # timestamps so large that a float cannot tell them apart
        duration_s = len(packet_of) / table.nominal_fps
    return Timeline(
        since_start * table.time_base[0] / table.time_base[1],
        duration_s,
        lost=packet_of == MISSING,
        depth=packet_of,
        missing_tail=_missing_tail(table, len(packet_of), duration_s, table.seconds(end)),
        truncated=table.truncated,
        start_s=table.seconds(start),
        delay_s=0.0 if table.sound_start_s is None else table.seconds(start) - table.sound_start_s,
        clock_shifts_s=_clock_shifts_s(table, pts),
    )


def _clock_shifts_s(table: PacketTable, pts: Indices) -> tuple[float, ...]:
    if pts is table.pts or _has_no_clock(table):
        return ()
    shifts = np.unique((pts - table.pts)[~table.hidden])
    return tuple(table.seconds(shift) for shift in shifts.tolist() if shift)


def _has_no_clock(table: PacketTable) -> bool:
    shown_pts = table.pts[~table.hidden]
    are_all_alike = len(shown_pts) > 1 and shown_pts.min() == shown_pts.max()
    # FFmpeg's clock stands still through an MXF file that is joined to another.
    at_the_last_time = np.count_nonzero(shown_pts == shown_pts[-1:])
    stands_still = at_the_last_time > max(MAX_REORDER // 2, len(shown_pts) // 10)
    return bool((shown_pts == UNKNOWN).any() or are_all_alike or stands_still)


def _nominal_step(table: PacketTable) -> float:
    return 1 / table.nominal_fps / table.seconds(1)


def _steady_clock(table: PacketTable) -> tuple[PacketTable, Indices, bool]:
    """A pts for each packet, and whether those are simply the container's own.

    A stream without timestamps gets even ones. Where two recordings were joined, the second goes
    on from the end of the first:

        in the file  0 1 2 3 | 0 1 2
        here         0 1 2 3 | 4 5 6
    """
    if _has_no_clock(table):
        units_per_frame = 1_000_000
        time_base = (1000, round(table.nominal_fps * 1000 * units_per_frame))
        no_duration = np.zeros_like(table.duration)
        even = replace(table, time_base=time_base, duration=no_duration, sound_start_s=None)
        return even, np.arange(len(table)) * units_per_frame, False
    dated = np.flatnonzero((table.dts != UNKNOWN) & ~table.hidden)
    steps = np.diff(table.dts[dated])
    steps_back = dated[1:][steps < 0]
    if not len(steps_back) or _are_only_misdated(table, steps_back):
        return table, table.pts, True
    # After one restart, FFmpeg copies every pts, so each B-frame seems to be another.
    is_b_frame = _may_be_reordered(table, steps_back) & (steps[steps < 0] >= -_nearby(table))
    is_b_frame[0] = False
    restarts = steps_back[~is_b_frame].tolist()
    pts, end = table.pts.copy(), None
    for first, stop in pairwise([0, *restarts, len(table)]):
        shown = first + np.flatnonzero(~table.hidden[first:stop])
        if end is not None:
            pts[first:stop] += end - pts[shown].min()
        last = shown[pts[shown].argmax()]
        end = pts[last] + (table.duration[last] or round(_nominal_step(table)))
    return table, pts, False


def _are_only_misdated(table: PacketTable, steps_back: Indices) -> bool:
    shown_pts = table.pts[~table.hidden]
    is_distinct = len(np.unique(shown_pts)) == len(shown_pts)
    is_near = np.diff(shown_pts).min(initial=0) >= -_nearby(table)
    return bool(_may_be_reordered(table, steps_back).all() and is_distinct and is_near)


def _may_be_reordered(table: PacketTable, packets: Indices) -> Mask:
    """Where the container stores no dts, FFmpeg copies the pts, even one that is out of order."""
    is_copied: Mask = table.dts[packets] == table.pts[packets]
    return is_copied & ~table.keyframe[packets]


def _nearby(table: PacketTable) -> float:
    """How far back in time a B-frame usually lies, at most."""
    return MAX_REORDER / 4 * _nominal_step(table)


def _missing_frames(
    table: PacketTable, display_order: Indices, steps: Indices, usual_step: float, reorders: bool
) -> tuple[Indices, Mask]:
    """How many frames are missing after each one shown, and the packets that this puts in doubt.

    A gap in time means lost frames only beside other evidence. By itself it is a variable rate.

        pts  0 1 2 3 . . . 7 8     with no bytes missing: frame 3 stays on screen
        pts  0 1 2 3 . . . 7 8     with a hole in the file between 3 and 7: three frames are lost
    """
    missing, damaged = np.zeros(len(steps), np.int64), table.damaged.copy()
    holes = np.flatnonzero(table.after_hole)
    # A cut takes B-frames that would have been shown before the last frame that is left.
    cut_among_b_frames = table.truncated and reorders
    if not len(holes) and not cut_among_b_frames:
        return missing, damaged
    gaps = np.flatnonzero(steps > GAP_STEPS * usual_step)
    if len(gaps) > max(MAX_REORDER // 4, _IRREGULAR_SHARE * len(steps)):
        return missing, damaged
    reach = MAX_REORDER // 2 if reorders else 0
    missing_so_far = 0
    for gap in gaps:
        low, high = sorted(display_order[gap : gap + 2])
        near = holes[(holes >= low - reach) & (holes <= high + reach)]
        # No frame is shown before it is decoded, so an earlier gap is not this hole's doing.
        gap_end = table.pts[display_order[gap + 1]]
        near = near[table.dts[(near - 1).clip(0)] < gap_end]
        lost = round(steps[gap] / usual_step) - 1
        if missing_so_far + lost > _MOST_LOST_PER_FRAME * len(display_order):
            continue
        # The packet before a hole may run into it, and those after it lack their references.
        damaged[(near - 1).clip(0)] = True
        damaged[near] |= ~table.keyframe[near]
        if len(near) or (
            cut_among_b_frames and high >= len(table) - reach and table.dts[-1] < gap_end
        ):
            missing[gap] = lost
            missing_so_far += lost
    return missing, damaged


def _missing_at_start(table: PacketTable, first_pts: int, usual_step: float) -> int:
    lost = round(first_pts / usual_step) if table.starts_in_hole else 0
    return lost if 0 < lost <= _MOST_LOST_PER_FRAME * len(table) else 0


def _missing_tail(table: PacketTable, frames: int, duration_s: float, end_s: float) -> int:
    if not table.truncated:
        return 0
    by_time = round(min((table.declared_end_s - end_s) * frames / duration_s, 1e9))
    return max(0, table.declared_frames - frames, by_time if table.declared_end_s else 0)
