import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._runtime import processes
from qwen_vl_safe._video.pyav import index as reuse
from qwen_vl_safe._video.pyav import reader
from tests.support.barcode import codes_of
from tests.support.calls import forbid
from tests.support.libraries import backend_works


@pytest.mark.parametrize(
    "name", ["plain.mp4", "open_gop.ts", "h264_bframes.avi", "vfr.mkv", "rotate_90.mp4"]
)
def test_facts_and_frames(videos, name):
    truth = videos.truth[name]
    with safe.open_video(videos(name)) as video:
        assert (video.num_frames, video.width, video.height) == (150, *truth["size"])
        assert video.seconds == pytest.approx(truth["times"], abs=1e-3)
        assert video.fps == video.num_frames / video.duration_s
        for asked in ([140, 3, 3, 71], [0], torch.tensor([149, 24])):
            frames = video.read(asked)
            assert codes_of(frames.data) == frames.indices == list(asked)
            assert frames.seconds == [video.seconds[index] for index in asked]
        assert video.read([-1]).indices == [149]


def test_it_indexes_once(videos, monkeypatch):
    with safe.open_video(videos.bytes("plain.mkv")) as video:
        forbid(monkeypatch, reuse, "list_packets")
        assert [codes_of(video.read([n]).data) for n in (90, 5)] == [[90], [5]]


def test_damage(videos):
    repairs = []
    with safe.open_video(videos("cut50_plain.mkv"), on_repair=repairs.append) as video:
        assert codes_of(video.read([0, 30]).data) == [0, 30]
    assert [repair.kind for repair in repairs] == ["truncated"]
    with safe.open_video(videos("zeroed_faststart.mp4"), on_repair=repairs.append) as video:
        frames = video.read([95, 0])
    assert codes_of(frames.data) == frames.indices == [100, 0]
    assert repairs[1].kind == "frames_replaced" and "zeroed_faststart" in repairs[1].source
    with pytest.raises(safe.DecodeError, match="cut50_plain.mkv.*max_damage"):
        safe.open_video(videos("cut50_plain.mkv"), options=safe.Options(max_damage=0.1))


def test_wrong_use(videos):
    with safe.open_video(videos("frames_3.mp4")) as video:
        with pytest.raises(safe.InvalidElementError, match="frames_3.mp4: there is no frame 3"):
            video.read([3])
        for wrong in ([], [0.5], 1):
            with pytest.raises(safe.RequestError):
                video.read(wrong)
    with pytest.raises(safe.RequestError, match="closed"):
        video.read([0])
    with pytest.raises(safe.MediaNotFoundError):
        safe.open_video("absent.mp4")


def test_each_read_has_its_own_deadline(videos):
    with safe.open_video(videos("plain.mp4"), options=safe.Options(timeout_s=2)) as video:
        time.sleep(2.1)
        assert codes_of(video.read([7]).data) == [7]


def test_an_isolated_video_outlasts_its_child(videos):
    with safe.open_video(videos("plain.mp4"), options=safe.Options(isolate=True)) as video:
        for child in list(processes._CHILDREN):
            child.kill()
        assert codes_of(video.read([60]).data) == [60]


@pytest.mark.skipif(not backend_works("decord"), reason="needs a second backend")
def test_a_later_read_falls_back(videos, monkeypatch):
    repairs = []
    with safe.open_video(videos("plain.mp4"), on_repair=repairs.append) as video:
        video.read([1])
        monkeypatch.delattr(reader.PyAVReader, "decode")
        assert [codes_of(video.read([n]).data) for n in (50, 2)] == [[50], [2]]
    assert [repair.kind for repair in repairs] == ["backend_fallback"]
    assert "pyav: AttributeError" in repairs[0].detail


def test_shared_by_threads_and_across_a_fork(videos):
    def check():
        for index in range(0, 150, 7):
            assert codes_of(video.read([index]).data) == [index]

    with safe.open_video(videos("plain.mp4"), options=safe.Options(threads=2)) as video:
        check()
        (child := multiprocessing.get_context("fork").Process(target=check)).start()
        with ThreadPoolExecutor(2) as pool:
            for future in [pool.submit(check) for _ in range(2)]:
                future.result()
        child.join(120)
    assert child.exitcode == 0
