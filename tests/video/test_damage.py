"""Damaged videos give intact frames and a report; unreadable ones say what they are."""

import os

import av
import pytest
import torch

import qwen_vl_safe as safe
from tests.support.barcode import codes_of
from tests.support.calls import video


def packet_spans(path):
    with av.open(path) as container:
        return [(p.pos, p.pos + p.size) for p in container.demux(video=0) if p.size]


def overwritten(data, start, end, byte=b"\0"):
    return data[:start] + byte * (end - start) + data[end:]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("keys", [{}, {"nframes": 60}])
def test_damaged_clips_give_only_intact_frames(videos, keys, threads):
    original = video(videos("plain.mp4"), nframes=150).frames
    names = videos.named("damaged")
    assert len(names) == 12
    for name in names:
        loaded = video(videos(name), {"threads": threads}, **keys)
        assert torch.equal(loaded.frames, original[loaded.indices]), name
        assert loaded.indices == sorted(loaded.indices), name
        assert len(loaded.frames) == keys.get("nframes", len(loaded.frames)), name
        # This one is cut exactly between two frames, and promises no length.
        if name != "cut50_mpegts.ts":
            assert loaded.kinds[0] == ("frames_replaced" if "zeroed" in name else "truncated"), name
            with pytest.raises(safe.DecodeError, match="max_damage"):
                video(videos(name), {"max_damage": 0}, **keys)


@pytest.mark.parametrize(
    "name", ["cut50_faststart.mp4", "cut50_plain.mkv", "zero_tail_faststart.mp4"]
)
def test_share_lost_is_of_the_requested_range(videos, name):
    assert video(videos(name)).repairs[0].lost == pytest.approx(0.5, abs=0.02)
    assert not video(videos(name), {"max_damage": 0}, video_end=2).repairs
    with pytest.raises(safe.DecodeError, match="max_damage is 0.4"):
        video(videos(name), {"max_damage": 0.4})
    with pytest.raises(safe.DecodeError, match="cut off"):
        video(videos(name), video_start=4)


def test_a_bad_last_packet_costs_one_frame(videos):
    start, end = packet_spans(videos("no_bframes.mp4"))[-1]
    loaded = video(overwritten(videos.bytes("no_bframes.mp4"), start, end, b"\xff"))
    assert codes_of(loaded.frames)[-1] == loaded.indices[-1] == 148
    assert [(r.kind, round(r.lost * 150)) for r in loaded.repairs] == [("frames_replaced", 1)]


@pytest.mark.parametrize("packet", [0, 50])
def test_a_damaged_keyframe_costs_its_interval(videos, packet):
    start, end = packet_spans(videos("plain.mp4"))[packet]
    loaded = video(overwritten(videos.bytes("plain.mp4"), start, end), nframes=30)
    assert codes_of(loaded.frames) == loaded.indices
    assert not set(loaded.indices) & set(range(packet, packet + 25))
    assert loaded.repairs[0].lost == pytest.approx(25 / 150)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "plain.mp4",
        "open_gop.mkv",
        "open_gop_hevc.mp4",
        "open_gop_hevc.ts",
        "h264_bframes.avi",
        "mpeg4_bframes.avi",
        "h264.flv",
    ],
)
@pytest.mark.parametrize("length", [100, 3000])
def test_zeroed_stretches_anywhere(videos, name, length):
    data, original = videos.bytes(name), video(videos(name), nframes=150).frames
    for start in range(len(data) // 5, len(data) * 3 // 4, len(data) // 13):
        loaded = video(overwritten(data, start, start + length), nframes=24)
        codes = codes_of(loaded.frames)
        assert torch.equal(loaded.frames, original[codes]), start
        # A transport stream can lose a frame without trace, and the later ones then move up.
        assert all(
            0 <= c - i <= name.endswith(".ts") for c, i in zip(codes, loaded.indices, strict=True)
        )


@pytest.mark.parametrize(
    "name", ["h264_bframes.avi", "h264.flv", "vp9.webm", "open_gop_hevc.mkv", "open_gop.ts"]
)
def test_cuts_in_other_containers(videos, name):
    data, original = videos.bytes(name), video(videos(name), nframes=150).frames
    for end in range(len(data) // 2 + 1, len(data) * 9 // 10, len(data) // 11):
        loaded = video(data[:end])
        assert (
            torch.equal(loaded.frames, original[loaded.indices]) and "truncated" in loaded.kinds
        ), end


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("moov_missing.mp4", safe.DecodeError, "without its index"),
        ("empty.mp4", safe.DecodeError, "is empty"),
        ("lfs_pointer.mp4", safe.DecodeError, "Git LFS pointer"),
        ("html_error.mp4", safe.DecodeError, "HTML"),
        ("audio_only.mp4", safe.EmptyVideoError, "audio only"),
        ("audio_with_cover.mp4", safe.EmptyVideoError, "audio only, with cover art"),
        ("absent.mp4", safe.MediaNotFoundError, "no such file"),
    ],
)
def test_unreadable_files(videos, name, error, cause):
    with pytest.raises(error, match=f"{videos(name)}: .*{cause}") as raised:
        video(videos(name))
    assert "torchcodec" not in str(raised.value)  # no fallback was tried


def test_no_permission(tmp_path):
    (path := tmp_path / "locked.mp4").touch(0)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may read anything
    try:
        with pytest.raises(safe.DecodeError, match="no permission"):
            video(path)
    finally:
        os.seteuid(user)


def test_a_pipe_is_refused_rather_than_waited_on(tmp_path):
    os.mkfifo(path := tmp_path / "pipe.mp4")
    with pytest.raises(safe.DecodeError, match="not a regular file"):
        video(path)


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"max_source_pixels": 10_000}, {}),
        ({"max_output_bytes": 1_000_000}, {}),
        ({}, {"nframes": 10**12}),
    ],
)
def test_limits(videos, options, keys):
    with pytest.raises(safe.LimitError, match=next(iter(options), "max_output_bytes")):
        video(videos("plain.mp4"), options, **keys)


def test_deadline_in_process(videos):
    with pytest.raises(safe.MediaTimeoutError, match="timeout_s"):
        video(videos("plain.mkv"), {"timeout_s": 1e-6})
