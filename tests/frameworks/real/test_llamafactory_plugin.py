"""LLaMA-Factory's plugin in this process, first by itself and then adapted."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from llamafactory.data import mm_plugin

import qwen_vl_safe as safe
from qwen_vl_safe._frameworks import hooks
from qwen_vl_safe._frameworks.llamafactory.adapter import HOOKS
from tests.frameworks import media

TINY = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "tiny_qwen.py"))
FAMILIES = {"qwen2_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}
BUDGETS = {"image_max_pixels": 200**2, "image_min_pixels": 32**2, "video_max_pixels": 90**2}


@pytest.fixture(params=FAMILIES)
def encode(request):
    """Tokenises a record, calls ``meanwhile``, and returns the batch's inputs."""
    plugin = mm_plugin.get_mm_plugin(request.param, "<|image_pad|>", "<|video_pad|>")
    processor = TINY["make_processor"](FAMILIES[request.param])
    vars(processor).update(BUDGETS)

    def run(images=(), videos=(), meanwhile=lambda: None):
        images, videos = list(images), [v[:] for v in videos]  # the host appends to a list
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


def test_good_media_keep_their_tokens_and_bits(encode, adapt, files, tmp_path):
    images = list(map(str, media.plant_image_kinds(tmp_path)))
    videos = [str(files / "bt709.mp4"), str(files / "rotated.mp4"), media.frame_list(tmp_path, 5)]
    theirs = [encode(images), *(encode(images[:1], [video]) for video in videos)]
    ledger = adapt()
    ours = [encode(images), *(encode(images[:1], [video]) for video in videos)]
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair)
    assert {line["event"] for line in media.ledger_lines(ledger)} == {"loaded"}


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
    photo, clip = str(files / "photo.jpg"), str(files / "rotated.mp4")
    theirs = encode([photo])["pixel_values"]
    ledger = adapt()
    monkeypatch.setenv("QWEN_VL_SAFE_ON_UNREADABLE", "placeholder")
    inputs = encode(
        [str(store / "turned.jpg"), photo],
        [str(store / "bt709.mp4"), *([] if comes_back else [clip])],
        meanwhile=lambda: away.rename(store) if comes_back else store.rename(away),
    )
    assert torch.equal(inputs["pixel_values"][-len(theirs) :], theirs)
    assert inputs["pixel_values"][: -len(theirs)].unique().numel() <= 3
    assert media.files_named(ledger, "repair") == {"turned.jpg", "bt709.mp4"}
