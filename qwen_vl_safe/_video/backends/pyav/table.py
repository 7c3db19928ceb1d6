"""A video stream's packets in decode order, as columns."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from qwen_vl_safe._video.timeline import Indices, Mask

UNKNOWN = -(2**62)  # in place of a timestamp or position that the container lacks
MAX_REORDER = 32  # no codec moves a frame further between decode order and display order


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
    starts_in_hole: bool = False  # the first packets are lost, in a clock that starts at zero
    truncated: bool = False
    promised_frames: int = 0  # by the header of a truncated file
    promised_end_s: float = 0.0

    def __len__(self) -> int:
        return len(self.pts)

    @property
    def shows_damage(self) -> bool:
        return bool(self.truncated or self.damaged.any() or self.after_hole.any())

    def with_breaks(self, breaks: Indices) -> PacketTable:
        """Given the bytes at which the container's structure breaks, as the demuxer lost its way.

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

    def seconds(self, timestamp: float) -> float:
        return float(timestamp) * self.time_base[0] / self.time_base[1]
