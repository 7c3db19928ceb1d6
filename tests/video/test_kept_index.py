import os
import shutil

import psutil
import pytest
import torch

import qwen_vl_safe as safe
from qwen_vl_safe._runtime.process_cache import BoundedCache
from qwen_vl_safe._video.pyav import index
from tests.support.barcode import codes_of
from tests.support.calls import forbid, video


@pytest.mark.parametrize("name", ["plain.mp4", "plain.mkv", "open_gop.ts", "fragmented.mp4"])
def test_a_second_read_neither_indexes_nor_opens(videos, monkeypatch, name):
    descriptors = psutil.Process().num_fds()
    video(videos(name), {"threads": 1}, video_end=1)
    assert psutil.Process().num_fds() <= descriptors
    forbid(monkeypatch, index, "list_packets")
    forbid(monkeypatch, index, "OpenStream")
    for start in (4, 2):
        loaded = video(videos(name), {"threads": 1}, video_start=start, video_end=start + 1)
        assert codes_of(loaded.frames) == loaded.indices and not loaded.repairs


def test_no_result_depends_on_earlier_calls(videos):
    for name in [*videos.named("damaged"), "resolution_change.mkv", "h264_bframes.avi"]:
        first = video(videos(name), {"threads": 1}, video_end=1.5)
        video(videos(name), {"threads": 1}, nframes=30)
        again = video(videos(name), {"threads": 1}, video_end=1.5)
        assert torch.equal(first.frames, again.frames) and first[1:] == again[1:], name


def test_a_file_that_is_replaced_is_indexed_anew(videos, tmp_path):
    shutil.copy(videos("plain.mp4"), path := tmp_path / "clip.mp4")
    status = path.stat()
    assert video(path).metadata["total_num_frames"] == 150
    path.write_bytes(videos.bytes("edit_list_trims_end.mp4"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert video(path).metadata["total_num_frames"] == 100


def test_limits_apply_to_a_kept_file(videos, tmp_path):
    video(videos("plain.mp4"))
    for options in ({"max_source_pixels": 100}, {"allowed_folders": tmp_path}):
        with pytest.raises(safe.LimitError):
            video(videos("plain.mp4"), options)


def test_a_shelf_is_bounded_in_entries_and_in_bytes():
    shelf = BoundedCache(most_entries=3, most_bytes=100, release=(released := []).append)
    for key, size in zip("abcd", (10, 10, 10, 10), strict=True):
        shelf.put(key, key, size)
    assert [shelf.get(key) for key in "dcba"] == ["d", "c", "b", None]
    shelf.put("e", "e", 90)
    shelf.put("f", "f", 101)
    assert [shelf.take(key) for key in "bcdeef"] == ["b", None, None, "e", None, None]
    assert released == list("adcf")
