"""The pauses in AMR. Phones send empty frames while no one speaks, and FFmpeg calls them errors."""

from __future__ import annotations

import av

from qwen_vl_safe._audio.losses import silence_like

_FRAMES_A_SECOND = 50
# The bytes of each type of frame that holds speech.
CODECS = {
    "amr_nb": (13, 14, 16, 18, 20, 21, 27, 32),
    "amr_wb": (18, 24, 33, 37, 41, 47, 51, 59, 61),
}
_NO_DATA, _BACKGROUND_BYTES = 15, 6  # the type after those of speech describes the background


def decode(codec: av.AudioCodecContext, packet: av.Packet[av.AudioStream]) -> list[av.AudioFrame]:
    """Decodes the speech in a packet, which may hold several frames. A pause becomes silence."""
    speech_bytes = CODECS[codec.codec.canonical_name]
    data, at, frames = bytes(packet), 0, []
    while at < len(data):
        kind = data[at] >> 3 & 0x0F
        if kind in (_NO_DATA, len(speech_bytes)):
            frames.append(silence_like(codec, codec.sample_rate // _FRAMES_A_SECOND))
            at += 1 if kind == _NO_DATA else _BACKGROUND_BYTES
        else:
            size = speech_bytes[kind] if kind < len(speech_bytes) else 1
            size *= codec.layout.nb_channels
            frames += codec.decode(av.Packet(data[at : at + size]))
            at += size
    if frames:
        frames[0].pts = packet.pts
    return frames
