"""Ranges and labels in variable-rate video."""

import numpy as np
import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._loader.open_video import open_for_sampling
from tests.support.barcode import codes_of
from tests.support.calls import video
from tests.support.encoding import encode

BY_INDEX = {"sample_by": "index"}


@pytest.fixture(scope="module", params=["screen.mp4", "screen.mkv"])
def screen(tmp_path_factory, request):
    """Frame 29 stays from about 1 s to 11 s."""
    ms = [33 * n if n < 30 else 11_000 + 33 * (n - 30) for n in range(60)]
    encode(path := tmp_path_factory.mktemp("screen") / request.param, range(60), ms=ms)
    return path


def test_a_range_by_index_starts_with_the_frame_on_screen(screen):
    assert set(codes_of(video(screen, BY_INDEX, video_start=3, video_end=8).frames)) == {29}
    loaded = video(screen, BY_INDEX, video_start=3, video_end=11.5)
    assert codes_of(loaded.frames) == loaded.indices
    assert (loaded.indices[0], loaded.indices[-1]) == (29, 45)
    assert video(screen, BY_INDEX, video_start=11, video_end=11.5).indices[0] == 30


def test_a_range_shorter_than_a_frame_at_a_constant_rate(videos):
    assert codes_of(video(videos("plain.mp4"), video_start=1.01, video_end=1.02).frames) == [25, 25]


@pytest.mark.parametrize("name", ["vfr.mp4", "vfr.mkv"])
@pytest.mark.parametrize("keys", [{}, {"video_start": 0.5, "video_end": 7}])
@pytest.mark.parametrize("options", [{}, {"sample_by": "time"}])
def test_sampling_by_time(videos, name, keys, options, caplog):
    loaded = video(videos(name), options, **keys)
    labels = np.array(loaded.indices) / loaded.metadata["fps"]
    on_screen = np.searchsorted(videos.truth[name]["times"], labels + 1e-6, "right") - 1
    assert codes_of(loaded.frames) == on_screen.tolist() and np.ptp(np.diff(loaded.indices)) <= 1
    assert labels[0] == pytest.approx(keys.get("video_start", 0), abs=0.1) and not caplog.records


def test_a_still_screen_is_sampled_as_long_as_it_lasts(screen):
    codes = codes_of(video(screen).frames)
    assert codes.count(29) > 0.75 * len(codes)


def test_an_open_video_by_time(screen):
    with safe.open_video(screen, options=safe.Options(sample_by="time")) as opened:
        assert opened.seconds == pytest.approx(np.arange(60) / opened.fps)
        frames = opened.read([20, 40])
    assert (codes_of(frames.data), frames.indices) == ([29, 29], [20, 40])


def test_a_constant_rate_is_sampled_alike_either_way(videos):
    by_index, by_time = (video(videos("plain.mkv"), {"sample_by": by}) for by in ("index", "time"))
    assert torch.equal(by_index.frames, by_time.frames) and by_index[1:] == by_time[1:]


def test_upstreams_frames_are_kept_where_their_times_are_about_true(tmp_path, screen):
    ms = [40 * n + 300 * (n > 30) for n in range(100)]
    encode(path := tmp_path / "stutter.mp4", range(100), ms=ms)
    for source, keys in [(path, {}), (screen, {"nframes": 2})]:
        loaded = video(source, **keys)
        assert codes_of(loaded.frames) == loaded.indices == video(source, BY_INDEX, **keys).indices
    assert not torch.equal(video(path).frames, video(path, {"sample_by": "time"}).frames)


def test_a_pair_keeps_the_times_of_its_frames(videos):
    first = video(videos("vfr.mp4"), video_start=2)
    again = video((first.frames, first.metadata))
    told = np.array(again.indices) / again.metadata["fps"]
    on_screen = np.searchsorted(videos.truth["vfr.mp4"]["times"], told + 1e-6, "right") - 1
    assert codes_of(again.frames) == on_screen.tolist()


def test_an_index_names_its_own_frame_unless_a_framework_samples(screen, monkeypatch, tmp_path):
    monkeypatch.setenv("QWEN_VL_SAFE_CACHE_DIR", str(tmp_path))
    with safe.open_video(screen) as opened:
        assert codes_of(opened.read([20, 40]).data) == [20, 40]
    with open_for_sampling(screen) as opened:
        frames = opened.read([20, 40])
    assert (codes_of(frames.data), frames.indices) == ([29, 29], [20, 40])


@pytest.mark.parametrize(("start", "end", "shown"), [(2.5, 4.5, {2}), (21, 23, {4})])
def test_a_range_shorter_than_the_mean_step_shows_its_own_frames(tmp_path, start, end, shown):
    encode(path := tmp_path / "screen.mkv", range(6), ms=[0, 30, 60, 20_000, 20_030, 40_000])
    loaded = video(path, video_start=start, video_end=end)
    assert set(codes_of(loaded.frames)) == shown
    assert all(abs(index / loaded.metadata["fps"] - start) < 7 for index in loaded.indices)


def test_each_slide_is_on_screen_at_the_time_that_the_model_is_told(tmp_path):
    seconds = [0, 7, 9, 30, 31, 50]
    encode(path := tmp_path / "slides.mkv", range(6), ms=[1000 * each for each in seconds])
    loaded = video(path)
    told = np.array(loaded.indices) / loaded.metadata["fps"]
    assert codes_of(loaded.frames) == (np.searchsorted(seconds, told + 1e-6, "right") - 1).tolist()


@pytest.mark.parametrize("name", ["lapse.mkv", "lapse.mp4"])
def test_a_slow_even_rate_keeps_every_frame(tmp_path, name):
    encode(tmp_path / name, range(6), ms=range(0, 30_000, 5000))
    assert codes_of(video(tmp_path / name).frames) == list(range(6))
