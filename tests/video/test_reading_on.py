"""An open video goes on from its last read, and gives just what it would by starting afresh."""

import logging
import multiprocessing
import random

import av
import psutil
import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._video.pyav.counting import FrameCounter
from qwen_vl_safe._video.pyav.decode import RunDecoder
from qwen_vl_safe._video.pyav.onward import Onward
from tests.support import footage, fuzz
from tests.support.barcode import codes_of
from tests.support.calls import python
from tests.support.leftovers import threads_beyond

IN_ORDER = [
    *("plain.mp4", "plain.mkv", "mpegts.ts", "no_bframes.mp4", "b_pyramid.mp4", "open_gop.mp4"),
    *("open_gop_hevc.mkv", "single_keyframe.mp4", "cut_edit_list.mp4", "vp9.webm", "mpeg2.mpg"),
]
AWKWARD = [
    *("intra_refresh.mp4", "open_gop_hevc.ts", "h264_bframes.avi", "mpeg4_bframes.avi", "vfr.mkv"),
    *("edit_list_trims_end.mp4", "starts_mid_gop.ts", "resolution_change.mkv", "frames_2.mp4"),
    *("rotate_90.mp4", "pts_restart.ts", "raw.h264", "duplicate_pts.mkv"),
]


def reads(count, chance, most=25):
    """Stretches of single frames, windows, strides and overlaps, with jumps between them."""
    position, made = chance.randrange(count), []
    while len(made) < most:
        length, step = chance.choice([1, 1, 2, 5, 14]), chance.choice([1, 1, 1, 2, 7])
        gap = chance.choice([0, 0, 0, -1, -3, 1, 4])
        for _ in range(chance.randint(1, 8)):
            made.append([(position + n * step) % count for n in range(length)])
            position += length * step + gap
        position = chance.choice([position, position, chance.randrange(count)])
    return made


def one_by_one(count, chance):
    return [[index] for index in range(48, 60)]


def history(source, seed, threads, plan):
    """All that a caller sees of one video: frames, their times, repairs and errors."""
    seen = []
    options = safe.Options(threads=threads, backends="pyav", max_damage=0.9)
    try:
        video = safe.open_video(source, options=options, on_repair=seen.append)
    except safe.MediaError as error:
        return [str(error)]
    with video:
        for indices in plan(video.num_frames, random.Random(seed)):
            try:
                frames = video.read(indices)
                seen.append((frames.indices, frames.seconds, hash(frames.data.numpy().tobytes())))
            except safe.MediaError as error:
                seen.append(str(error))
    return seen


def assert_as_afresh(source, seed, threads=1, plan=reads):
    going_on = history(source, seed, threads, plan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Onward, "expects", lambda *_: False)
        patch.setattr(FrameCounter, "reaches", lambda *_: False)
        assert going_on == history(source, seed, threads, plan), f"seed {seed}"


@pytest.fixture(autouse=True)
def _no_reuse(monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_REUSE_BYTES", "0")


def test_any_reads_of_any_video(videos):
    for seed, name in enumerate([*IN_ORDER, *AWKWARD, *videos.named("damaged")]):
        assert_as_afresh(videos(name), seed, threads=1 if seed % 4 else 3)


@pytest.mark.parametrize("codec", footage.ENCODERS)
def test_any_reads_of_damaged_footage(tmp_path, caplog, codec):
    caplog.set_level(logging.ERROR)
    footage.film(path := tmp_path / "whole.mp4", codec, gop=24)
    data, chance = path.read_bytes(), random.Random(0)
    assert_as_afresh(data, 0)
    for seed in range(12):
        at = chance.randrange(len(data) * 3 // 4)
        noisy = data[:at] + chance.randbytes(24) + data[at + 24 :]
        assert_as_afresh(noisy if seed % 2 else fuzz.mutate(data, chance), seed)


@pytest.mark.parametrize("codec", ["h264", "av1"])
def test_damage_that_shows_only_in_the_next_packet(tmp_path, codec):
    footage.film(path := tmp_path / "whole.mp4", codec, count=100, size=(168, 112), gop=24)
    data, chance = path.read_bytes(), random.Random(0)
    with av.open(str(path)) as container:
        spans = [(each.pos, each.size) for each in container.demux(video=0) if each.size]
    for start, size in spans[49:57]:  # opening inspects the packets at both ends
        for at in (start + size // 2, start + size - 4):
            noisy = data[:at] + chance.randbytes(12) + data[at + 12 :]
            assert_as_afresh(noisy, at, plan=one_by_one)


@pytest.mark.parametrize("bad", range(51, 55))
def test_damage_that_shows_only_when_a_later_frame_comes_out(videos, monkeypatch, bad):
    """Decoders seldom flag a frame, and each release flags others, so the flag is put in here."""
    check = RunDecoder._check

    def flagging(decoder, frame, number):
        if number == bad:
            decoder.outcome.corrupt.add(number)
        return check(decoder, frame, number)

    monkeypatch.setattr(RunDecoder, "_check", flagging)
    assert_as_afresh(videos("b_pyramid.mp4"), bad, plan=one_by_one)


@pytest.mark.slow
def test_any_reads_of_other_peoples_files(public_media):
    small = [each for each in public_media.glob("videos/*") if each.stat().st_size < 120_000]
    assert small
    for seed, path in enumerate(sorted(small)):
        assert_as_afresh(path, seed)


@pytest.mark.parametrize(
    ("length", "step", "threads"), [(1, 1, 1), (1, 3, 1), (8, 8, 1), (8, 8, 3)]
)
def test_no_packet_is_decoded_twice(videos, decoded, length, step, threads):
    for name in IN_ORDER:
        decoded.clear()
        codes = videos.truth[name]["codes"]
        with safe.open_video(videos(name), options=safe.Options(threads=threads)) as video:
            for first in range(0, len(codes) - length, step):
                frames = video.read(range(first, first + length))
                assert codes_of(frames.data) == codes[first : first + length]
        first_read = (
            0 if threads == 1 else 2 * length
        )  # which could use threads, and so starts anew
        assert len(decoded) <= 150 + first_read, name


@pytest.mark.parametrize("name", ["raw.h264", "pts_restart.ts", "h264_bframes.avi"])
def test_a_file_that_must_be_counted_is_decoded_once_more(videos, decoded, name):
    with safe.open_video(videos(name), options=safe.Options(threads=1)) as video:
        video.read([0])
        decoded.clear()
        assert [codes_of(video.read([n]).data)[0] for n in range(150)] == list(range(150))
    assert len(decoded) <= 151


def test_reads_that_keep_jumping_decode_nothing_ahead(videos, decoded):
    with safe.open_video(videos("plain.mp4"), options=safe.Options(threads=1)) as video:
        video.read([125])
        decoded.clear()
        for keyframe in (100, 25, 75, 0):
            video.read([keyframe])
    assert len(decoded) == 4


def test_a_read_that_fails_leaves_the_next_one_right(videos, monkeypatch):
    with safe.open_video(videos("b_pyramid.mp4"), options=safe.Options(threads=1)) as video:
        video.read([3])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(RunDecoder, "_check", interrupt)
            video.read(range(4, 20))
        assert [codes_of(video.read([n]).data) for n in (4, 20, 21)] == [[4], [20], [21]]


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("codec", ["h264", "av1"])
def test_parent_and_child_both_go_on_after_a_fork(tmp_path, codec):
    def read_the_rest():
        for index in range(20, 40):
            assert video.read([index]).data.equal(right[index : index + 1])
        video.close()

    footage.film(path := tmp_path / "clip.mp4", codec, count=40, gop=40)
    right = safe.fetch_frames(
        path, [n / 25 for n in range(40)], options=safe.Options(threads=1)
    ).data
    threads = psutil.Process().num_threads()
    video = safe.open_video(path, options=safe.Options(threads=3))
    for first in (0, 10):
        video.read(range(first, first + 10))
    assert not threads_beyond(threads)
    (
        child := multiprocessing.get_context("fork").Process(target=read_the_rest, daemon=True)
    ).start()
    read_the_rest()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.slow
def test_python_ends_quietly_with_a_video_left_open(videos):
    program = (
        "import sys, qwen_vl_safe as safe\n"
        "sys.video = video = safe.open_video(sys.argv[1])\n"
        "video.read([0]), video.read([1])"
    )
    done = python("-c", program, videos("plain.mp4"))
    assert (done.returncode, done.stderr) == (0, "")
