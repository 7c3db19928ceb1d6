import importlib.util
import io
import os
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from PIL import Image

from qwen_vl_safe._cli.bench.synthetic import keeping_scheduler
from qwen_vl_safe._runtime import process_cache
from qwen_vl_safe._runtime.logs import forget_warnings
from tests.support import awkward
from tests.support.barcode import draw
from tests.support.libraries import torchcodec_works
from tests.support.server import Server
from tests.support.sounds import recordings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """Keeps the counts and copies that a ``ChatDataset`` shares out of the user's cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """Gives the folder of this name, which is the same one in all of xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent

    def folder(name):
        (base / name).mkdir(exist_ok=True)
        return base / name

    return folder


@pytest.fixture(scope="session")
def videos(shared_folder):
    return awkward.videos(shared_folder("videos"))


@pytest.fixture(scope="session")
def images(shared_folder):
    return awkward.images(shared_folder("images"))


@pytest.fixture(scope="session")
def sounds(shared_folder):
    pytest.importorskip("soxr")
    return recordings(shared_folder("sounds"))


@pytest.fixture(scope="session")
def public_media():
    """Other projects' test files, which are not kept in this repository."""
    folder = os.environ.get("QWEN_VL_TEST_MEDIA")
    if not folder:
        pytest.skip("QWEN_VL_TEST_MEDIA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def upstream():
    module = pytest.importorskip("qwen_vl_utils.vision_process")
    assert module.__name__ == "qwen_vl_utils.vision_process"
    if not (torchcodec_works() or importlib.util.find_spec("decord")):
        pytest.skip("upstream has no working reader")
    module.FORCE_QWENVL_VIDEO_READER = "torchcodec" if torchcodec_works() else "decord"
    module.get_video_reader_backend.cache_clear()
    return module


@pytest.fixture(scope="session")
def short_clips(tmp_path_factory):
    """Small enough to decode whole. At 2 fps they give even and odd numbers of frames."""
    folder, paths = tmp_path_factory.mktemp("short_clips"), []
    for frames, rate, width, height in [(9, 5, 320, 180), (14, 5, 64, 96), (22, 6, 200, 200)]:
        paths.append(str(folder / f"{frames}.mp4"))
        with av.open(paths[-1], "w") as file:
            stream = file.add_stream("libx264", rate=rate)
            stream.width, stream.height = width, height
            for index in range(frames):
                pixels = np.full((height, width, 3), 10 * index, np.uint8)
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            file.mux(stream.encode())
    return paths


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def jpeg():
    def make(code=0, size=(160, 120), **save):
        noise = np.random.default_rng(code).integers(-8, 9, (*size[::-1], 3))
        image = Image.fromarray((draw(code, *size) + noise).clip(0, 255).astype(np.uint8))
        image.save(buffer := io.BytesIO(), **{"format": "JPEG", "quality": 90, **save})
        return buffer.getvalue()

    return make


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("QWEN_VL_SAFE_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    process_cache.clear()
    forget_warnings()
    with keeping_scheduler():
        yield
