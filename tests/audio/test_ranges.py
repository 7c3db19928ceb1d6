"""Any range of any format holds the samples that the whole file has there."""

import io

import av
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from qwen_vl_safe import Options, _audio_process, fetch_audio
from qwen_vl_safe._audio import skimming
from qwen_vl_safe._audio.conforming import Conformer
from qwen_vl_safe._audio.decoding import Decoder
from tests.support import sounds
from tests.support.footage import zeroed
from tests.support.sounds import amr, encoded, heard

pytest.importorskip("soxr")

NAMES = [*sounds.FORMATS, *sounds.BY_LIBSNDFILE, *sounds.BY_FFMPEGS_COMMAND]


def check_ranges(data, monkeypatch):
    """At the file's own rate, since a range's edges are resampled without their neighbours."""
    with av.open(io.BytesIO(data)) as container:
        rate = container.streams.audio[0].codec_context.sample_rate
    monkeypatch.setattr(_audio_process, "SAMPLE_RATE", rate)
    whole, repairs = heard(data)

    @settings(max_examples=6)
    @given(st.floats(0, 0.99), st.floats(0.01, 3) | st.none())
    @example(0.8, 1.0)
    def check(share, length_s):
        start_s = share * len(whole) / rate
        end_s = None if length_s is None else start_s + length_s
        expected = whole[int(rate * start_s) :]
        if end_s is not None:
            expected = expected[: int(rate * (end_s - start_s))]
        assume(expected.any())  # a range that is all lost is refused
        samples, _ = heard(data, start_s, end_s, max_damage=1)
        if repairs:  # a seek may find a frame more at the edge of the damage
            samples = np.where(expected == 0, expected, samples)
        np.testing.assert_array_equal(samples, expected)

    check()


@pytest.mark.parametrize("name", NAMES)
def test_a_range_is_that_slice_of_the_whole(formats, monkeypatch, name):
    if name not in formats.truth:
        pytest.skip("its encoder is not installed")
    check_ranges(formats.bytes(name), monkeypatch)


def test_so_is_one_with_pauses(monkeypatch):
    check_ranges(amr(100, 200, 150, 50, 100), monkeypatch)


@pytest.mark.parametrize("name", ["s16.wav", "s16.flac", "128k.mp3", "native.ogg", "stereo.aac"])
def test_so_is_one_in_a_joined_or_damaged_file(formats, monkeypatch, name):
    data = formats.bytes(name)
    check_ranges(encoded(*sounds.FORMATS[name], seconds=7) + data, monkeypatch)
    check_ranges(zeroed(data, len(data) // 4, len(data) // 3), monkeypatch)


@pytest.mark.parametrize("muxer", ["flac", "ogg"])
@pytest.mark.parametrize("seconds", [(1, 4), (3, 3), (4, 1)])
def test_a_join_is_found_in_a_file_that_is_too_large_to_search(muxer, seconds):
    same_serial = {"fflags": "bitexact"}
    parts = [encoded(muxer, "flac", 48000, "5.1", seconds=s, muxing=same_serial) for s in seconds]
    assert sum(map(len, parts)) > 2_000_000
    expected = np.concatenate([heard(part)[0] for part in parts])[int(2.5 * 16000) :]
    samples, _ = heard(b"".join(parts), 2.5, max_damage=0)
    is_near = np.abs(samples - expected) < 1e-3
    assert is_near.mean() > 0.99  # the edges of each are resampled without their neighbours


@pytest.mark.parametrize("byte_rate", [100, 500_000])
@pytest.mark.parametrize("name", ["s16.wav", "ima.wav"])
def test_a_wrong_byte_rate_does_not_move_a_range(formats, monkeypatch, name, byte_rate):
    data = formats.bytes(name)
    check_ranges(data[:28] + byte_rate.to_bytes(4, "little") + data[32:], monkeypatch)


@pytest.mark.parametrize("name", ["s16.wav", "s16.flac", "128k.mp3", "native.ogg", "music.opus"])
def test_common_formats_are_not_decoded_up_to_the_range(formats, monkeypatch, name):
    seconds, frames = [], Decoder.frames

    def counting(decoder):
        for frame, *times in frames(decoder):
            seconds.append(frame.samples / frame.sample_rate)
            yield frame, *times

    monkeypatch.setattr(Decoder, "frames", counting)
    heard(formats.bytes(name), 9, 9.5)
    assert 0.5 <= sum(seconds) < 6


SKIMMED = {
    "aac.mp4": ("mp4", "aac", 16000, "mono", 12_000),
    "opus.webm": ("webm", "libopus", 48000, "stereo", 96_000),
    "opus.mp4": ("mp4", "libopus", 48000, "mono", 96_000),
    "ima.wav": sounds.FORMATS["ima.wav"],
    "ms.wav": sounds.FORMATS["ms.wav"],
}


def skimmable(name, seconds):
    return encoded(*SKIMMED[name], seconds=seconds, encoding={"aac_pns": "0"})


@pytest.fixture
def decoded_s(monkeypatch):
    """The lengths of the frames that were placed, but for the silence that stands for a group."""
    seconds, convert = [], Conformer.convert

    def counting(conformer, frame):
        if frame.to_ndarray().any():
            seconds.append(frame.samples / frame.sample_rate)
        return convert(conformer, frame)

    monkeypatch.setattr(Conformer, "convert", counting)
    return seconds


def check_late_range(part, monkeypatch, decoded_s):
    """Gives the seconds that were decoded for it."""

    def load():
        repairs, options = [], Options(reuse_bytes=0, max_damage=1)
        return fetch_audio(part, options=options, on_repair=repairs.append), repairs

    samples, repairs = load()
    spent_s = sum(decoded_s)
    monkeypatch.setattr(skimming, "RUN_UP_S", {})
    expected, expected_repairs = load()
    np.testing.assert_array_equal(samples, expected)
    assert repairs == expected_repairs
    return spent_s


@pytest.mark.parametrize("name", SKIMMED)
def test_a_late_range_is_reached_without_decoding_most_packets(monkeypatch, decoded_s, name):
    if name == "aac.mp4" and ("mov", "aac") not in skimming.RUN_UP_S:
        pytest.skip("this PyAV would not show a change of format")
    part = {"audio": skimmable(name, 60), "audio_start": 57.3, "audio_end": 58}
    assert check_late_range(part, monkeypatch, decoded_s) < 30


@pytest.mark.parametrize("picture_from", [0, 0.4])
def test_so_is_one_of_a_video_whose_sound_has_a_gap(tmp_path, monkeypatch, decoded_s, picture_from):
    video = sounds.write(
        tmp_path / "gap.webm",
        *sounds.VIDEOS["opus.webm"],
        seconds=30,
        picture_from=picture_from,
        keeps=lambda time_s: not 11 < time_s < 11.5,
    )
    part = {"video": video, "video_start": 27, "video_end": 28}
    assert check_late_range(part, monkeypatch, decoded_s) < 15


def test_speech_in_opus_is_decoded_from_the_start(monkeypatch, decoded_s):
    data = encoded("webm", "libopus", 48000, "mono", 12_000, seconds=30)
    part = {"audio": data, "audio_start": 28, "audio_end": 29}
    assert check_late_range(part, monkeypatch, decoded_s) > 28


def test_so_is_aac_with_generated_noise_in_the_range(monkeypatch, decoded_s):
    monkeypatch.setattr(skimming, "_EARLY_TRIAL", 0)
    data = encoded("mp4", "aac", 44100, "mono", 32_000, seconds=30)
    part = {"audio": data, "audio_start": 28, "audio_end": 28.5}
    assert check_late_range(part, monkeypatch, decoded_s) > 28


@pytest.mark.parametrize("change", ["channels", "length"])
def test_so_is_sound_whose_format_changes_before_the_range(monkeypatch, decoded_s, change):
    data = bytearray(skimmable("aac.mp4" if change == "channels" else "opus.mp4", 40))
    with av.open(io.BytesIO(data)) as container:
        position = [packet.pos for packet in container.demux(audio=0)][150]
    data[position] ^= 1 << 5 if change == "channels" else 1 << 3
    part = {"audio": bytes(data), "audio_start": 38, "audio_end": 38.5}
    assert check_late_range(part, monkeypatch, decoded_s) > 35


@pytest.mark.parametrize("lost", [(0.3, 0.35), (0.5, 0.75), (0.93, 0.97)])
@pytest.mark.parametrize("name", ["aac.mp4", "opus.webm"])
def test_damage_before_a_late_range_counts_as_in_the_whole(monkeypatch, decoded_s, name, lost):
    data = skimmable(name, 40)
    sound_bytes = data.rfind(b"moov") if name.endswith("mp4") else len(data)
    data = zeroed(data, *(int(share * sound_bytes) for share in lost))
    check_late_range({"audio": data, "audio_start": 36, "audio_end": 38}, monkeypatch, decoded_s)
