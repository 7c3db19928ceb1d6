"""A caller's script under mypy strict gets real types from every public name."""

import re

import pytest

import qwen_vl_safe as safe
from tests.support.calls import ROOT, python

CALLER = """
from collections.abc import Iterator
from typing import Any

from numpy import float32
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor
from torch.nn import Linear
from transformers import BatchFeature
from typing_extensions import assert_type

import qwen_vl_safe as s
from qwen_vl_safe import VideoKwargs, VideoMetadata

part: dict[str, Any] = {}
chat: list[dict[str, Any]] = []
Images = list[Image] | None
Pair = tuple[Tensor, VideoMetadata]

assert_type(s.fetch_image(part), Image)
assert_type(s.fetch_video(part), Tensor)
assert_type(s.fetch_video(part, 16, True), tuple[Tensor, float])
assert_type(s.fetch_video(part, return_video_sample_fps=True), tuple[Tensor, float])
assert_type(s.fetch_video(part, return_video_metadata=True), Pair)
assert_type(s.fetch_video(part, 16, True, return_video_metadata=True), tuple[Pair, float])
assert_type(s.fetch_video(part, 16, False, True)[1]["frames_indices"], list[int])
assert_type(s.process_vision_info(chat), tuple[Images, list[Tensor] | None])
assert_type(s.process_vision_info(chat, True), tuple[Images, list[Tensor] | None, VideoKwargs])
assert_type(s.process_vision_info(chat, return_video_metadata=True)[1], list[Pair] | None)
assert_type(
    s.process_vision_info(chat, return_video_kwargs=True, return_video_metadata=True),
    tuple[Images, list[Pair] | None, VideoKwargs],
)
assert_type(s.fetch_audio(part), NDArray[float32])
assert_type(s.process_audio_info(chat, True), list[NDArray[float32]] | None)
assert_type(s.process_mm_info(chat, True), tuple[Any, ...])
assert_type(s.extract_vision_info(chat), list[dict[str, Any]])
assert_type(s.smart_resize(1, 1), tuple[int, int])
assert_type(s.vision_process.FPS, float)
assert_type(s.load_vision(chat, image_patch_size=16).video_metadata, list[VideoMetadata])
assert_type(s.count_vision_tokens(chat, image_patch_size=16), list[int])
assert_type(s.fetch_frames("a.mp4", [0.0]).data, Tensor)
with s.open_video("a.mp4", options=s.Options(threads=1)) as video:
    assert_type(video.read([0]), s.Frames)
    assert_type(video.seconds, list[float])
assert_type(s.SafeDataset(["a"])[0], str)
assert_type(s.safe_map(len, ["a"]), Iterator[int])
assert_type(s.check_dataset("a.jsonl"), Iterator[s.Finding])
s.install()
inputs = s.prepare_inputs(object(), chat)
assert_type(inputs, BatchFeature)
reveal_type(inputs)
assert_type(s.Collator(object())([inputs]), BatchFeature)
assert_type(s.ChatDataset("a.jsonl", object()).lengths, list[int])
assert_type(s.accept_compact(Linear(1, 1), object()), Linear)

# Strict mode objects to an ignore that is not needed, so each of these must be an error.
from qwen_vl_safe import fetch_vidoe  # type: ignore[attr-defined]
s.Options(resize="quick")  # type: ignore[arg-type]
s.fetch_video(part, return_video_metadata=True)[1]["fsp"]  # type: ignore[typeddict-item]
"""


def test_the_script_uses_every_public_function():
    functions = {name for name in safe.__all__ if name.islower()}
    assert functions <= set(re.findall(r"\bs\.(\w+)\(", CALLER))


@pytest.mark.slow
def test_a_callers_script_under_mypy_strict(tmp_path):
    pytest.importorskip("mypy")
    pytest.importorskip("transformers")
    (script := tmp_path / "caller.py").write_text(CALLER)
    (settings := tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nmypy_path = {ROOT}\nfollow_imports = silent\n"
        f"cache_dir = {ROOT / '.mypy_cache' / 'caller'}\n"
    )
    done = python("-m", "mypy", "--config-file", settings, script, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r'Revealed type is "transformers\..*BatchFeature', done.stdout)
