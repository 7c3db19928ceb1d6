"""Writes audio files, and videos in which a flash and a beep coincide."""

from fractions import Fraction

import av
import numpy as np

FPS, RATE = 25, 48000
BEEPS_S = (1, 3, 5, 7)
# For each name: the codec, the rate and the layout.
FILES = {
    "mono.wav": ("pcm_s16le", 16000, "mono"),
    "stereo.wav": ("pcm_s16le", 44100, "stereo"),
    "surround.wav": ("pcm_s24le", 48000, "5.1"),
    "floats.wav": ("pcm_f32le", 22050, "stereo"),
    "telephone.wav": ("pcm_mulaw", 8000, "mono"),
    "stereo.flac": ("flac", 44100, "stereo"),
    "surround.flac": ("flac", 48000, "5.1"),
    "stereo.mp3": ("libmp3lame", 44100, "stereo"),
    "mono.mp3": ("libmp3lame", 16000, "mono"),
    "vorbis.ogg": ("vorbis", 44100, "stereo"),
    "stereo.opus": ("libopus", 48000, "stereo"),
    "stereo.m4a": ("aac", 44100, "stereo"),
}
VIDEOS = {
    "aac.mp4": ("aac", 44100, "stereo"),
    "surround.mp4": ("aac", 48000, "5.1"),
    "ac3.ts": ("ac3", 48000, "5.1(side)"),
    "flac.mkv": ("flac", 44100, "mono"),
    "opus.webm": ("libopus", 48000, "stereo"),
    "mp2.ts": ("mp2", 48000, "stereo"),
}


def music(seconds, rate, channels):
    """Each channel has a rising tone of its own, so no two moments are alike."""
    time = np.arange(int(seconds * rate)) / rate
    tones = [np.sin(2 * np.pi * (200 + 70 * n + 20 * (time % 50)) * time) for n in range(channels)]
    noise = np.random.default_rng(0).standard_normal((channels, len(time)), np.float32)
    return (0.3 * np.array(tones) + 0.02 * noise).astype(np.float32)


def beeps(seconds, rate=RATE):
    time = np.arange(int(seconds * rate)) / rate
    is_on = np.isin(np.floor(time), BEEPS_S) & (time % 1 < 0.2)
    return (0.5 * is_on * np.sin(2 * np.pi * 1000 * time)).astype(np.float32)[None].repeat(2, 0)


def onsets(samples, rate=16000):
    loud = np.flatnonzero(np.abs(samples) > 0.25)
    return loud[np.diff(loud, prepend=-rate) > rate // 10] / rate


def write(path, codec, rate, layout, wave=None, *, seconds=8, picture_from=None, keeps=None):
    """``picture_from`` adds a picture, which flashes at BEEPS_S.

    ``keeps`` takes a packet's time, and says whether to store it.
    """
    wave = music(seconds, rate, av.AudioLayout(layout).nb_channels) if wave is None else wave
    index_first = {"movflags": "faststart"} if str(path).endswith("aac.mp4") else {}
    with av.open(str(path), "w", options=index_first) as out:
        packets = [] if picture_from is None else _picture(out, picture_from, seconds)
        stream = out.add_stream(codec, rate=rate, layout=layout, options={"strict": "-2"})
        sound = []
        for at in range(0, wave.shape[1], 4800):
            block = np.ascontiguousarray(wave[:, at : at + 4800].T).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(block, format="flt", layout=layout)
            frame.sample_rate, frame.pts, frame.time_base = rate, at, Fraction(1, rate)
            sound += stream.encode(frame)
        sound += stream.encode()
        packets += [each for each in sound if not (keeps and each.size) or keeps(_seconds(each))]
        out.mux(sorted(packets, key=_seconds))
    return str(path)


def _seconds(packet):
    return float(packet.dts * packet.time_base) if packet.size else np.inf


def _picture(out, from_s, to_s):
    is_webm = out.format.name == "webm"
    options = {"deadline": "realtime"} if is_webm else {"preset": "veryfast"}
    stream = out.add_stream("libvpx" if is_webm else "libx264", rate=FPS, options=options)
    stream.width, stream.height, stream.thread_count, packets = 64, 64, 1, []
    for index in range(round(from_s * FPS), round(to_s * FPS)):
        is_flash = index // FPS in BEEPS_S and index % FPS < FPS // 5
        frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), 255 * is_flash, np.uint8))
        frame.pts, frame.time_base = index, Fraction(1, FPS)
        packets += stream.encode(frame)
    return packets + stream.encode()


def make(folder):
    for name, settings in FILES.items():
        write(folder / name, *settings)
    for name, settings in VIDEOS.items():
        write(folder / name, *settings, picture_from=0)
    return {name: {"kind": "audio" if name in FILES else "video"} for name in FILES | VIDEOS}
