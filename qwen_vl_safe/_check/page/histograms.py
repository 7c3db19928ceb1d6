"""Lays a measure's counts out as bars."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from qwen_vl_safe._check.overview import quantiles
from qwen_vl_safe._datasets.findings import bucket

_BARS = 24
_WIDE = 20  # a ratio of the largest value to the least, past which the scale is logarithmic


class Bar(NamedTuple):
    height: float  # as a share of the tallest
    label: str


class Histogram(NamedTuple):
    title: str
    bars: list[Bar]
    ticks: list[str]  # at the left end, the middle and the right end
    is_logarithmic: bool
    quantiles: str


def histogram_of(title: str, counts: Counter[float]) -> Histogram:
    low, high = min(counts), max(counts)
    is_logarithmic = low > 0 and high / low > _WIDE
    if is_logarithmic:
        edges = np.geomspace(low, high, _BARS + 1)
    elif low < high:
        edges = np.linspace(low, high, _BARS + 1)
    else:
        edges = np.linspace(0, 2 * high or 1, _BARS + 1)
    sums, _ = np.histogram(list(counts), edges, weights=list(counts.values()))
    names = [f"{bucket(edge):,.10g}" for edge in edges]
    bars = [
        Bar(count / sums.max(), f"{names[number]} to {names[number + 1]}: {count:,.0f}")
        for number, count in enumerate(sums)
    ]
    return Histogram(title, bars, names[:: _BARS // 2], is_logarithmic, quantiles(counts))
