"""Writes audio files, and videos in which a flash and a beep coincide."""

import importlib.util
import io
import shutil
import subprocess
from fractions import Fraction

import av
import numpy as np

import qwen_vl_safe as safe
from tests.support.corpus import Corpus
from tests.support.encoding import Pipe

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
# For each name: the muxer, the codec, the rate, the layout, and perhaps the bits a second.
FORMATS = {
    "s16.wav": ("wav", "pcm_s16le", 16000, "mono"),
    "u8.wav": ("wav", "pcm_u8", 8000, "stereo"),
    "s24.wav": ("wav", "pcm_s24le", 16000, "7.1"),
    "s64.wav": ("wav", "pcm_s64le", 8000, "mono"),
    "doubles.wav": ("wav", "pcm_f64le", 11025, "mono"),
    "alaw.wav": ("wav", "pcm_alaw", 8000, "mono"),
    "ima.wav": ("wav", "adpcm_ima_wav", 8000, "mono"),
    "ms.wav": ("wav", "adpcm_ms", 22050, "stereo"),
    "yamaha.wav": ("wav", "adpcm_yamaha", 16000, "mono"),
    "g722.wav": ("wav", "g722", 16000, "mono"),
    "g726.wav": ("wav", "g726", 8000, "mono"),
    "mp3.wav": ("wav", "libmp3lame", 22050, "mono"),
    "s16.w64": ("w64", "pcm_s16le", 16000, "stereo"),
    "ms.w64": ("w64", "adpcm_ms", 16000, "mono"),
    "s16.aiff": ("aiff", "pcm_s16be", 22050, "stereo"),
    "ima.aiff": ("aiff", "adpcm_ima_qt", 16000, "mono"),
    "mulaw.au": ("au", "pcm_mulaw", 8000, "mono"),
    "s16.caf": ("caf", "pcm_s16be", 16000, "mono"),
    "alac.caf": ("caf", "alac", 16000, "stereo"),
    "s16.voc": ("voc", "pcm_s16le", 16000, "mono"),
    "s16.flac": ("flac", "flac", 16000, "mono"),
    "stereo.wv": ("wv", "wavpack", 16000, "stereo"),
    "mono.tta": ("tta", "tta", 16000, "mono"),
    "128k.mp3": ("mp3", "libmp3lame", 44100, "stereo", 128_000),
    "32k.mp3": ("mp3", "libmp3lame", 48000, "stereo", 32_000),
    "8k.mp3": ("mp3", "libmp3lame", 24000, "stereo", 8_000),
    "phone.mp3": ("mp3", "libmp3lame", 8000, "mono", 8_000),
    "stereo.mp2": ("mp2", "mp2", 32000, "stereo", 128_000),
    "stereo.aac": ("adts", "aac", 44100, "stereo"),
    "stereo.ac3": ("ac3", "ac3", 48000, "stereo"),
    "stereo.eac3": ("eac3", "eac3", 32000, "stereo"),
    "native.ogg": ("ogg", "vorbis", 22050, "stereo"),
    "flac.ogg": ("ogg", "flac", 16000, "mono"),
    "voice.opus": ("ogg", "libopus", 48000, "mono", 12_000),
    "music.opus": ("ogg", "libopus", 48000, "stereo", 96_000),
    "voice.webm": ("webm", "libopus", 48000, "mono"),
    "flac.mka": ("matroska", "flac", 16000, "mono"),
    "aac.mka": ("matroska", "aac", 16000, "mono"),
    "wide.m4a": ("ipod", "aac", 16000, "7.1"),
    "alac.m4a": ("ipod", "alac", 16000, "mono"),
    "stereo.wma": ("asf", "wmav2", 22050, "stereo", 64_000),
    "mp2.mts": ("mpegts", "mp2", 32000, "mono", 64_000),
}
# What PyAV cannot write. For libsndfile: the format, the subtype and the byte order.
BY_LIBSNDFILE = {
    "big_endian.wav": ("WAV", "PCM_16", "BIG"),
    "gsm.wav": ("WAV", "GSM610", "FILE"),
    "s24.rf64": ("RF64", "PCM_24", "FILE"),
    "s16.sph": ("NIST", "PCM_16", "FILE"),
    "libvorbis.ogg": ("OGG", "VORBIS", "FILE"),
    "variable.mp3": ("MP3", "MPEG_LAYER_III", "FILE"),
}
BY_FFMPEGS_COMMAND = {"speex.ogg": "libspeex"}


def heard(source, start=None, end=None, **options):
    """The samples and the repairs."""
    part, repairs = {"audio": source, "audio_start": start, "audio_end": end}, []
    samples = safe.fetch_audio(part, options=safe.Options(**options), on_repair=repairs.append)
    return samples, repairs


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
        sound = _sound(out, codec, rate, layout, wave)
        packets += [each for each in sound if not (keeps and each.size) or keeps(_seconds(each))]
        out.mux(sorted(packets, key=_seconds))
    return str(path)


def encoded(
    muxer, codec, rate, layout, bit_rate=None, *, seconds=8, pipe=False, muxing=None, encoding=None
):
    """The bytes of a file of ``music``."""
    wave, file = music(seconds, rate, av.AudioLayout(layout).nb_channels), io.BytesIO()
    with av.open(Pipe(file) if pipe else file, "w", muxer, container_options=muxing) as out:
        out.mux(_sound(out, codec, rate, layout, wave, bit_rate, encoding))
    return file.getvalue()


def amr(*frame_counts, is_wide=False):
    """Speech and pauses in turn, in frames of 20 ms. Any bits are valid speech."""
    chance, data = np.random.default_rng(0), b"#!AMR-WB\n" if is_wide else b"#!AMR\n"
    speech, background = (b"\x14", b"\x4c") if is_wide else (b"\x3c", b"\x44")
    for turn, count in enumerate(frame_counts):
        for index in range(count):
            if turn % 2 == 0:
                data += speech + chance.bytes(32 if is_wide else 31)
            else:
                data += b"\x7c" if index % 8 else background + chance.bytes(5)
    return data


def by_libsndfile(kind, subtype, endian, *, seconds=8, rate=16000):
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, music(seconds, rate, 1)[0], rate, subtype, endian, kind)
    return file.getvalue()


def _sound(out, codec, rate, layout, wave, bit_rate=None, encoding=None):
    options = {"strict": "-2", **(encoding or {})}
    stream = out.add_stream(codec, rate=rate, layout=layout, options=options)
    if bit_rate:
        stream.bit_rate = bit_rate
    packets = []
    for at in range(0, wave.shape[1], 4800):
        block = np.ascontiguousarray(wave[:, at : at + 4800].T).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(block, format="flt", layout=layout)
        frame.sample_rate, frame.pts, frame.time_base = rate, at, Fraction(1, rate)
        packets += stream.encode(frame)
    return packets + stream.encode()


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


def recordings(folder):
    corpus = Corpus(folder)

    def add(name, kind, settings, picture_from=None):
        corpus.add(name, lambda path: write(path, *settings, picture_from=picture_from), kind=kind)

    for name, settings in FILES.items():
        add(name, "audio", settings)
    for name, settings in VIDEOS.items():
        add(name, "video", settings, picture_from=0)
    return corpus


def formats(folder, seconds=8):
    """A file in each format for which this machine has an encoder."""
    corpus = Corpus(folder)

    def add(name, encoder, *settings):
        corpus.add(name, lambda _: encoder(*settings, seconds=seconds), kind="audio")

    for name, settings in FORMATS.items():
        add(name, encoded, *settings)
    if importlib.util.find_spec("soundfile"):
        for name, settings in BY_LIBSNDFILE.items():
            add(name, by_libsndfile, *settings)
    if shutil.which("ffmpeg"):
        for name, codec in BY_FFMPEGS_COMMAND.items():
            add(name, _by_ffmpegs_command, codec)
    return corpus


def _by_ffmpegs_command(codec, *, seconds):
    wav = encoded(*FORMATS["s16.wav"], seconds=seconds)
    command = ["ffmpeg", "-v", "error", "-i", "-", "-c:a", codec, "-f", "ogg", "-"]
    return subprocess.run(command, input=wav, capture_output=True, check=True).stdout
