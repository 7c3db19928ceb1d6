"""The plain dicts that go to a transformers processor, which refuses any other key."""

from typing import TypedDict

from qwen_vl_safe._pickling import public


class _Timing(TypedDict):
    fps: float
    frames_indices: list[int]
    total_num_frames: float


@public
class VideoMetadata(_Timing, total=False):
    """Where a video's sampled frames came from.

    Attributes:
        fps: The source's mean frame rate.
        frames_indices: Each frame's index in the source. Fractional only for a frame list whose
            ``raw_fps`` is below its ``sample_fps``.
        total_num_frames: How many frames the time range holds.
        video_backend: The decoder that read it. A frame list has none.
    """

    video_backend: str


class _Sampled(TypedDict):
    do_sample_frames: bool


@public
class VideoKwargs(_Sampled, total=False):
    """Keywords for the processor. ``fps`` has each video's rate, unless metadata carries it."""

    fps: list[float]
