"""Which value stands for white, in samples that are not 8-bit.

Nothing but the values can tell. Floats run from 0 to 1 or from 0 to 255, and a resize overshoots
either range. 16-bit samples often hold plain 8-bit values. A dark frame looks like a picture in the
smaller range, so the frames of a clip are judged together.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe.errors import InvalidElementError

# Given a picture's samples, and the largest value of their type unless they are floats.
WhiteFinder = Callable[[NDArray[Any], int | None], int]

# As shares of the brightest value. A bicubic resize overshoots by up to 0.45, but only at edges.
_MOST_OVERSHOOT, _MOST_MEAN_OVERSHOOT = 0.5, 0.04
# Fractions that stay below this are more often normalised values or metres than a dark picture.
_NEARLY_BLACK = 16


class _Span(NamedTuple):
    darkest: float
    brightest: float
    type_limit: int | None
    mean_overshoot: float = 0.0  # beyond the range that this picture alone suggests
    has_fractions: bool = False  # noted only for a nearly black picture

    @property
    def white(self) -> int:
        if self.type_limit is not None:
            return 255 if self.brightest <= 255 else self.type_limit
        return 1 if self.brightest <= 1 + _MOST_OVERSHOOT else 255


def find_white(values: NDArray[Any], type_limit: int | None) -> int:
    """The value of white in a single picture. Floats that fit neither range are refused."""
    return _common_white([_span_of(values, type_limit)])


def guess_white(values: NDArray[Any], type_limit: int | None) -> int:
    """A guess at white that never raises, for a picture whose levels do not matter."""
    return _span_of(values, type_limit).white


def to_8_bits(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    if values.dtype.kind != "f":
        return ((values.clip(0, white).astype(np.uint32) * 255 + white // 2) // white).astype("u1")
    levels = np.nan_to_num(values.clip(0, white), copy=False) * (255 / white)
    return np.asarray(np.rint(levels), np.uint8)


class ClipLevels:
    """Gives a clip's frames one white, without reading every frame twice.

    Each frame is first converted as its own values suggest. ``settle`` then names those that must
    be converted again. Threads may work on different frames at once.
    """

    def __init__(self) -> None:
        self._spans: dict[int, _Span] = {}
        self._settled: dict[int, int] = {}

    def finder(self, position: int) -> WhiteFinder:
        return partial(self._white_of_frame, position)

    def settle(self) -> list[int]:
        """The positions of the frames whose white changes. It refuses as ``find_white`` does."""
        for are_floats in (True, False):
            spans = {at: s for at, s in self._spans.items() if (s.type_limit is None) == are_floats}
            if spans:
                self._settled |= dict.fromkeys(spans, _common_white(spans.values()))
        return sorted(at for at, white in self._settled.items() if white != self._spans[at].white)

    def _white_of_frame(self, position: int, values: NDArray[Any], type_limit: int | None) -> int:
        if position in self._settled:
            return self._settled[position]
        self._spans[position] = span = _span_of(values, type_limit)
        return span.white


def _span_of(values: NDArray[Any], type_limit: int | None) -> _Span:
    if not values.size:
        return _Span(0, 0, type_limit)
    span = _Span(float(values.min()), float(values.max()), type_limit)
    if type_limit is not None:
        return span
    if not np.isfinite(span.darkest + span.brightest):  # they mark pixels without a reading
        return _span_of(values[np.isfinite(values)], None)
    if span.darkest < 0 or span.brightest > span.white:
        overshoot = np.abs(values - values.clip(0, span.white)).mean(dtype=np.float64)
        span = span._replace(mean_overshoot=float(overshoot))
    if 1 < span.brightest < _NEARLY_BLACK:
        span = span._replace(has_fractions=bool((values != np.rint(values)).any()))
    return span


def _common_white(spans: Collection[_Span]) -> int:
    white = max(span.white for span in spans)
    if any(span.type_limit is not None for span in spans):
        return white
    darkest, brightest = min(s.darkest for s in spans), max(s.brightest for s in spans)
    reach = min(max(brightest, white / 255), white)
    is_dim = white == 255 and brightest < _NEARLY_BLACK and any(s.has_fractions for s in spans)
    if (
        max(-darkest, brightest - white) > _MOST_OVERSHOOT * reach
        or np.mean([span.mean_overshoot for span in spans]) > _MOST_MEAN_OVERSHOOT * reach
    ):
        raise InvalidElementError(
            f"its values run from {darkest:.3g} to {brightest:.3g}, but must lie in 0 to 255, or "
            "in 0.0 to 1.0; undo any normalisation, or scale them to one of those ranges"
        )
    if is_dim:
        raise InvalidElementError(
            f"its values run from {darkest:.3g} to {brightest:.3g}, which as levels from 0 to 255 "
            "is nearly black; if that is meant, round them, and otherwise scale them to 0.0 to 1.0"
        )
    return white
