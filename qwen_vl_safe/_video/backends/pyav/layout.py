"""From packets to frames: the timeline, what damage spoils, and what to decode. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qwen_vl_safe._video.backends.pyav.table import REORDER_REACH, UNKNOWN, PacketTable
from qwen_vl_safe._video.timeline import Indices, Mask, Timeline

_GAP_STEPS = 1.5
_MOST_LOST_PER_FRAME = 20  # a longer gap is a jump of the clock, not a hole
_IRREGULAR_SHARE = 0.1


class Run(NamedTuple):
    """One stretch of decoding, from a keyframe to the last packet that matters."""

    start: int
    stop: int  # inclusive
    wanted: dict[int, int]  # packet to frame


@dataclass(frozen=True, eq=False)
class Layout:
    table: PacketTable
    timeline: Timeline
    ticks: Indices  # each packet's time, on a clock that never restarts
    packet_of: Indices  # for each frame; -1 where the packet is missing
    keys: Indices  # packets where decoding may start
    seekable: bool  # timestamps can be trusted to say which packet is which frame
    reorders: bool

    def entry(self, packets: Indices) -> Indices:
        """The keyframe from which each packet decodes.

        In an open group, frames stored after a keyframe but shown before it need the previous one:

            stored  I0 P3 B1 B2 | I6 B4 B5 P9      B4 and B5 refer to P3, so they start at I0
        """
        slot = (np.searchsorted(self.keys, packets, "right") - 1).clip(0)
        leading = self.ticks[packets] < self.ticks[self.keys[slot]]
        entries: Indices = self.keys[(slot - leading).clip(0)]
        return entries

    def runs(self, frames: Sequence[int]) -> list[Run]:
        packets = self.packet_of[list(frames)]
        # A decoder that may reorder, in a file that shows no reordering: read on, to be sure.
        lookahead = 2 if self.table.has_delay and not self.reorders else 0
        runs: list[Run] = []
        needs = zip(self.entry(packets).tolist(), packets.tolist(), frames, strict=True)
        for start, packet, frame in sorted(needs):
            stop = min(packet + lookahead, len(self.table) - 1)
            if runs and start <= max(runs[-1].start, runs[-1].stop - lookahead):
                runs[-1].wanted[packet] = frame
                runs[-1] = runs[-1]._replace(stop=max(stop, runs[-1].stop))
            else:
                runs.append(Run(start, stop, {packet: frame}))
        return runs

    def decodes_from(self, start: int, packet: int) -> bool:
        """False for the frames that lead a keyframe, which lack their references."""
        return bool(start == 0 or (packet >= start and self.ticks[packet] >= self.ticks[start]))

    def next_key(self, packet: int) -> int:
        slot = np.searchsorted(self.keys, packet, "right")
        return int(self.keys[slot]) if slot < len(self.keys) else len(self.table)

    def spoiled(self, spans: Iterable[tuple[int, int]], alone: Iterable[int] = ()) -> Layout:
        """Lose each span from a bad packet up to a keyframe, and what leans on it from beyond."""
        bad = np.zeros(len(self.table), bool)
        bad[list(alone)] = True
        for first, key in spans:
            bad[first:key] = True
            if key < len(bad):
                after = slice(key, key + REORDER_REACH)
                bad[after] |= self.ticks[after] < self.ticks[key]
        lost = self.timeline.lost | bad[self.packet_of]
        return replace(self, timeline=replace(self.timeline, lost=lost))

    def with_keys(self, keys: Indices) -> Layout:
        layout = replace(self, keys=keys)
        packets = self.packet_of.clip(0)
        return replace(
            layout, timeline=replace(self.timeline, depth=packets - layout.entry(packets))
        )


def lay_out(table: PacketTable) -> Layout:
    table, ticks, stamped = _clock(table)
    shown = np.flatnonzero(~table.hidden)
    order = shown[np.argsort(ticks[shown], kind="stable")]
    steps = np.diff(ticks[order])
    moved = np.abs(np.searchsorted(shown, order) - np.arange(len(order))).max()
    seekable = stamped and table.countable and moved <= REORDER_REACH and steps.all()
    step = float(np.median(steps[steps > 0])) if steps.any() else _nominal_step(table)

    missing, broken = _missing_frames(table, order, steps, step, reorders=moved > 0)
    slots = np.arange(len(order)) + np.concatenate([[0], np.cumsum(missing)])
    packet_of = np.full(slots[-1] + 1, -1)
    packet_of[slots] = order
    origin = int(ticks[order[0]])
    offsets = np.interp(np.arange(len(packet_of)), slots, ticks[order] - origin)
    end = int(ticks[order[-1]]) + (int(table.duration[order[-1]]) or step)
    duration = table.seconds(end) - table.seconds(origin)
    if not duration > 0:  # timestamps so large that a float cannot tell them apart
        duration = len(packet_of) / table.nominal_fps
    timeline = Timeline(
        offsets * table.tick[0] / table.tick[1],
        duration,
        lost=packet_of < 0,
        depth=packet_of,
        missing_tail=_missing_tail(table, len(packet_of), duration, table.seconds(end)),
        truncated=table.truncated,
    )
    # A hidden keyframe gives no frame, so landing on it could not be confirmed.
    keys = np.union1d([0], np.flatnonzero(table.key & ~table.hidden))
    layout = Layout(table, timeline, ticks, packet_of, keys, bool(seekable), bool(moved))
    layout = layout.spoiled((bad, layout.next_key(bad)) for bad in np.flatnonzero(broken).tolist())
    return layout.with_keys(keys if seekable else keys[:1])


def _nominal_step(table: PacketTable) -> float:
    return 1 / table.nominal_fps / table.seconds(1)


def _clock(table: PacketTable) -> tuple[PacketTable, Indices, bool]:
    """A time for each packet, and whether those are simply the container's own."""
    shown = table.pts[~table.hidden]
    if (shown == UNKNOWN).any() or (len(shown) > 1 and shown.min() == shown.max()):
        micro = 1_000_000
        even = replace(
            table, tick=(1000, round(table.nominal_fps * 1000 * micro)), duration=table.duration * 0
        )
        return even, np.arange(len(table)) * micro, False
    dated = np.flatnonzero((table.dts != UNKNOWN) & ~table.hidden)
    restarts = dated[1:][np.diff(table.dts[dated]) < 0].tolist()
    if not restarts:
        return table, table.pts, True
    ticks, end = table.pts.copy(), None
    for first, stop in pairwise([0, *restarts, len(table)]):
        visible = first + np.flatnonzero(~table.hidden[first:stop])
        if end is not None:
            ticks[first:stop] += end - ticks[visible].min()
        final = visible[ticks[visible].argmax()]
        end = ticks[final] + (table.duration[final] or round(_nominal_step(table)))
    return table, ticks, False


def _missing_frames(
    table: PacketTable, order: Indices, steps: Indices, step: float, reorders: bool
) -> tuple[Indices, Mask]:
    """How many frames are missing after each one shown, and the packets that this puts in doubt.

    A gap in time is a hole only beside other evidence. By itself it is a variable rate.
    """
    missing, broken = np.zeros(len(steps), np.int64), table.broken.copy()
    holes = np.flatnonzero(table.near_hole)
    cut_reordered = table.truncated and reorders
    if not len(holes) and not cut_reordered:
        return missing, broken
    gaps = np.flatnonzero(steps > _GAP_STEPS * step)
    variable = len(gaps) > max(REORDER_REACH // 4, _IRREGULAR_SHARE * len(steps))
    reach = REORDER_REACH // 2 if reorders else 0
    for gap in gaps:
        low, high = sorted(order[gap : gap + 2])
        near = holes[(holes >= low - reach) & (holes <= high + reach)]
        lost = round(steps[gap] / step) - 1
        if lost > _MOST_LOST_PER_FRAME * len(order):
            continue
        if len(near) and not variable:
            # The packet before a hole may run into it, and those after it lack their references.
            broken[(near - 1).clip(0)] = True
            broken[near] |= ~table.key[near]
        if not variable and (len(near) or (cut_reordered and high >= len(table) - reach)):
            missing[gap] = lost
    return missing, broken


def _missing_tail(table: PacketTable, frames: int, duration: float, end_s: float) -> int:
    if not table.truncated:
        return 0
    by_time = round(min((table.promised_end_s - end_s) * frames / duration, 1e9))
    return max(0, table.promised_frames - frames, by_time if table.promised_end_s else 0)
