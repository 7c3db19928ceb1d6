"""Sound against upstream's, against the picture, and in damaged files."""

import base64
import io
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
import torch

import qwen_vl_safe as safe
from tests.support.server import reply
from tests.support.sounds import BEEPS_S, FILES, FPS, RATE, VIDEOS, beeps, onsets, write

pytest.importorskip("soxr")

ONE_STEP = 1 / 32768
SPOILT_BY_A_SEEK = 3000  # samples
RANGES = [(None, None), (0.37, 1.5), (3.21, None), (5.005, 7.777), (6.5, 60)]


def part_of(path, start=None, end=None, kind=None):
    kind = kind or ("audio" if Path(path).name.removeprefix("cut-") in FILES else "video")
    keys = {"type": kind, kind: str(path), f"{kind}_start": start, f"{kind}_end": end}
    return {key: value for key, value in keys.items() if value is not None}


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


def load(part, **options):
    repairs = []
    return safe.fetch_audio(
        part, options=safe.Options(**options), on_repair=repairs.append
    ), repairs


@pytest.fixture(scope="module")
def omni_upstream():
    if shutil.which("ffmpeg") is None:
        pytest.skip("upstream needs FFmpeg's command")
    return pytest.importorskip("qwen_omni_utils")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:PySoundFile failed", "ignore::FutureWarning")
@pytest.mark.parametrize("name", [*FILES, *VIDEOS])
def test_good_files_give_upstreams_samples(sounds, omni_upstream, name):
    for start, end in RANGES:
        part = part_of(sounds(name), start, end)
        (theirs,), (ours, repairs) = omni_upstream.process_audio_info(chat(part), True), load(part)
        assert (ours.shape, ours.dtype, repairs) == (theirs.shape, np.float32, []), (start, end)
        if name == "mono.mp3" and start:  # see the next test
            ours, theirs = ours[SPOILT_BY_A_SEEK:], theirs[SPOILT_BY_A_SEEK:]
        is_lossless = name.endswith((".wav", ".flac"))
        assert np.abs(ours - theirs).max() <= (0 if is_lossless else ONE_STEP), (start, end)


@pytest.mark.slow
def test_a_range_of_an_mp3_starts_as_upstreams_whole_file_has_it(sounds, omni_upstream):
    """After upstream's own seek, its decoder lacks the bits that earlier frames lend."""
    (whole,) = omni_upstream.process_audio_info(chat(part_of(sounds("mono.mp3"))), False)
    ours, _ = load(part_of(sounds("mono.mp3"), 3.21))
    np.testing.assert_allclose(ours, whole[int(3.21 * 16000) :], atol=ONE_STEP, rtol=0)


@pytest.mark.slow
def test_a_conversation_gives_upstreams_shapes(sounds, omni_upstream):
    array = np.linspace(-1, 1, 32000, dtype=np.float32)
    parts = [part_of(sounds("aac.mp4"), 1, 3), {"type": "text", "text": "And?"}]
    parts += [{"type": "audio", "audio": array, "audio_start": 0.5}, part_of(sounds("mono.wav"))]
    for with_videos in (True, False):
        theirs = omni_upstream.process_mm_info(chat(*parts), with_videos, True, True, 16)
        ours = safe.process_mm_info(chat(*parts), with_videos, True, True, 16)
        assert len(ours) == 4 and ours[1] is None and ours[3] == theirs[3]
        assert torch.equal(ours[2][0][0], theirs[2][0][0])
        for own, their in zip(ours[0], theirs[0], strict=True):
            np.testing.assert_allclose(own, their, atol=ONE_STEP, rtol=0)
    assert safe.process_mm_info(chat(parts[1]), True) == (None, None, None)


@pytest.mark.parametrize("name", FILES)
def test_a_range_is_that_stretch_of_the_whole(sounds, name):
    whole, _ = load(part_of(sounds(name)))
    stretch, _ = load(part_of(sounds(name), 5, 7))
    assert len(stretch) == 32000  # its edges are resampled without their neighbours
    np.testing.assert_allclose(stretch[400:-400], whole[80400:111600], atol=ONE_STEP, rtol=0)


def test_every_form_of_source_gives_the_same(sounds, server):
    data, expected = sounds.bytes("mono.wav"), load(part_of(sounds("mono.wav")))[0]
    text, integers = base64.b64encode(data).decode(), (expected * 32768).astype(np.int16)
    for part in [
        {"audio": data},
        {"audio": io.BytesIO(data)},
        {"audio": Path(sounds("mono.wav"))},
        {"audio": f"file://{sounds('mono.wav')}"},
        {"audio": f"data:audio/wav;base64,{text}"},
        {"audio": {"bytes": data, "path": "a.wav"}},
        {"audio_url": {"url": server.url("/a.wav", reply(body=data))}},
        {"type": "input_audio", "input_audio": {"data": text, "format": "wav"}},
        {"type": "audio", "path": sounds("mono.wav"), "video": None},
        {"audio": integers},
        {"audio": torch.from_numpy(expected)},
        {"audio": {"array": expected.astype(np.float64), "sampling_rate": 16000}},
    ]:
        samples, _ = load(part)
        assert samples.dtype == np.float32 and np.array_equal(samples, expected), list(part)
    slower, _ = load({"audio": {"array": expected, "sampling_rate": 8000}, "audio_end": 2})
    assert len(slower) == 32000


CONTAINERS = [
    *(("mp4", "aac"), ("mkv", "aac"), ("mkv", "libmp3lame"), ("mkv", "ac3")),
    *(("webm", "libopus"), ("webm", "vorbis"), ("ts", "aac"), ("ts", "mp2")),
]
TIMINGS = {
    "together": {},
    "late sound": {"keeps": lambda time: time > 2},
    "late picture": {"picture_from": 2},
    "a gap": {"keeps": lambda time: not 3.6 < time < 4.7},
    "small gaps": {"keeps": lambda time: not (2 < time % 4 < 2.06)},
}


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
def test_a_beep_stays_with_its_flash(tmp_path, suffix, codec, timing):
    settings = {"picture_from": 0} | TIMINGS[timing]
    path = write(tmp_path / f"a.{suffix}", codec, RATE, "stereo", beeps(8), **settings)
    with safe.open_video(path) as video:
        is_bright = video.read(range(video.num_frames)).data[:, 0, 0, 0].numpy() > 128
    flashes = np.flatnonzero(is_bright & ~np.roll(is_bright, 1)) / FPS
    assert len(flashes) == sum(time > settings["picture_from"] for time in BEEPS_S)
    heard = flashes[timing == "late sound" :]
    for start, end in [(None, None), (0.5, 3.5), (2.71, None), (4.4, 5.6)]:
        samples, repairs = load(part_of(path, start, end), sample_by="index")
        expected = heard[(heard > (start or 0)) & (heard < (end or 9))] - (start or 0)
        np.testing.assert_allclose(onsets(samples), expected, atol=0.02, rtol=0)
        if start is None:
            assert [each.kind for each in repairs] == ["frames_replaced"] * ("gap" in timing)


def test_a_range_on_a_players_clock_moves_sound_and_picture_alike(tmp_path):
    path = write(tmp_path / "a.mkv", "flac", RATE, "stereo", beeps(8), picture_from=2)
    assert onsets(load(part_of(path, 2.5, 4))[0]) == pytest.approx([0.5], abs=0.02)
    assert onsets(load(part_of(path, 2.6, 4), sample_by="index")[0]) == pytest.approx(
        [0.4], abs=0.02
    )


def test_a_gap_is_measured_and_held_to_max_damage(tmp_path):
    keeps = TIMINGS["a gap"]["keeps"]
    path = write(tmp_path / "a.mkv", "flac", RATE, "mono", picture_from=0, keeps=keeps)
    samples, (repair,) = load(part_of(path))
    assert len(samples) == pytest.approx(8 * 16000, abs=16)
    assert not samples[int(3.8 * 16000) : int(4.6 * 16000)].any()
    assert repair.lost == pytest.approx(1.1 / 8, abs=0.02) and repair.source == path
    assert load(part_of(path, 5, 7), max_damage=0)[1] == []
    for part, options in [(part_of(path), {"max_damage": 0.1}), (part_of(path, 3.9, 4.4), {})]:
        with pytest.raises(safe.DecodeError, match="max_damage"):
            load(part, **options)


def test_a_range_that_has_picture_and_no_sound_is_silence(tmp_path):
    def keeps(time):
        return 3 < time < 5

    path = write(tmp_path / "a.mkv", "flac", RATE, "mono", picture_from=0, keeps=keeps)
    for start, end, seconds in [(1, 2, 1), (6, 7.5, 1.5), (6, None, 2)]:
        samples, repairs = load(part_of(path, start, end))
        assert len(samples) == 16000 * seconds and not samples.any() and repairs == []


def test_joined_broadcasts_may_change_their_channels_and_rate(tmp_path):
    first = write(tmp_path / "a.ts", "mp2", 48000, "stereo", beeps(4), seconds=4, picture_from=0)
    second = write(
        tmp_path / "b.ts",
        "mp2",
        32000,
        "mono",
        beeps(4, 32000)[:1] * 1.4,
        seconds=4,
        picture_from=0,
    )
    samples, _ = load({"video": Path(first).read_bytes() + Path(second).read_bytes()})
    np.testing.assert_allclose(onsets(samples), [1, 3, 5, 7], atol=0.06)


@pytest.mark.parametrize(("suffix", "codec"), [("ts", "mp2"), ("mkv", "flac")])
@pytest.mark.parametrize("sound_s", [3.5, 4.6])
def test_joined_videos_keep_their_sound_in_step(tmp_path, suffix, codec, sound_s):
    path = tmp_path / f"a.{suffix}"
    write(path, codec, RATE, "stereo", beeps(sound_s), seconds=4, picture_from=0)
    samples, _ = load({"video": path.read_bytes() * 3}, max_damage=0)
    np.testing.assert_allclose(onsets(samples), [1, 3, 5, 7, 9, 11], atol=0.02)


def test_the_default_of_two_tracks_is_taken(sounds, tmp_path):
    if shutil.which("ffmpeg") is None:
        pytest.skip("it takes FFmpeg's command to make the file")
    inputs = ["-i", sounds("flac.mkv"), "-i", sounds("surround.flac"), "-map", "0", "-map", "1"]
    marks = ["-disposition:a:0", "default", "-disposition:a:1", "0", "-c", "copy"]
    subprocess.run(["ffmpeg", "-v", "error", *inputs, *marks, tmp_path / "two.mkv"], check=True)
    assert np.array_equal(
        load(part_of(tmp_path / "two.mkv"))[0], load(part_of(sounds("flac.mkv")))[0]
    )


@pytest.mark.parametrize("name", sorted({*FILES, *VIDEOS} - {"stereo.m4a", "surround.mp4"}))
def test_a_cut_file_is_truncated(sounds, tmp_path, name):
    data, whole = sounds.bytes(name), load(part_of(sounds(name)))[0]
    (path := tmp_path / f"cut-{name}").write_bytes(data[: len(data) * 6 // 10 + 1])
    samples, repairs = load(part_of(path))
    assert repairs[-1].kind == "truncated" and 0.4 < len(samples) / len(whole) < 0.7
    np.testing.assert_allclose(samples[:-2000], whole[: len(samples) - 2000], atol=ONE_STEP)
    if not name.endswith((".ogg", ".opus", ".ts")):  # these do not say how long they were
        assert repairs[-1].lost == pytest.approx(1 - len(samples) / len(whole), abs=0.02)
    assert load(part_of(path, 1, 2), max_damage=0)[1] == []
    with pytest.raises(safe.DecodeError, match="cut off"):
        load(part_of(path), max_damage=0)
    with pytest.raises(safe.MediaError):
        load(part_of(path, 7, 8))


def test_a_file_that_was_written_to_a_pipe_or_has_a_tag_is_whole(sounds):
    piped = bytearray(sounds.bytes("stereo.wav"))
    at = piped.index(b"data") + 4
    piped[4:8] = piped[at : at + 4] = b"\xff" * 4
    tag = b"TAG" + bytes(125)
    for name, data in [("stereo.wav", piped), ("stereo.mp3", sounds.bytes("stereo.mp3") + tag)]:
        samples, repairs = load({"audio": bytes(data)})
        assert repairs == [] and np.array_equal(samples, load(part_of(sounds(name)))[0])


def test_what_has_no_sound_is_a_typed_error_or_silence(sounds, videos, jpeg):
    with wave.open(no_samples := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
    silent, talk = videos("plain.mp4"), sounds("mono.wav")
    for part, error, seconds in [
        ({"video": silent}, safe.EmptyVideoError, 6),
        ({"video": silent, "video_start": 1, "video_end": 3.5}, safe.EmptyVideoError, 2.5),
        ({"video": [jpeg()] * 4}, safe.EmptyVideoError, 2),
        ({"video": sounds("aac.mp4"), "video_start": 9}, safe.EmptyVideoError, 1),
        ({"audio": talk, "audio_start": 9, "audio_end": 12}, safe.EmptyVideoError, 3),
        ({"audio": talk, "audio_start": 2, "audio_end": 2}, safe.EmptyVideoError, 1),
        ({"audio": np.zeros(0)}, safe.EmptyVideoError, 1),
        ({"audio": "absent.wav", "audio_end": 0.25}, safe.MediaNotFoundError, 0.25),
        ({"audio": jpeg()}, safe.DecodeError, 1),
        ({"audio": b"Some words. " * 50}, safe.DecodeError, 1),
        ({"audio": no_samples.getvalue()}, safe.DecodeError, 1),
        ({"audio": sounds.bytes("stereo.m4a")[:9000]}, safe.DecodeError, 1),
        ({"audio": np.zeros((2, 99))}, safe.InvalidElementError, 1),
        ({"audio": np.full(99, np.nan)}, safe.InvalidElementError, 1),
        ({"audio": talk, "audio_start": "soon"}, safe.InvalidElementError, 1),
        ({"type": "audio"}, safe.InvalidElementError, 1),
    ]:
        with pytest.raises(error):
            load(part)
        samples, (repair,) = load(part, on_unreadable="placeholder")
        assert (len(samples), samples.any(), repair.kind) == (16000 * seconds, False, "placeholder")
    with pytest.raises(safe.LimitError, match="max_output_bytes"):
        load({"audio": talk}, max_output_bytes=100_000)


def test_without_the_extra_the_error_says_what_to_install(sounds, monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(safe.BackendUnavailableError, match=r"qwen-vl-safe\[audio\]"):
        load(part_of(sounds("mono.wav")), on_unreadable="placeholder")
