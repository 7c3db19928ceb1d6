"""Gives all frames of a track the first one's channels and rate, which a broadcast may change."""

from __future__ import annotations

from typing import NamedTuple

import av

from qwen_vl_safe._video.pyav.filters import FilterChain

MOST_PLANES = 6  # 5.1; FFmpeg stores the planes of wider layouts in a way that PyAV can misread
_UNKNOWN_TO_PYAV = ("s64", "s64p")


class SampleLayout(NamedTuple):
    format: str
    layout: str
    rate: int


def _shape_of(frame: av.AudioFrame) -> SampleLayout:
    return SampleLayout(frame.format.name, frame.layout.name, frame.sample_rate)


class Conformer:
    """Converts as FFmpeg's command does. NumPy can read its frames."""

    def __init__(self, first: av.AudioFrame) -> None:
        self._target = self._current = _shape_of(first)
        is_wide = first.format.is_planar and first.layout.nb_channels > MOST_PLANES
        if is_wide or first.format.name in _UNKNOWN_TO_PYAV:
            self._target = self._current = self._target._replace(format="flt")
        self._chain: FilterChain | None = None

    def convert(self, frame: av.AudioFrame) -> list[av.AudioFrame]:
        frames = []
        if (frame.format.name, frame.layout.name, frame.sample_rate) != self._current:
            frames = self.flush()
            self._chain = self._chain_from(_shape_of(frame))
            self._current = _shape_of(frame)
        if self._chain is None:
            return [*frames, frame]
        frame.pts = None  # they are placed already
        return frames + self._filtered(frame)

    def flush(self) -> list[av.AudioFrame]:
        """The samples that a change of rate still holds back."""
        rest = self._filtered(None)
        self.close()
        return rest

    def close(self) -> None:
        if self._chain is not None:
            self._chain.close()
        self._chain, self._current = None, self._target

    def _chain_from(self, shape: SampleLayout) -> FilterChain | None:
        if shape == self._target:
            return None
        given = {
            "sample_fmt": shape.format,
            "channel_layout": shape.layout,
            "sample_rate": str(shape.rate),
        }
        wanted = {
            "sample_fmts": self._target.format,
            "channel_layouts": self._target.layout,
            "sample_rates": str(self._target.rate),
        }
        return FilterChain(("abuffer", given), ("aformat", wanted), ("abuffersink", {}))

    def _filtered(self, frame: av.AudioFrame | None) -> list[av.AudioFrame]:
        if self._chain is None:
            return []
        frames = self._chain.filter(frame)
        return [each for each in frames if isinstance(each, av.AudioFrame)]
