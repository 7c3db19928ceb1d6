"""The parts of the other adapters that need no host. The real hosts run in frameworks/."""

import io
import pickle
import sys
from types import ModuleType

import av
import numpy as np
import pytest
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._frameworks import lerobot
from qwen_vl_safe._frameworks.llamafactory.container import Container
from qwen_vl_safe._frameworks.swift import adapter as swift
from tests.frameworks import media
from tests.support.barcode import codes_of, read_code


def hooked(adapter, monkeypatch, **names):
    (hook,) = adapter.HOOKS
    vars(module := ModuleType(hook.module)).update(names)
    monkeypatch.setitem(sys.modules, hook.module, module)
    hook._apply(module)
    return getattr(module, hook.function)


def sampled(container, indices):
    (stream,) = container.streams
    indices = stream.select(np.array(indices))
    frames = enumerate(container.decode(stream))
    return list(indices), [frame.to_image() for index, frame in frames if index in indices]


@pytest.mark.parametrize("name", ["plain.mp4", "plain.mkv", "mpegts.ts"])
def test_the_container_tells_and_shows_what_pyav_does(videos, name):
    ours = Container(videos(name))
    with av.open(videos(name)) as theirs:
        for field in ("frames", "duration", "time_base", "average_rate", "width", "height"):
            assert getattr(ours.streams[0], field) == getattr(theirs.streams.video[0], field)
        frames = [f.to_image() for n, f in enumerate(theirs.decode(video=0)) if n in (0, 77)]
    assert sampled(ours, [0, 77])[1] == frames


@pytest.mark.parametrize("name", ["cut50_faststart.mp4", "cut_edit_list.mp4", "latin1_title.mp4"])
def test_a_header_that_is_wrong_is_put_right(videos, name):
    (stream,) = (container := Container(videos(name))).streams
    with safe.open_video(videos(name)) as video:
        assert stream.frames == video.num_frames
        assert float(stream.duration * stream.time_base) == video.duration_s
        (code,) = codes_of(video.read([-1]).data)
    assert read_code(np.asarray(sampled(container, [stream.frames - 1])[1][0]))[0] == code


def test_no_tokens_are_counted_for_frames_past_the_end(videos):
    indices, frames = sampled(Container(videos("mpegts.ts")), range(140, 200))
    assert len(indices) == len(frames) == 10


def test_the_containers_placeholder(tmp_path, monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_ON_UNREADABLE", "placeholder")
    _, frames = sampled(Container(str(tmp_path / "absent.mp4")), [0, 63])
    assert [frame.getcolors() for frame in frames] == [[(224 * 224, (128, 128, 128))]] * 2


def test_lerobot(videos, monkeypatch):
    class FrameTimestampError(ValueError):
        pass

    def decode_video_frames(
        video_path, timestamps, tolerance_s, backend=None, return_uint8=False, is_depth=False
    ):
        return "the host's"

    lerobot._timestamp_error.cache_clear()
    names = {"decode_video_frames": decode_video_frames, "FrameTimestampError": FrameTimestampError}
    decode, path = hooked(lerobot, monkeypatch, **names), videos("cut50_faststart.mp4")
    assert codes_of(frames := decode(path, [1.0, 0.04], 1e-4, return_uint8=True)) == [25, 1]
    assert decode(path, [1.0, 0.04], 1e-4).equal(frames / 255.0)
    assert decode(path, [0.0], 1e-4, is_depth=True) == "the host's"
    with pytest.raises(FrameTimestampError, match="cut50_faststart.mp4.*damaged") as raised:
        decode(path, [5.0], 1e-4)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), safe.MediaError)


def test_swift_finds_and_names_its_images(tmp_path, monkeypatch):
    def load_image(image):
        return Image.open(io.BytesIO(image)).convert("RGB")

    media.picture(0).convert("L").save(tmp_path / "grey.jpg")
    media.cut(tmp_path / "grey.jpg")
    monkeypatch.setenv("ROOT_IMAGE_DIR", str(tmp_path))
    monkeypatch.setenv("QWEN_VL_SAFE_LEDGER", str(tmp_path / "ledger"))
    load = hooked(swift, monkeypatch, load_image=load_image)
    assert load(" grey.jpg").size == (320, 240)
    with pytest.raises(safe.MediaNotFoundError, match="absent.jpg"):
        load("absent.jpg")
    assert media.files_named(tmp_path / "ledger") == {"grey.jpg", "absent.jpg"}
