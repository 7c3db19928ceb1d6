import shutil

import pytest

from qwen_vl_safe._check.batches import WORKERS


@pytest.fixture(scope="module")
def shared_worker():
    """A worker takes seconds to start, so scans that are not about workers pass theirs on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WORKERS, "clear", lambda: None)
        yield
    WORKERS.clear()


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
