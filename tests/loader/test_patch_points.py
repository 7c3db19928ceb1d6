"""The ways in which frameworks reach into vision_process."""

import io

import pytest
import torch
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe import vision_process as vp
from tests.support.barcode import codes_of
from tests.support.calls import chat, python, video
from tests.support.libraries import backend_works


@pytest.fixture
def force(monkeypatch):
    def set_reader(name):
        monkeypatch.setattr(vp, "FORCE_QWENVL_VIDEO_READER", name)
        vp.get_video_reader_backend.cache_clear()

    yield set_reader
    vp.get_video_reader_backend.cache_clear()


def test_constants_take_effect_on_the_next_call(monkeypatch, videos):
    monkeypatch.setattr(vp, "FPS_MAX_FRAMES", 6)
    monkeypatch.setattr(vp, "VIDEO_MIN_TOKEN_NUM", 4)
    monkeypatch.setattr(vp, "VIDEO_MAX_TOKEN_NUM", 12)
    assert safe.fetch_video({"video": videos("plain.mp4")}).shape == (6, 3, 84, 112)
    assert safe.FPS_MAX_FRAMES == 6


def test_older_names_and_keywords(videos, images):
    assert (vp.IMAGE_FACTOR, vp.MIN_PIXELS, vp.VIDEO_MAX_PIXELS) == (28, 3136, 602112)
    assert not hasattr(vp, "_patch")
    assert safe.smart_resize(100, 200) == (112, 196)
    assert safe.fetch_image({"image": images("baseline.jpg")}, size_factor=50).size == (300, 250)
    frames = safe.fetch_video({"video": videos("plain.mp4"), "nframes": 2}, image_factor=10)
    assert frames.shape[2:] == (120, 160)


@pytest.mark.parametrize(
    ("name", "value", "kind", "key"),
    [
        ("MAX_PIXELS", 20_000, "image", "max_pixels"),
        ("MIN_PIXELS", 200_000, "image", "min_pixels"),
        ("VIDEO_MIN_PIXELS", 5000, "video", "min_pixels"),
        ("VIDEO_MAX_PIXELS", 200_000, "video", "max_pixels"),
        ("VIDEO_TOTAL_PIXELS", 400_000, "video", "total_pixels"),
    ],
)
def test_an_old_constant_is_the_default_of_its_key(monkeypatch, jpeg, name, value, kind, key):
    def size(**keys):
        if kind == "image":
            return safe.fetch_image({"image": jpeg(size=(320, 240)), **keys}).size
        return safe.fetch_video({"video": "any.mp4", **keys}).shape

    frames = torch.zeros(4, 3, *((120, 160) if "MIN" in name else (672, 896)), dtype=torch.uint8)
    for backend in list(vp.VIDEO_READER_BACKENDS):
        monkeypatch.setitem(vp.VIDEO_READER_BACKENDS, backend, lambda ele: frames)
    usual, expected, own = size(), size(**{key: value}), size(**{key: 150_000})
    monkeypatch.setattr(vp, name, value)
    assert size() == expected != usual and size(**{key: 150_000}) == own
    assert safe.smart_resize(240, 320) == (252, 308)


def test_a_changed_limit_in_tokens_wins_over_its_old_constant(monkeypatch, jpeg):
    monkeypatch.setattr(vp, "MAX_PIXELS", 4000)
    monkeypatch.setattr(vp, "IMAGE_MAX_TOKEN_NUM", 12)
    assert safe.fetch_image({"image": jpeg()}).size == (112, 84)


def test_variables_read_on_import(monkeypatch):
    monkeypatch.setenv("MODEL_SEQ_LEN", "3.2e4")
    monkeypatch.setenv("VIDEO_MAX_PIXELS", "5")
    code = "import qwen_vl_safe.vision_process as v; print(v.MODEL_SEQ_LEN, v.VIDEO_MAX_PIXELS)"
    assert python("-c", code).stdout.split() == ["32000", "602112"]


def test_replaced_arithmetic(monkeypatch, videos, images):
    monkeypatch.setattr(
        vp, "smart_nframes", lambda ele, total_frames, video_fps: total_frames // 25
    )
    monkeypatch.setattr(
        vp, "smart_resize", lambda h, w, factor, min_pixels, max_pixels: (factor, 2 * factor)
    )
    assert safe.fetch_video({"video": videos("plain.mp4")}).shape == (6, 3, 28, 56)
    assert safe.fetch_image({"image": images("plain.png")}).size == (56, 28)


def test_replaced_fetchers_get_only_upstreams_keywords(monkeypatch):
    def fetch_video(ele, image_patch_size, return_video_sample_fps, return_video_metadata):
        return "clip", 3.0

    monkeypatch.setattr(vp, "fetch_image", lambda ele, image_patch_size: ele["image"].upper())
    monkeypatch.setattr(vp, "fetch_video", fetch_video)
    result = safe.process_vision_info(
        chat({"image": "a"}, {"video": "b"}), True, options=safe.Options()
    )
    assert result == (["A"], ["clip"], {"do_sample_frames": False, "fps": [3.0]})


@pytest.mark.parametrize("forwards", [False, True])
def test_options_and_repairs_cross_a_wrapper_once(monkeypatch, videos, forwards):
    def plain(ele, image_patch_size, return_video_sample_fps, return_video_metadata):
        return safe.fetch_video(ele, image_patch_size, return_video_sample_fps)

    monkeypatch.setattr(
        vp, "fetch_video", (lambda *a, **k: safe.fetch_video(*a, **k)) if forwards else plain
    )
    repairs = []
    _, clips = safe.process_vision_info(
        chat({"video": videos("cut50_plain.mkv")}),
        options=safe.Options(dtype="uint8"),
        on_repair=repairs.append,
    )
    assert clips[0].dtype == torch.uint8
    assert [repair.kind for repair in repairs] == ["truncated"]


def test_replaced_fetch_image_loads_list_frames(monkeypatch):
    calls = []

    def fetch(ele, patch_size):
        calls.append((ele, patch_size))
        return Image.new("RGB", (112, 112), ele["image"])

    monkeypatch.setattr(vp, "fetch_image", fetch)
    frames = safe.fetch_video({"type": "video", "video": ["red", "blue"], "hint": 1})
    assert frames[:, :, 0, 0].tolist() == [[255, 0, 0], [0, 0, 255]]
    assert calls[0] == ({"image": "red", "hint": 1}, 28)


@pytest.mark.parametrize(
    ("extras", "rate", "indices"),
    [
        ((), 2.0, [0, 1]),
        ((0.5,), 0.5, [0, 1]),
        (({"fps": 9, "frames_indices": torch.tensor([3, 8])}, 4.0), 4.0, [3, 8]),
    ],
)
def test_added_reader(monkeypatch, force, extras, rate, indices):
    frames = torch.full((2, 3, 50, 50), 7, dtype=torch.uint8)
    monkeypatch.setattr(
        vp, "VIDEO_READER_BACKENDS", {"mine": lambda ele: (frames, *extras) if extras else frames}
    )
    force("mine")
    loaded = video("anything")
    assert (loaded.frames == 7).all() and loaded.frames.shape == (2, 3, 112, 112)
    assert (loaded.sample_fps, loaded.indices) == (rate, indices)


def test_readers_wrapped_as_ms_swift_does(monkeypatch, videos):
    path, calls = videos("zeroed_plain.mkv"), []
    expected = video(path)

    def wrapped(ele):
        with open(ele["video"], "rb") as file:
            ele["video"] = io.BytesIO(file.read())
        calls.append(result := vp._read_video_torchcodec(ele))
        return result

    for name in ("torchcodec", "decord", "torchvision"):
        monkeypatch.setitem(vp.VIDEO_READER_BACKENDS, name, wrapped)
    loaded = video(path)
    assert torch.equal(loaded.frames, expected.frames) and loaded[1:] == expected[1:]
    frames, metadata, _ = calls[0]
    assert frames.dtype == torch.uint8 and frames.shape[1:] == (3, 120, 160)
    assert codes_of(frames) == metadata["frames_indices"]
    with pytest.raises(safe.DecodeError, match="zeroed_plain.mkv.*max_damage is 0"):
        video(path, {"max_damage": 0})
    with pytest.raises(safe.MediaNotFoundError):
        video("absent.mp4")


@pytest.mark.skipif(not backend_works("decord"), reason="needs decord")
def test_forced_backend_goes_first_unless_backends_is_set(force, videos):
    force("decord")
    assert video(videos("plain.mp4")).metadata["video_backend"] == "decord"
    chosen = {"backends": ("pyav", "torchcodec", "decord", "torchvision")}
    assert video(videos("plain.mp4"), chosen).metadata["video_backend"] == "pyav"


def test_unknown_forced_backend(force, videos):
    force("gstreamer")
    with pytest.raises(safe.RequestError, match="FORCE_QWENVL_VIDEO_READER"):
        video(videos("plain.mp4"))
