"""Frames as a player shows them: HDR in sRGB, alpha on white, and square pixels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from PIL import Image

from qwen_vl_safe._images.colour import to_rgb
from qwen_vl_safe._images.hdr import Transfer, to_srgb
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Pixels
from qwen_vl_safe._video.backends.pyav.converter import Converter, through_filter

# FFmpeg's numbers for transfer functions and primaries.
_HDR_TRANSFERS: dict[int, Transfer] = {16: "PQ", 18: "HLG"}
_BT709_PRIMARIES = 1
# FFmpeg's own decoders for these pass over the alpha that Matroska keeps beside each packet.
_DECODERS_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_MOST_STRETCH = 4  # a pixel shape beyond this is a broken header


@dataclass(frozen=True)
class Look:
    """What a stream's header says of how it is meant to be shown."""

    transfer: Transfer | None = None
    wide_gamut: bool = False
    pixel_aspect: Fraction = Fraction(1)
    has_alpha: bool = False
    alpha_decoder: str | None = None

    def size(self, stored: Size) -> Size:
        if self.pixel_aspect == 1:
            return stored
        return Size(stored.height, max(1, round(stored.width * self.pixel_aspect)))

    def differences(self) -> list[str]:
        found = {
            "HDR": self.transfer,
            "non-square pixels": self.pixel_aspect != 1,
            "alpha": self.has_alpha,
        }
        return [name for name, applies in found.items() if applies]


def look_of(video: av.VideoStream) -> Look:
    decoder, ratio = video.codec_context, video.sample_aspect_ratio
    aspect = Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)
    tags = {name.lower(): value for name, value in video.metadata.items()}
    alpha_decoder = _DECODERS_WITH_ALPHA.get(decoder.codec.canonical_name)
    if tags.get("alpha_mode") != "1" or alpha_decoder not in av.codecs_available:
        alpha_decoder = None
    return Look(
        transfer=_HDR_TRANSFERS.get(decoder.color_trc),
        wide_gamut=decoder.color_primaries != _BT709_PRIMARIES,
        pixel_aspect=aspect if 1 / _MOST_STRETCH <= aspect <= _MOST_STRETCH else Fraction(1),
        has_alpha=alpha_decoder is not None or _has_alpha(decoder.format),
        alpha_decoder=alpha_decoder,
    )


def _has_alpha(pixel_format: av.VideoFormat | None) -> bool:
    return pixel_format is not None and any(part.is_alpha for part in pixel_format.components)


class DisplayedConverter(Converter):
    """Pixels stay as wide as they are stored. The resize that follows makes them square."""

    def __init__(self, look: Look, chroma_location: Callable[[], str]) -> None:
        super().__init__(chroma_location)
        self._look = look

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        if self._look.transfer is not None:
            signal: Any = through_filter(frame, "left", "rgb48le").to_ndarray()
            rgb = to_srgb(signal, self._look.transfer, self._look.wide_gamut)
        elif _has_alpha(frame.format) or frame.format.has_palette:
            with_alpha = through_filter(frame, "left", "rgba").to_ndarray()
            rgb = np.asarray(to_rgb(Image.fromarray(with_alpha)))
        else:
            return super().pixels(frame)
        return self.observe(frame).apply(rgb)
