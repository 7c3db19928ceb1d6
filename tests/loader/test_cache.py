"""A hit is a miss's equal, and nothing that happens to the cache costs more than a miss."""

import errno
import fcntl
import io
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe import vision_process as vp
from qwen_vl_safe._cli.main import main
from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._loader.cache import entry
from qwen_vl_safe._loader.cache.folder import Folder
from qwen_vl_safe._loader.handlers import Item
from qwen_vl_safe._loader.making import make_loader
from qwen_vl_safe._loader.patched import PassThroughReader
from qwen_vl_safe._request.job import Rendering
from qwen_vl_safe._video import files
from tests.support.barcode import codes_of
from tests.support.calls import forbid, video
from tests.support.server import reply, stored

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_CACHE_DIR", str(tmp_path / "cache"))
    return Folder(tmp_path / "cache")


def counts(cache):
    return cache.usage().hits, cache.usage().misses


def assert_same(loaded, expected):
    assert loaded.frames.dtype == expected.frames.dtype
    assert torch.equal(loaded.frames, expected.frames) and repr(loaded[1:]) == repr(expected[1:])


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_hit_equals_a_load_without_the_cache(cache, videos, images, jpeg, server, dtype):
    clip = videos.bytes("plain.mp4")
    sources = [
        *map(videos, ("plain.mp4", "vfr.mkv", "zeroed_plain.mkv", "cut50_faststart.mp4")),
        clip,
        io.BytesIO(videos.bytes("vp9.webm")),
        server.url("/ranges", stored(clip)),
        server.url("/plain", reply(body=clip)),
        [images("baseline.jpg"), images("cut_half_baseline.jpg"), "absent.jpg"],
        [server.url("/frame", stored(jpeg())), jpeg(1), None],
    ]
    for source in sources:
        expected = video(source, {"dtype": dtype, "cache_dir": None}, raw_fps=1)
        for _ in range(3):
            assert_same(loaded := video(source, {"dtype": dtype}, raw_fps=1), expected)
            loaded.frames.zero_()
    assert counts(cache) == (2 * len(sources), len(sources))


def test_a_hit_decodes_nothing_on_any_way_in(cache, videos, monkeypatch):
    def swap_source(ele):
        return vp._read_video_decord({**ele, "video": Path(ele["video"]).read_bytes()})

    def load_all():
        with safe.open_video(videos("plain.mkv")) as opened, monkeypatch.context() as patch:
            patch.setattr(
                vp,
                "VIDEO_READER_BACKENDS",
                dict.fromkeys(vp.VIDEO_READER_BACKENDS, PassThroughReader(swap_source)),
            )
            return codes_of(opened.read([9, 2]).data), codes_of(video(videos("plain.mp4")).frames)

    first = load_all()
    forbid(monkeypatch, files, "read_planned")
    assert load_all() == first and counts(cache) == (2, 2)


def test_whatever_decides_the_output_is_in_the_key(cache, videos, monkeypatch):
    path = videos("plain.mp4")
    video(path), video(path, nframes=4), video(path, max_pixels=12_000), video(path, video_end=3)
    video(path, {"resize": "fast"}), video(path, {"frame_tolerance_s": 1})
    safe.fetch_video({"video": path, "min_pixels": 10_000}, image_patch_size=16)
    monkeypatch.setattr(vp, "FPS_MAX_FRAMES", 6)
    assert len(video(path).frames) == 6
    assert counts(cache) == (0, 8)
    for count in (2, 4):
        monkeypatch.setattr(vp, "smart_nframes", lambda *_, count=count, **__: count)
        assert len(video(path).frames) == count
    assert counts(cache) == (0, 8)


@pytest.mark.parametrize("rendering", [Rendering(upright=False), Rendering(pyavs_own_colours=True)])
def test_a_frameworks_rendering_is_in_the_key(cache, videos, rendering):
    item = Item("video", {"video": videos("rotate_90.mp4"), "nframes": 2})
    for each in (Rendering(), rendering):
        [loaded] = replace(make_loader(), rendering=each).load([item])
        assert loaded.value.source_size == ((120, 160) if each.upright else (160, 120))
    assert counts(cache) == (0, 2)


def test_a_changed_source(cache, videos, server, jpeg, tmp_path):
    before, after = videos.bytes("plain.mp4"), videos.bytes("edit_list_trims_end.mp4")
    path, frame = tmp_path / "clip.mp4", tmp_path / "frame.jpg"
    for version, (data, frames) in enumerate([(before, 150), (after, 100)]):
        path.write_bytes(data)
        frame.write_bytes(jpeg(version))
        os.utime(path, (1, 1))
        for source in (
            path,
            server.url("/a", stored(data, f'"{version}"')),
            server.url("/b", reply(body=data)),
        ):
            assert video(source).metadata["total_num_frames"] == frames
        assert codes_of(video([frame, frame]).frames) == [version] * 2


def test_limits_apply_to_hits(cache, videos, server, tmp_path):
    path, url = videos("plain.mp4"), server.url("/a", stored(videos.bytes("plain.mp4")))
    video(path), video(url)
    for source, options in (
        (path, {"allowed_folders": tmp_path}),
        (path, {"max_output_bytes": 20_000}),
        (url, {"allowed_hosts": []}),
    ):
        with pytest.raises(safe.LimitError):
            video(source, options)


@pytest.mark.parametrize("harm", ["cut", "empty", "flipped", "zeroed", "described", "swapped"])
def test_a_torn_entry_is_made_anew(cache, videos, harm):
    video(videos("plain.mp4"), nframes=4)
    (other,) = cache.path.glob("*.clip")
    expected = video(videos("plain.mp4"))
    (path,) = set(cache.path.glob("*.clip")) - {other}
    data = path.read_bytes()
    path.write_bytes(
        {
            "cut": data[: len(data) // 2],
            "empty": b"",
            "flipped": data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
            "zeroed": data[:4096] + bytes(4096) + data[8192:],
            "described": data.replace(b'"fps": 25', b'"fps": 26'),
            "swapped": other.read_bytes(),
        }[harm]
    )
    assert_same(video(videos("plain.mp4")), expected)
    assert path.read_bytes() == data


def in_children(count, work):
    children = [FORK.Process(target=work) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(200)
    return [child.exitcode for child in children]


def test_eight_processes_on_one_key(cache, videos):
    expected, barrier = video(videos("plain.mp4"), {"cache_dir": None}), FORK.Barrier(8)

    def load():
        torch.set_num_threads(1)
        barrier.wait()
        assert_same(video(videos("plain.mp4"), {"threads": 1}), expected)

    assert in_children(8, load) == [0] * 8 and counts(cache) == (7, 1)


def test_a_writer_that_is_killed_part_way(cache, videos):
    def die_writing():
        def half(file, *_):
            file.write(bytes(1000)), file.flush(), os.kill(os.getpid(), signal.SIGKILL)

        entry.write = half
        video(videos("plain.mp4"), {"threads": 1})

    assert in_children(1, die_writing) == [-signal.SIGKILL] and list(cache.path.glob("*.part"))
    expected = video(videos("plain.mp4"), {"cache_dir": None})
    assert_same(video(videos("plain.mp4")), expected)
    assert_same(video(videos("plain.mp4")), expected)
    assert cache.usage().hits == 1 and not list(cache.path.glob("*.part"))


def test_a_writer_that_is_stuck_is_not_waited_for_for_ever(cache, videos):
    expected = video(videos("frames_3.mp4"))
    (path,) = cache.path.glob("*.clip")
    path.unlink()
    with cache.draft(path.stem, 0):
        assert_same(video(videos("frames_3.mp4"), {"timeout_s": 2}), expected)


def test_a_full_disk(cache, videos):
    expected = video(videos("plain.mp4"), {"cache_dir": None})

    def load():
        torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        assert_same(video(videos("plain.mp4"), {"threads": 1}), expected)

    assert in_children(1, load) == [0] and not cache.contents()


def test_a_disk_that_fills_up_during_the_write(cache, videos, monkeypatch, caplog):
    write = entry.write
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr(entry, "write", lambda _, *rest: write(full, *rest))
        assert len(video(videos("plain.mp4")).frames) == 12
    assert "No space left" in caplog.text and not cache.contents()


def test_a_small_disk_keeps_its_reserve(cache, jpeg, monkeypatch):
    def load(code):
        video([jpeg(code, (64, 48))] * 2, max_pixels=3200, min_pixels=1)

    def free():
        return total - others - sum(each.size for each in cache.contents())

    load(0)
    total, others = 10 * cache.contents()[0].size, 0
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (total, total - free(), free()))
    for code in range(1, 20):
        others = total // 2 if code > 15 else 0
        load(code), load(code)
        assert free() >= total // 10 and cache.usage().hits == code


def test_a_url_that_is_signed_anew(cache, videos, server):
    url = server.url("/a", stored(videos.bytes("plain.mp4")))
    for query in ("X-Amz-Date=1&X-Amz-Signature=a", "X-Amz-Date=2&X-Amz-Signature=b"):
        video(f"{url}?id=1&{query}")
    assert counts(cache) == (1, 1)
    video(f"{url}?id=2&{query}")
    assert counts(cache) == (1, 2)


def test_the_kernels_are_in_the_key_where_they_change_the_bits(cache, jpeg):
    for resize in ("exact", "fast"):
        for kernels in (True, False):
            video([jpeg()] * 2, {"resize": resize, "kernels": kernels})
    assert counts(cache) == ((2, 2) if why_unavailable() else (1, 3))


def test_a_file_system_without_locks(cache, videos, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    path = videos("frames_3.mp4")  # which takes a lock to write
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert not video(path).repairs
    assert "not fully usable" in caplog.text and not os.listdir(cache.path)


def test_a_stopped_holder_of_the_usage_lock_delays_one_hit_only(cache, videos, monkeypatch):
    video(videos("frames_3.mp4"))
    with (cache.path / "usage").open() as held, monkeypatch.context() as patch:
        fcntl.flock(held, fcntl.LOCK_EX)
        forbid(patch, files, "read_planned")
        video(videos("frames_3.mp4"))
        forbid(patch, time, "sleep")
        video(videos("frames_3.mp4"))
    video(videos("frames_3.mp4"))
    assert counts(cache) == (1, 1)


def test_a_folder_that_cannot_be_written(videos, tmp_path, caplog):
    (blocked := tmp_path / "file").touch()
    for _ in range(2):
        assert not video(videos("plain.mp4"), {"cache_dir": blocked}).repairs
    assert caplog.text.count("not fully usable") == 1


def test_a_shuffled_dataset_four_times_its_size(cache, jpeg):
    def load(number):
        return video(
            [frames[number]] * 2, {"cache_max_bytes": limit}, max_pixels=3200, min_pixels=1
        )

    frames, limit = [jpeg(code, (64, 48)) for code in range(100)], 1 << 30
    load(0)
    limit = 25 * cache.contents()[0].size + 1000
    chance = random.Random(0)
    for _ in range(4):
        for number in chance.sample(range(100), 100):
            load(number)
        assert sum(each.stat().st_size for each in cache.path.iterdir()) <= limit
    assert cache.usage().hits >= 3 * 15  # of 3 x 25 at best; least-recently-used gives about 3 x 3
    hits = cache.usage().hits
    load(number)
    assert cache.usage().hits == hits + 1  # a repeat still hits when it is full


def test_the_command(cache, videos, capsys, monkeypatch):
    for _ in range(4):
        video(videos("plain.mp4"))
    mine = [
        shutil.copy(videos("plain.mp4"), each / "a.clip")
        for each in (cache.path, cache.path.parent)
    ]
    assert main(["cache"]) == 0
    assert "in 1 clip\nHit rate: 75% (3 hits, 1 miss)" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0 and "Size: 0.0 MB" in capsys.readouterr().out
    assert all(map(os.path.exists, mine))
    monkeypatch.delenv("QWEN_VL_SAFE_CACHE_DIR")
    assert main(["cache"]) == 2
