import shutil

import pytest


@pytest.fixture
def folder(tmp_path, videos, images):
    (media := tmp_path / "media").mkdir()
    for name, source in {
        "good.jpg": images("baseline.jpg"),
        "cut.jpg": images("cut_half_baseline.jpg"),
        "page.jpg": images("html_error.jpg"),
        "good.mp4": videos("plain.mp4"),
        "holed.mp4": videos("zeroed_faststart.mp4"),
        "pointer.mp4": videos("lfs_pointer.mp4"),
    }.items():
        shutil.copy(source, media / name)
    return tmp_path
