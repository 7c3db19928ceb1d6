"""Whole files that look damaged, damaged ones that look whole, and several files in one."""

import io
import math
import random
import struct

import av
import numpy as np
import pytest

import qwen_vl_safe as safe
from qwen_vl_safe import _audio_process
from qwen_vl_safe._audio.mixing import Mixdown
from tests.support.calls import forbid
from tests.support.footage import zeroed
from tests.support.sounds import FORMATS, amr, by_libsndfile, encoded, heard

pytest.importorskip("soxr")

RATE = 16000
ID3 = b"ID3\x04\0\0\0\0\x01\0" + bytes(128)


@pytest.fixture
def data(formats, name):
    if name not in formats.truth:
        pytest.skip("its encoder is not installed")
    return formats.bytes(name)


def assert_same(data, intact):
    np.testing.assert_array_equal(heard(data, max_damage=0)[0], heard(intact)[0])


def pitch(second):
    power = np.abs(np.fft.rfft(second)[:1000]) ** 2
    return np.average(np.arange(1000), weights=power)


@pytest.mark.parametrize("size", [0, 2_000_000_000, 999_999_999, 10**8, 0x7B98A000, 0x7FFFFFFF])
def test_a_wav_with_a_made_up_size_is_whole(formats, size):
    data = bytearray(formats.bytes("s16.wav"))
    at = data.index(b"data") + 4
    data[4:8], data[at : at + 4] = struct.pack("<I", size + 36), struct.pack("<I", size)
    assert_same(bytes(data), formats.bytes("s16.wav"))


@pytest.mark.parametrize("size", [3200, 1_234_568])
def test_so_is_one_whose_two_sizes_disagree(formats, size):
    data = formats.bytes("s16.wav")
    at = data.index(b"data") + 4
    assert_same(data[:at] + struct.pack("<I", size) + data[at + 4 :], data)


@pytest.mark.parametrize("name", ["s16.wav", "s16.aiff", "s16.w64", "mulaw.au", "s16.caf"])
def test_what_was_written_to_a_pipe_is_whole(data, name):
    assert_same(encoded(*FORMATS[name], seconds=12, pipe=True), data)


def test_an_rf64_file_from_a_pipe_is_whole(formats):
    piped = encoded(*FORMATS["s16.wav"], seconds=12, pipe=True, muxing={"rf64": "always"})
    assert_same(piped, formats.bytes("s16.wav"))


@pytest.mark.parametrize(
    "name", ["128k.mp3", "variable.mp3", "stereo.aac", "stereo.ac3", "native.ogg", "s16.wav"]
)
def test_bytes_after_the_end_are_no_damage(data, name):
    padding = bytes(4000 if name.endswith((".aac", ".ac3")) else 100_000)
    for tail in (random.Random(0).randbytes(60_000), padding, b"TAG" + bytes(125)):
        assert_same(data + tail, data)


def test_bytes_before_an_mp3_are_no_damage(formats):
    data = formats.bytes("128k.mp3")
    for head in (bytes(300), random.Random(0).randbytes(100_000)):
        assert_same(head + data, data)


def test_tags_between_frames_are_no_damage(formats):
    """Each segment of a live stream starts with one."""
    data = formats.bytes("stereo.aac")
    with av.open(io.BytesIO(data)) as container:
        at = [packet.pos for packet in container.demux()][100]
    assert_same(ID3 + data[:at] + ID3 + data[at:], data)


@pytest.mark.parametrize("is_wide", [False, True])
def test_pauses_in_amr_are_silence(is_wide):
    samples, _ = heard(amr(0, 25, 25, 400, 25, 25, is_wide=is_wide), max_damage=0)
    assert len(samples) == 10 * RATE
    is_loud = np.abs(samples).reshape(20, -1)[:, 1000:-1000].max(axis=1) > 1e-4
    assert np.flatnonzero(is_loud).tolist() == [1, 18]
    assert len(heard(2 * amr(25, 25, is_wide=is_wide), max_damage=0)[0]) == 2 * RATE


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"])
def test_a_big_endian_wav_is_the_same_sound(subtype):
    pytest.importorskip("soundfile")
    assert_same(by_libsndfile("WAV", subtype, "BIG"), by_libsndfile("WAV", subtype, "LITTLE"))


JOINABLE = [
    *(("wav", "pcm_s16le"), ("w64", "pcm_s16le"), ("aiff", "pcm_s16be"), ("au", "pcm_s16be")),
    *(("caf", "pcm_s16be"), ("flac", "flac"), ("ogg", "vorbis"), ("ogg", "flac")),
    *(("matroska", "flac"), ("ipod", "aac"), ("asf", "wmav2"), ("mp3", "libmp3lame")),
    *(("adts", "aac"), ("ac3", "ac3"), ("eac3", "eac3"), ("mp2", "mp2")),
    *(("wv", "wavpack"), ("tta", "tta")),
]


@pytest.mark.parametrize(("muxer", "codec"), JOINABLE)
def test_joined_files_give_all_their_sound(muxer, codec):
    rates = (48000, 32000, 32000, 44100)
    parts = [encoded(muxer, codec, rate, "stereo", 128_000, seconds=2) for rate in rates]
    samples, _ = heard(b"".join(parts), max_damage=0)
    apart = np.concatenate([heard(part)[0] for part in parts])
    assert len(samples) == pytest.approx(len(apart), abs=48)
    for first in (RATE // 2, 5 * RATE // 2, 13 * RATE // 2):
        second = slice(first, first + RATE)
        assert pitch(samples[second]) == pytest.approx(pitch(apart[second]), abs=2)


def test_joined_wavs_may_have_come_from_a_pipe_and_be_empty():
    part = encoded(*FORMATS["s16.wav"], seconds=1, pipe=True)
    header = part[: part.index(b"data") + 8]
    samples, _ = heard(header + part + part, max_damage=0)
    np.testing.assert_array_equal(samples, np.tile(heard(part)[0], 2))


def test_a_cut_file_leaves_a_gap_before_the_next(formats):
    data, other = formats.bytes("s16.wav"), formats.bytes("u8.wav")
    samples, (repair,) = heard(data[: len(data) // 2] + other)
    assert len(samples) == pytest.approx(24 * RATE, abs=0.15 * RATE)
    assert (repair.kind, repair.lost) == ("frames_replaced", pytest.approx(0.25, abs=0.01))


@pytest.mark.parametrize("name", ["s16.wav", "s16.flac", "native.ogg", "voice.webm"])
def test_a_download_that_started_again_gives_the_sound_once(data):
    assert_same(data[: len(data) // 3] + data, data)


def test_ac3_may_change_its_channels_but_not_their_number():
    parts = [encoded("ac3", "ac3", 48000, layout, seconds=2) for layout in ("3.0", "2.1")]
    samples, _ = heard(b"".join(parts), max_damage=0)
    assert len(samples) == pytest.approx(4 * RATE, abs=1024)
    assert samples[-RATE:].std() > 0.05


CUT = ["s24.rf64", "s16.w64", "ms.w64", "s16.caf", "mulaw.au", "s16.sph", "stereo.wma"]


@pytest.mark.parametrize("name", [*CUT, "big_endian.wav", "ima.wav", "stereo.wv", "mono.tta"])
def test_a_cut_is_reported_with_its_share(data):
    samples, (repair,) = heard(data[: len(data) * 6 // 10])
    assert repair.kind == "truncated" and 0.35 < repair.lost < 0.55
    assert repair.lost == pytest.approx(1 - len(samples) / (12 * RATE), abs=0.03)


UNFINISHED = ["voice.webm", "flac.mka", "aac.mka", "voice.opus", "native.ogg", "s16.flac"]
BARE = ["128k.mp3", "variable.mp3", "stereo.mp2", "stereo.aac", "stereo.ac3", "stereo.eac3"]


@pytest.mark.parametrize("name", [*UNFINISHED, *BARE, "stereo.wma", "mp2.mts", "mp3.wav"])
def test_the_zeros_of_an_unfinished_download_are_a_cut(data):
    unfinished = zeroed(data, len(data) // 5, len(data))
    samples, repairs = heard(unfinished, max_damage=0.99)
    assert repairs[-1].kind == "truncated"
    assert repairs[-1].lost == pytest.approx(1 - len(samples) / (12 * RATE), abs=0.04)
    with pytest.raises(safe.DecodeError, match="cut off"):
        heard(unfinished)


@pytest.mark.parametrize("name", BARE)
@pytest.mark.parametrize("written", [1, 2])
def test_so_are_those_that_start_inside_a_header(data, written):
    with av.open(io.BytesIO(data)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    _, (repair,) = heard(zeroed(data, starts[len(starts) // 2] + written, len(data)))
    assert (repair.kind, repair.lost) == ("truncated", pytest.approx(0.5, abs=0.05))


def test_so_are_those_of_a_live_recording():
    data = encoded(*FORMATS["voice.webm"], pipe=True)
    _, (repair,) = heard(zeroed(data, len(data) // 2, len(data)))
    assert (repair.kind, repair.lost) == ("truncated", pytest.approx(0.5, abs=0.05))


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [(name, 0.25, 0.65) for name in (*BARE, "mp3.wav", "s16.flac", "native.ogg", "flac.ogg")]
    + [(name, 0.04, 0.2) for name in (*BARE, "s16.flac", "voice.opus")],
)
def test_a_zeroed_stretch_is_silence_in_its_place(data, start, end):
    intact, _ = heard(data)
    samples, (repair,) = heard(zeroed(data, int(len(data) * start), int(len(data) * end)))
    assert len(samples) == pytest.approx(len(intact), abs=0.15 * RATE)
    assert repair.kind == "frames_replaced" and repair.lost > end - start - 0.05
    assert repair.lost == pytest.approx(np.mean(np.abs(samples) < 1e-6), abs=0.03)
    later = slice(10 * RATE, 11 * RATE)
    assert pitch(samples[later]) == pytest.approx(pitch(intact[later]), abs=6)  # 40 Hz is a second


def test_a_flipped_byte_in_a_lossless_file_is_not_noise(formats):
    for name in ("s16.flac", "mono.tta", "stereo.wv"):
        data = bytearray(formats.bytes(name))
        data[len(data) // 2] ^= 0x10
        (samples, (repair,)), (intact, _) = heard(bytes(data)), heard(formats.bytes(name))
        assert repair.kind == "frames_replaced" and not samples[samples != intact].any()


def hours_of_silence(muxer):
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 65535), np.int16), "s16", "mono")
    frame.sample_rate, file = 1000, io.BytesIO()
    with av.open(file, "w", muxer) as out:
        stream = out.add_stream("flac", rate=1000, layout="mono", options={"frame_size": "65535"})
        for frame.pts in range(0, 3 * 3600 * 1000, 65535):
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize("muxer", ["flac", "ogg", "matroska"])
def test_too_long_a_sound_is_refused_before_it_is_decoded(monkeypatch, muxer):
    data = hours_of_silence(muxer)
    assert len(heard(data, 60, 62, max_output_bytes=1 << 29)[0]) == 2 * RATE
    forbid(monkeypatch, Mixdown, "add")
    with pytest.raises(safe.LimitError, match="max_output_bytes"):
        heard(data, max_output_bytes=1 << 29)


def test_and_soon_if_its_header_does_not_tell(monkeypatch):
    data = bytearray(hours_of_silence("flac"))
    data[22:26] = bytes(4)
    positions, add = [], Mixdown.add

    def noting(mixdown, position, frame):
        positions.append(position)
        add(mixdown, position, frame)

    monkeypatch.setattr(Mixdown, "add", noting)
    with pytest.raises(safe.LimitError, match="max_output_bytes"):
        heard(bytes(data), max_output_bytes=1 << 29)
    assert 0 < max(positions) < 600 * 1000


@pytest.mark.parametrize("name", ["s16.wav", "s24.wav", "s16.aiff"])
@pytest.mark.parametrize("cut_bytes", [1000, 1001, 1002])
def test_a_cut_within_a_sample_costs_only_that_sample(formats, monkeypatch, name, cut_bytes):
    _, codec, rate, layout = FORMATS[name]
    monkeypatch.setattr(_audio_process, "SAMPLE_RATE", rate)
    sample_bytes = av.AudioLayout(layout).nb_channels * (3 if codec == "pcm_s24le" else 2)
    whole, _ = heard(formats.bytes(name))
    samples, _ = heard(formats.bytes(name)[:-cut_bytes])
    np.testing.assert_array_equal(samples, whole[: -math.ceil(cut_bytes / sample_bytes)])
