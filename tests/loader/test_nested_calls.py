"""A framework's wrapper calls us while one of our own calls is under way."""

import functools
import io
from pathlib import Path

import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe import vision_process as vp
from qwen_vl_safe._loader.patched import PassThroughReader
from qwen_vl_safe._video import files
from tests.support.calls import chat, forbid, video
from tests.support.server import stall


def wrap_fetch_image(monkeypatch, **options):
    def wrapper(ele, image_patch_size):
        return safe.fetch_image(ele, image_patch_size, options=safe.Options(**options))

    monkeypatch.setattr(vp, "fetch_image", wrapper)


def test_a_wrappers_placeholder(monkeypatch):
    wrap_fetch_image(monkeypatch, on_unreadable="placeholder")
    repairs = []
    images, _ = safe.process_vision_info(chat({"image": "absent.jpg"}), on_repair=repairs.append)
    assert images[0].getpixel((0, 0)) == (128, 128, 128)
    assert [(repair.kind, repair.source) for repair in repairs] == [("placeholder", "absent.jpg")]


def test_the_outer_placeholder_covers_a_wrapper_that_raises(monkeypatch):
    wrap_fetch_image(monkeypatch)
    options = safe.Options(on_unreadable="placeholder")
    assert len(safe.process_vision_info(chat({"image": "absent.jpg"}), options=options)[0]) == 1


@pytest.mark.parametrize(("outer", "inner"), [(300, 0.25), (0.25, 300)])
def test_the_earlier_deadline_holds(monkeypatch, server, outer, inner):
    wrap_fetch_image(monkeypatch, timeout_s=inner)
    with pytest.raises(safe.MediaTimeoutError, match=r"0\.25 s"):
        safe.process_vision_info(
            chat({"image": server.url("/a", stall)}), options=safe.Options(timeout_s=outer)
        )


def test_a_wrappers_options_reach_the_calls_below_it(monkeypatch, videos):
    strict = safe.Options(max_damage=0)
    monkeypatch.setattr(
        vp, "fetch_video", lambda *a, **k: safe.fetch_video(*a, **k, options=strict)
    )
    wrap_readers(monkeypatch, lambda ele: vp._read_video_decord(ele))
    with pytest.raises(safe.DecodeError, match="max_damage is 0"):
        safe.process_vision_info(chat({"video": videos("cut90_plain.mkv")}))


def wrap_readers(monkeypatch, wrapper):
    for name in list(vp.VIDEO_READER_BACKENDS):
        monkeypatch.setitem(vp.VIDEO_READER_BACKENDS, name, wrapper)


def test_frames_that_a_wrapper_only_hands_on_are_never_held_at_source_size(monkeypatch, videos):
    def swap_source(ele):
        ele["video"] = io.BytesIO(Path(ele["video"]).read_bytes())
        return vp._read_video_torchcodec(ele)

    expected = video(path := videos("zeroed_plain.mkv"))
    wrap_readers(monkeypatch, PassThroughReader(swap_source))
    forbid(monkeypatch, files, "load_at_source_size")
    loaded = video(path)
    assert torch.equal(loaded.frames, expected.frames) and loaded[1:] == expected[1:]


def test_a_wrapper_that_edits_the_frames_gets_them_at_source_size(monkeypatch, videos):
    def darken(frames, *rest):
        assert frames.shape[2:] == (120, 160)
        return frames * 0, *rest

    wrap_readers(monkeypatch, lambda ele: darken(*vp._read_video_torchcodec(ele)))
    assert not video(videos("plain.mp4")).frames.any()


def test_a_cached_reader_gives_each_call_its_own_size(monkeypatch, videos):
    @functools.lru_cache
    def read(path):
        return vp._read_video_torchcodec({"video": path})

    path, sizes = videos("plain.mp4"), [(56, 84), (112, 140)]
    expected = [video(path, resized_height=h, resized_width=w).frames for h, w in sizes]
    wrap_readers(monkeypatch, lambda ele: read(ele["video"]))
    for (height, width), frames in zip(sizes, expected, strict=True):
        assert torch.equal(video(path, resized_height=height, resized_width=width).frames, frames)
    assert read.cache_info().hits == 1
