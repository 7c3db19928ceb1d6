"""unsloth's own downloader under the allow-lists."""

import importlib

import numpy as np
import pytest

from qwen_vl_safe._frameworks.unsloth import HOOKS
from tests.frameworks import media
from tests.frameworks.adapting import applied, assert_held_to_the_lists
from tests.support.server import Server, reply


@pytest.fixture
def unsloth(monkeypatch):
    monkeypatch.setenv("UNSLOTH_ZOO_DISABLE_GPU_INIT", "1")
    monkeypatch.setenv("UNSLOTH_ALLOW_PRIVATE_URL_FETCH", "1")  # the test's servers are on loopback
    with applied(HOOKS):
        yield importlib.import_module("unsloth_zoo.vision_utils")


@pytest.mark.parametrize("form", ["image", "image_url", "frames", "video"])
def test_allow_lists(unsloth, files, tmp_path, form):
    def load(source):
        if form == "video":
            return unsloth.fetch_video({"video": source, "nframes": 2})
        if form == "frames":
            return np.array(unsloth.fetch_video({"video": [source]})[0])
        return np.array(unsloth.fetch_image({form: source if form == "image" else {"url": source}}))

    file = files / ("bt709.mp4" if form == "video" else "photo.jpg")
    assert_held_to_the_lists(load, file, tmp_path)


def test_a_download_is_repaired_and_its_own_guard_holds(unsloth, files, tmp_path, monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_LEDGER", str(tmp_path))
    with Server() as server:
        for kind, name in (("image", "cut.jpg"), ("video", "cut.mp4")):
            url = server.url(f"/{name}", reply(body=(files / name).read_bytes()))
            getattr(unsloth, f"fetch_{kind}")({kind: url})
        assert media.files_named(tmp_path, "repair") == {"cut.jpg", "cut.mp4"}
        monkeypatch.delenv("UNSLOTH_ALLOW_PRIVATE_URL_FETCH")
        monkeypatch.setenv("QWEN_VL_SAFE_ALLOWED_HOSTS", "127.0.0.1")
        with pytest.raises(ValueError, match="Unsloth: Refusing"):
            unsloth.fetch_video({"video": url})
