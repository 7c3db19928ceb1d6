"""LLaMA-Factory's plugin in this process, first by itself and then adapted."""

import copy
import io
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from llamafactory.data import mm_plugin
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._frameworks import hooks
from qwen_vl_safe._frameworks.llamafactory.adapter import HOOKS
from tests.frameworks import media
from tests.frameworks.real import looks
from tests.support import encoding, sounds
from tests.support.barcode import draw, read_code

TINY = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "tiny_qwen.py"))
FAMILIES = {"qwen2_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}
CLEAR = ("clear.png", "keyed.png")
BUDGETS = {"image_max_pixels": 200**2, "image_min_pixels": 32**2, "video_max_pixels": 90**2}


@pytest.fixture(params=FAMILIES)
def encode(request):
    """Tokenises a record, calls ``meanwhile``, and returns the batch's inputs."""
    plugin = mm_plugin.get_mm_plugin(request.param, "<|image_pad|>", "<|video_pad|>")
    processor = TINY["make_processor"](FAMILIES[request.param])
    vars(processor).update(BUDGETS)

    def run(images=(), videos=(), meanwhile=lambda: None):
        images, videos = list(images), list(map(copy.copy, videos))  # the trainer appends to a list
        messages = [{"role": "user", "content": "<image>" * len(images) + "<video>" * len(videos)}]
        (message,) = plugin.process_messages(messages, images, videos, [], processor)
        ids = processor.tokenizer.encode(message["content"])
        meanwhile()
        lengths = [len(images)], [len(videos)], [0]
        inputs = plugin.get_mm_inputs(images, videos, [], *lengths, [ids], processor)
        inputs.pop("video_metadata", None)
        for kind, key in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            patches = 4 * ids.count(getattr(processor, f"{kind}_token_id"))
            assert patches == len(inputs.get(key, ()))
            assert patches == sum(grid.prod() for grid in inputs.get(f"{kind}_grid_thw", ()))
        return {"ids": ids, **{key: torch.as_tensor(value) for key, value in inputs.items()}}

    return run


@pytest.fixture
def adapt(monkeypatch, tmp_path):
    def apply():
        monkeypatch.setenv("QWEN_VL_SAFE_LEDGER", str(tmp_path / "ledger"))
        monkeypatch.setattr(hooks, "warn_once", lambda message, **_: pytest.fail(message))
        monkeypatch.setattr(mm_plugin, "av", mm_plugin.av)
        for hook in HOOKS:
            class_name, name = hook.function.split(".")
            owner = getattr(mm_plugin, class_name)
            monkeypatch.setattr(owner, name, getattr(owner, name))  # to have it restored
            hook._apply(mm_plugin)
        return tmp_path / "ledger"

    return apply


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys() and ours["ids"] == theirs["ids"]
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs.keys() - {"ids"})


def clip(path, frames=300, **settings):
    encoding.encode(path, range(frames), **settings)
    return str(path)


def test_good_media_keep_their_tokens_and_bits(encode, adapt, tmp_path):
    images = [str(path) for path in media.plant_image_kinds(tmp_path) if path.name not in CLEAR]
    videos = [clip(tmp_path / "plain.mp4"), media.frame_list(tmp_path, 5)]
    videos += [clip(tmp_path / "tagged.mp4", tag=True, full=True)]
    theirs = [encode(images), *(encode(images[:1], [video]) for video in videos)]
    ledger = adapt()
    ours = [encode(images), *(encode(images[:1], [video]) for video in videos)]
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair)
    assert {line["event"] for line in media.ledger_lines(ledger)} == {"loaded"}


@pytest.mark.parametrize("name", [*CLEAR, "deep.png"])
def test_transparency_is_white_and_16_bits_are_scaled(encode, adapt, tmp_path, name):
    picture = Image.new("RGB", (320, 240), "black")
    picture.paste("red", (100, 100, 200, 200))
    picture.save(tmp_path / "keyed.png", transparency=(0, 0, 0))
    Image.open(tmp_path / "keyed.png").convert("RGBA").save(tmp_path / "clear.png")
    grey = np.asarray(media.picture(1).convert("L"), np.uint16)
    Image.fromarray(grey * 257).save(tmp_path / "deep.png")
    safe.to_rgb(Image.open(tmp_path / name)).save(tmp_path / "displayed.png")
    displayed = encode([str(tmp_path / "displayed.png")])
    assert not encode([str(tmp_path / name)])["pixel_values"].equal(displayed["pixel_values"])
    adapt()
    assert_same(encode([str(tmp_path / name)]), displayed)


def test_allow_lists_hold(adapt, files, tmp_path, monkeypatch):
    adapt()
    monkeypatch.setenv("QWEN_VL_SAFE_ALLOWED_FOLDERS", str(tmp_path))
    sound = sounds.write(files / "talk.wav", *sounds.FILES["stereo.wav"], seconds=1)
    plugin = mm_plugin.get_mm_plugin("qwen2_vl", "<|image_pad|>", "<|video_pad|>")
    with pytest.raises(safe.VisionError, match="allowed_folders"):
        frames_of((files / "bt709.mp4").as_uri())
    with pytest.raises(safe.VisionError, match="allowed_folders"):
        plugin._regularize_audios([sound], sampling_rate=16_000)


def test_any_container_and_source_gives_what_the_mp4_does(encode, adapt, tmp_path):
    theirs = encode(videos=[mp4 := clip(tmp_path / "clip.mp4")])
    for name in ("clip.mkv", "clip.ts", "clip.flv"):
        encoding.remux(mp4, tmp_path / name)
    encoding.remux(mp4, tmp_path / "pieces.mp4", mux={"movflags": "frag_keyframe+empty_moov"})
    mkv = tmp_path / "clip.mkv"
    assert encode(videos=[str(mkv)])["ids"] != theirs["ids"]
    adapt()
    for source in (*map(str, tmp_path.glob("*.*")), mkv.as_uri(), io.BytesIO(mkv.read_bytes())):
        assert_same(encode(videos=[source]), theirs)


def frames_of(path):
    """The frames at their own size, and the times that the model is told."""
    plugin = mm_plugin.get_mm_plugin("qwen3_vl", "<|image_pad|>", "<|video_pad|>")
    budgets = {"image_max_pixels": 10**6, "image_min_pixels": 1, "video_maxlen": 128}
    loaded = plugin._regularize_videos([path], video_fps=2, **budgets)
    frames = [np.asarray(frame) for frame in loaded["videos"][0]]
    return frames, [index / 2 for index in loaded["frames_indices"][0]]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("clip.webm", {"codec": "libvpx-vp9"}),
        ("recorded.webm", {"codec": "libvpx", "pipe": True, "fmt": "webm"}),
        ("phone.mp4", {"rotate": 90}),
        ("phone.mkv", {"rotate": 270}),
    ],
)
def test_the_whole_video_is_shown_upright(encode, adapt, tmp_path, name, settings):
    ids = encode(videos=[clip(tmp_path / "plain.mp4")])["ids"]
    path = clip(tmp_path / name, **settings)
    adapt()
    shown = [read_code(frame)[:2] for frame in frames_of(path)[0]]
    assert shown == [(int(code), "rot0") for code in np.linspace(0, 299, 24)]
    assert encode(videos=[path])["ids"] == ids


@pytest.mark.parametrize("name", ["uneven.mp4", "uneven.mkv"])
def test_a_variable_rate_gives_the_frames_of_the_times_told(adapt, tmp_path, name):
    shown_ms = [*range(0, 2000, 20), *range(2000, 10_000, 200)]
    path = clip(tmp_path / name, len(shown_ms), ms=shown_ms)
    adapt()
    frames, times = frames_of(path)
    real = [shown_ms[read_code(frame)[0]] / 1000 for frame in frames[: len(times)]]
    assert real == pytest.approx(times, abs=0.21) and real[-1] > 9


@pytest.mark.parametrize(("matrix", "full"), [("bt709", False), ("bt601", True)])
def test_colour_tags_are_heeded(adapt, tmp_path, matrix, full):
    lossless = {"codec": "libvpx-vp9", "options": {"lossless": "1"}}
    tagged = clip(tmp_path / "tagged.webm", 2, matrix=matrix, full=full, tag=True, **lossless)
    plain = clip(tmp_path / "plain.webm", 2, **lossless)
    adapt()
    errors = [
        np.abs(frames_of(path)[0][0] - draw(0).astype(int)).mean() for path in (tagged, plain)
    ]
    assert errors[0] < errors[1] + 0.5


def test_hdr_and_alpha_are_as_displayed(adapt, tmp_path):
    adapt()
    for path, displayed in looks.plant(tmp_path).items():
        assert np.array_equal(frames_of(path)[0][0], displayed), path


def test_each_video_of_a_record_has_its_own_times(adapt, tmp_path):
    plugin = mm_plugin.get_mm_plugin("qwen3_vl", "<|image_pad|>", "<|video_pad|>")
    processor = TINY["make_processor"]()
    processor.video_maxlen = 8
    videos = [clip(tmp_path / f"{frames}.mp4", frames) for frames in (100, 300, 50)]

    def written(contents, videos):
        messages = [{"role": "user", "content": content} for content in contents]
        done = plugin.process_messages(messages, [], videos, [], processor)
        return [message["content"] for message in done]

    first, second, third = (written(["<video>"], [video])[0] for video in videos)
    assert written(["<video><video>"], videos[:2]) == [first + first]
    adapt()
    contents = ["<video> or <video>?", "Both.", "And <video>?"]
    assert written(contents, videos) == [f"{first} or {second}?", "Both.", f"And {third}?"]
    assert written(["Hello", "Hi", "<video>"], videos[:1]) == ["Hello", "Hi", first]
    with pytest.raises(ValueError, match="does not match"):
        written(["<video>"], videos)


def test_bad_frames_take_their_neighbours(encode, adapt, tmp_path):
    frames = media.frame_list(tmp_path)
    theirs = encode(videos=[media.spoil(frames)])
    ledger = adapt()
    assert_same(encode(videos=[frames]), theirs)
    assert {line["kind"] for line in media.ledger_lines(ledger, "repair")} == {"frames_replaced"}


def test_lists_without_frames(encode, adapt, tmp_path, monkeypatch):
    adapt()
    for frames, error in (([], safe.EmptyVideoError), (["absent.jpg"] * 3, safe.DecodeError)):
        monkeypatch.delenv("QWEN_VL_SAFE_ON_UNREADABLE", raising=False)
        with pytest.raises(error):
            encode(videos=[frames])
        monkeypatch.setenv("QWEN_VL_SAFE_ON_UNREADABLE", "placeholder")
        assert encode(videos=[frames])["pixel_values_videos"].unique().numel() <= 3


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_placeholder_fits_tokens_counted_earlier(
    encode, adapt, files, tmp_path, monkeypatch, comes_back
):
    store, away = tmp_path / "store", tmp_path / "away"
    shutil.copytree(files, away if comes_back else store)
    photo, turned = str(files / "photo.jpg"), str(files / "rotated.mp4")
    theirs = encode([photo])["pixel_values"]
    ledger = adapt()
    monkeypatch.setenv("QWEN_VL_SAFE_ON_UNREADABLE", "placeholder")
    inputs = encode(
        [str(store / "turned.jpg"), photo],
        [str(store / "bt709.mp4"), *([] if comes_back else [turned])],
        meanwhile=lambda: away.rename(store) if comes_back else store.rename(away),
    )
    assert torch.equal(inputs["pixel_values"][-len(theirs) :], theirs)
    assert inputs["pixel_values"][: -len(theirs)].unique().numel() <= 3
    assert media.files_named(ledger, "repair") == {"turned.jpg", "bt709.mp4"}
