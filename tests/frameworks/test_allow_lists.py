"""Allow-lists hold where a framework's own code reads. ms-swift and unsloth are in real/."""

import sys
import tempfile
import wave
from types import ModuleType

import numpy as np
import pytest

from qwen_vl_safe import DecodeError, LimitError, RequestError
from qwen_vl_safe._frameworks import lerobot
from qwen_vl_safe._frameworks.hooks import Hook
from qwen_vl_safe._frameworks.transformers.adapter import HOOKS
from tests.frameworks import media
from tests.frameworks.adapting import applied, assert_held_to_the_lists
from tests.support.encoding import encode
from tests.support.libraries import torchcodec_works


def column(kind, source):
    feature = getattr(pytest.importorskip("datasets"), kind)()
    return feature.decode_example({"path": source, "bytes": None})


def of_transformers(module):
    return pytest.importorskip(f"transformers.{module}_utils")


LOADERS = {
    "load_image with a timeout.jpg": lambda s: np.array(of_transformers("image").load_image(s, 5)),
    "load_video.mp4": lambda s: of_transformers("video").load_video(s, 2)[0],
    "load_video by OpenCV.mp4": lambda s: of_transformers("video").load_video(s, 2, None, "opencv")[
        0
    ],
    "load_audio.wav": lambda s: of_transformers("audio").load_audio(s),
    "load_audio_as.wav": lambda s: np.array(of_transformers("audio").load_audio_as(s, "base64")),
    "an Image column.jpg": lambda s: np.array(column("Image", s)),
    "an Audio column.wav": lambda s: column("Audio", s).get_all_samples().data,
    "a Video column.mp4": lambda s: column("Video", s)[3],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    media.picture(1).save(folder / "a.jpg")
    encode(folder / "a.mp4", range(8))
    with wave.open(str(folder / "a.wav"), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(np.arange(4000, dtype=np.int16).tobytes())
    return folder


@pytest.mark.parametrize("name", LOADERS)
def test_transformers_and_datasets(name, files, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    if name.startswith(("an Audio", "a Video", "load_audio")) and not torchcodec_works():
        pytest.skip("needs torchcodec")
    if name.startswith("load_audio_as"):
        pytest.importorskip("soundfile")
    (downloads := tmp_path / "downloads").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(downloads))
    monkeypatch.setenv("QWEN_VL_SAFE_LEDGER", str(tmp_path / "ledger"))
    with applied(HOOKS):
        assert_held_to_the_lists(LOADERS[name], files / f"a{name[-4:]}", tmp_path)
    assert not list(downloads.glob("qwen*"))
    assert len(media.ledger_lines(tmp_path / "ledger", "refusal")) == 5


def test_a_column_in_a_store_and_a_playlist_in_its_bytes(files, monkeypatch):
    fsspec, datasets = pytest.importorskip("fsspec"), pytest.importorskip("datasets")
    for bucket in ("listed", "other"):
        fsspec.filesystem("memory").pipe(f"/{bucket}/a.jpg", (files / "a.jpg").read_bytes())
    monkeypatch.setenv("QWEN_VL_SAFE_ALLOWED_HOSTS", "listed")
    with applied(HOOKS):
        assert column("Image", "memory://listed/a.jpg").size == (320, 240)
        for name in ("memory://other/a.jpg", "simplecache::memory://other/a.jpg"):
            with pytest.raises(LimitError, match="allowed_hosts"):
                column("Image", name)
        with pytest.raises(DecodeError, match="playlist"):
            datasets.Video().decode_example({"path": None, "bytes": b"#EXTM3U\n"})


def test_lerobots_own_reader(files, tmp_path, monkeypatch):
    """A depth video is left to it."""

    def decode_video_frames(video_path, timestamps, tolerance_s, backend=None, is_depth=False):
        return np.fromfile(video_path, np.uint8)

    module = ModuleType(lerobot.HOOKS[0].module)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    vars(module).update(decode_video_frames=decode_video_frames, FrameTimestampError=ValueError)
    lerobot.HOOKS[0]._apply(module)

    def load(source):
        return module.decode_video_frames(source, [0], 1, is_depth=True)

    assert_held_to_the_lists(load, files / "a.mp4", tmp_path)


def test_an_adapter_that_does_not_fit_does_not_step_aside(monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_ALLOWED_HOSTS", "listed")
    vars(module := ModuleType("framework")).update(load=lambda source: "read anyway")
    with pytest.raises(RequestError, match="cannot be held to allowed_hosts.*no longer takes path"):
        Hook("framework", "load", ("path",), lambda call: call())._apply(module)
    monkeypatch.setitem(sys.modules, "framework", module)
    Hook("framework", "load", ("source",), lambda call: call["source"].gone)._apply(module)
    with pytest.raises(AttributeError):
        module.load("a.jpg")
