"""The parts of the other adapters that need no framework. The real frameworks run in real/."""

import pickle
import sys
from fractions import Fraction
from types import ModuleType

import av
import numpy as np
import pytest
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._frameworks import lerobot
from qwen_vl_safe._frameworks import media as framework_media
from qwen_vl_safe._frameworks.llamafactory.container import Container
from qwen_vl_safe._frameworks.swift import adapter as swift
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._video.files import VideoFile
from tests.frameworks import media
from tests.support.barcode import codes_of, read_code
from tests.support.calls import forbid
from tests.support.encoding import encode


def hooked(adapter, monkeypatch, **names):
    hook = adapter.HOOKS[0]
    vars(module := ModuleType(hook.module)).update(names)
    monkeypatch.setitem(sys.modules, hook.module, module)
    hook._apply(module)
    return getattr(module, hook.function)


def sampled(container, indices, resizes=None):
    (stream,) = container.streams
    indices = stream.select(np.array(indices), resizes)
    frames = enumerate(container.decode(stream))
    return list(indices), [frame.to_image() for index, frame in frames if index in indices]


def test_the_container_tells_and_shows_what_pyav_does(videos):
    ours = Container(videos("plain.mp4"))
    with av.open(videos("plain.mp4")) as theirs:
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


def test_the_container_resizes_as_pillow_and_caches_the_result(videos, tmp_path, monkeypatch):
    _, whole = sampled(Container(videos("plain.mp4")), [0, 77])
    expected = [frame.resize((50, 21)).resize((50, 28)) for frame in whole]
    monkeypatch.setenv("QWEN_VL_SAFE_CACHE_DIR", str(tmp_path))
    resizes = [Size(21, 50), Size(28, 50)]
    assert sampled(Container(videos("plain.mp4")), [0, 77], resizes)[1] == expected
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 12_000
    assert sampled(Container(videos("plain.mp4")), [0, 77])[1] == whole
    forbid(monkeypatch, VideoFile, "load")
    assert sampled(Container(videos("plain.mp4")), [0, 77], resizes)[1] == expected


@pytest.mark.parametrize("rate", ["30", "30000/1001", "24", "25/2"])
@pytest.mark.parametrize("suffix", ["mkv", "ts", "flv"])
def test_a_container_without_a_count_has_the_header_of_an_mp4(tmp_path, rate, suffix):
    def header(source):
        (stream,) = Container(source).streams
        return stream.frames, stream.duration * stream.time_base, stream.average_rate

    for name in ("clip.mp4", f"clip.{suffix}"):
        with av.open(tmp_path / name, "w") as out:
            stream = out.add_stream("libx264", rate=Fraction(rate), width=32, height=32)
            for _ in range(120):
                out.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 32)))))
            out.mux(stream.encode())
    expected = (120, 120 / Fraction(rate), Fraction(rate))
    assert (
        header(str(tmp_path / f"clip.{suffix}")) == header(str(tmp_path / "clip.mp4")) == expected
    )
    assert header((tmp_path / f"clip.{suffix}").read_bytes()) == expected


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_the_container_turns_a_video_upright(tmp_path, degrees):
    encode(path := tmp_path / "phone.mp4", range(5), rotate=degrees)
    container = Container(str(path))
    assert container.streams[0].size == Size(120, 160)
    assert read_code(np.asarray(sampled(container, [3])[1][0]))[:2] == (3, "rot0")


def two_streams(path, shown):
    with av.open(path, "w") as out:
        streams = [out.add_stream("libx264", rate=25, width=w, height=32) for w in (32, 64)]
        streams[shown].disposition = av.stream.Disposition.default.value
        for stream in streams:
            for _ in range(10):
                out.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 32)))))
            out.mux(stream.encode())
    return str(path)


def test_the_first_of_several_streams_is_read_rightly_or_refused(tmp_path):
    (stream,) = Container(two_streams(tmp_path / "first.mkv", 0)).streams
    assert (stream.is_left_to_trainer, stream.frames, stream.width) == (False, 10, 32)
    assert Container(two_streams(tmp_path / "second.mp4", 1)).streams[0].is_left_to_trainer
    with pytest.raises(safe.InvalidElementError, match="several video streams"):
        Container(two_streams(tmp_path / "second.mkv", 1))


def test_the_containers_placeholder(tmp_path, monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_ON_UNREADABLE", "placeholder")
    _, frames = sampled(Container(str(tmp_path / "absent.mp4")), [0, 63])
    assert [frame.getcolors() for frame in frames] == [[(224 * 224, (128, 128, 128))]] * 2


@pytest.fixture
def lerobots(monkeypatch):
    """Its hooked decode_video_frames, and its error."""

    class FrameTimestampError(ValueError):
        pass

    def decode_video_frames(
        video_path, timestamps, tolerance_s, backend=None, return_uint8=False, is_depth=False
    ):
        return "the framework's"

    lerobot._timestamp_error.cache_clear()
    names = {"decode_video_frames": decode_video_frames, "FrameTimestampError": FrameTimestampError}
    return hooked(lerobot, monkeypatch, **names), FrameTimestampError


def test_lerobot(videos, lerobots):
    (decode, timestamp_error), path = lerobots, videos("cut50_faststart.mp4")
    assert codes_of(frames := decode(path, [1.0, 0.04], 1e-4, return_uint8=True)) == [25, 1]
    assert decode(path, [1.0, 0.04], 1e-4).equal(frames / 255.0)
    assert decode(path, [0.0], 1e-4, is_depth=True) == "the framework's"
    with pytest.raises(timestamp_error, match="cut50_faststart.mp4.*damaged") as raised:
        decode(path, [5.0], 1e-4)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), safe.MediaError)


def test_lerobots_times_may_be_rounded_to_float32(tmp_path, lerobots):
    decode, timestamp_error = lerobots
    milliseconds = [300_001 * number for number in range(12)]
    encode(path := tmp_path / "slow.mp4", range(12), ms=milliseconds)
    times = np.array(milliseconds) / 1000
    assert np.abs(times.astype(np.float32) - times).max() > 5e-5
    frames = decode(path, times.astype(np.float32).tolist(), 5e-5, return_uint8=True)
    assert codes_of(frames) == list(range(12))
    with pytest.raises(timestamp_error):
        decode(path, [times[-1] - 0.001], 5e-5)


def test_a_bug_of_ours_is_not_taken_for_damage(tmp_path, monkeypatch):
    media.picture(0).save(path := str(tmp_path / "photo.jpg"))
    monkeypatch.setenv("QWEN_VL_SAFE_ON_UNREADABLE", "placeholder")
    forbid(monkeypatch, framework_media, "decode_image")
    with pytest.raises(AttributeError):
        framework_media.load_image(path, lambda file: framework_media.WholeImage.header(None))


def test_swift_finds_and_names_its_images(tmp_path, monkeypatch):
    def load_image(image):
        return image.convert("RGB")

    media.picture(0).convert("L").save(tmp_path / "grey.jpg")
    media.cut(tmp_path / "grey.jpg")
    monkeypatch.setenv("ROOT_IMAGE_DIR", str(tmp_path))
    monkeypatch.setenv("QWEN_VL_SAFE_LEDGER", str(tmp_path / "ledger"))
    load = hooked(swift, monkeypatch, load_image=load_image)
    assert load(" grey.jpg").size == (320, 240)
    with pytest.raises(safe.MediaNotFoundError, match="absent.jpg"):
        load("absent.jpg")
    assert media.files_named(tmp_path / "ledger") == {"grey.jpg", "absent.jpg"}
