"""PQ and HLG to sRGB, by the curves of ITU-R BT.2100.

PyAV's wheels lack the ``zscale`` filter that FFmpeg's ``tonemap`` needs before it, and swscale's
own tone mapping, which only some of them have, takes seconds to set up for each video.
"""

from __future__ import annotations

import functools
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from qwen_vl_safe._request.orientation import Pixels

Transfer = Literal["PQ", "HLG"]
_Entry = TypeVar("_Entry", bound=np.generic)

_LEVELS = 1 << 16
_PAPER_WHITE_NITS = 203.0  # what HDR shows a white page as
_PQ_PEAK_NITS, _HLG_PEAK_NITS, _HLG_SYSTEM_GAMMA = 10_000.0, 1000.0, 1.2
_KNEE = 0.5  # of paper white; light up to here is kept, and all above shares the rest
_ROWS_AT_ONCE = 16
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def to_srgb(signal: NDArray[np.uint16], transfer: Transfer, wide_gamut: bool) -> Pixels:
    """``signal`` is height x width x RGB, over the full 16 bits.

    The work is done on planes, where NumPy is three times as fast as on interleaved channels.
    """
    planes = signal.transpose(2, 0, 1)
    out = np.empty(planes.shape, np.uint8)
    for top in range(0, len(signal), _ROWS_AT_ONCE):
        rows = slice(top, top + _ROWS_AT_ONCE)
        light = _look_up(_linear(transfer), planes[:, rows])
        if transfer == "HLG":  # its signal is the scene's light, which a display gives contrast
            luminance = np.einsum("c,chw->hw", _BT2020_LUMINANCE, light)
            light *= luminance ** (_HLG_SYSTEM_GAMMA - 1) * (_HLG_PEAK_NITS / _PAPER_WHITE_NITS)
        if wide_gamut:
            light = np.einsum("oc,chw->ohw", _BT2020_TO_BT709, light).clip(0)
        # All channels are scaled alike, so that a highlight keeps its hue.
        brightest = np.maximum(light.max(axis=0), _KNEE)
        excess = (brightest - _KNEE) / (1 - _KNEE)
        light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / brightest
        light *= _LEVELS - 1
        out[:, rows] = _look_up(_srgb(), light.astype(np.uint16))
    return out.transpose(1, 2, 0)


def _look_up(table: NDArray[_Entry], levels: NDArray[np.uint16]) -> NDArray[_Entry]:
    """No level lies outside a table. Of the ways to deal with one, "wrap" costs least."""
    return table.take(levels.astype(np.intp, order="C"), mode="wrap")


@functools.cache
def _linear(transfer: Transfer) -> NDArray[np.float32]:
    """The light for each signal level: in multiples of paper white for PQ, and 0 to 1 for HLG."""
    signal = np.linspace(0, 1, _LEVELS)
    if transfer == "PQ":
        power = signal ** (1 / 78.84375)
        share = ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610)
        light = share * _PQ_PEAK_NITS / _PAPER_WHITE_NITS
    else:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    return np.asarray(light, np.float32)


@functools.cache
def _srgb() -> NDArray[np.uint8]:
    light = np.linspace(0, 1, _LEVELS)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * signal), np.uint8)
