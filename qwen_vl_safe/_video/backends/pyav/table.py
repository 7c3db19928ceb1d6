"""A video stream's packets in decoding order, as columns."""

from __future__ import annotations

from dataclasses import dataclass

from qwen_vl_safe._video.timeline import Indices, Mask

UNKNOWN = -(2**62)  # in place of a timestamp or position that the container lacks
REORDER_REACH = 32  # no codec moves a frame further between decoding and display


@dataclass(frozen=True, eq=False)
class PacketTable:
    tick: tuple[int, int]  # seconds per timestamp unit, as numerator and denominator
    pts: Indices
    dts: Indices
    duration: Indices
    size: Indices
    position: Indices
    key: Mask
    hidden: Mask  # decoded but never shown
    broken: Mask  # known to be damaged
    near_hole: Mask  # bytes went missing here, so a gap in time means lost frames
    nominal_fps: float  # the last resort, where timestamps tell nothing
    has_delay: bool = False  # the decoder may reorder frames
    countable: bool = True  # one packet is one frame, and pts gives their order
    truncated: bool = False
    promised_frames: int = 0
    promised_end_s: float = 0.0

    def __len__(self) -> int:
        return len(self.pts)

    def seconds(self, ticks: float) -> float:
        return float(ticks) * self.tick[0] / self.tick[1]
