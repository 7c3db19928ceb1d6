import re
from dataclasses import replace

import pytest
import torch

import qwen_vl_safe as safe
from tests.support.calls import chat, video
from tests.support.encoding import encode


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("frames") / "clip.mp4"
    encode(path, range(100), size=(224, 112))
    return str(path)


def test_they_are_sized_as_the_file_would_be_and_keep_their_times(path):
    whole = video(path, nframes=4, min_pixels=None)
    with safe.open_video(path) as opened:
        frames = opened.read(whole.indices)
    loaded = video(frames, min_pixels=None)
    assert torch.equal(loaded.frames, whole.frames)
    times = [index / loaded.metadata["fps"] for index in loaded.indices]
    assert times == pytest.approx(frames.seconds)
    assert loaded.sample_fps == pytest.approx(3 / frames.seconds[-1])


@pytest.mark.parametrize(
    ("seconds", "stamps"), [([300, 301, 310], ["300.5", "310.0"]), ([7], ["7.0"])]
)
def test_the_model_is_told_their_times(path, seconds, stamps):
    pytest.importorskip("transformers")
    from examples.tiny_qwen import make_processor

    frames = replace(safe.fetch_frames(path, [0] * len(seconds)), seconds=seconds)
    processor, messages = make_processor(), chat({"type": "video", "video": frames})
    text = processor.decode(safe.prepare_inputs(processor, messages)["input_ids"][0])
    assert re.findall(r"<([\d.]+) seconds>", text) == stamps


@pytest.mark.parametrize("seconds", [[0.0], [0.0, float("nan")], None])
def test_wrong_times_are_refused(path, seconds):
    with pytest.raises(safe.InvalidElementError, match="time in seconds"):
        video(replace(safe.fetch_frames(path, [0, 1]), seconds=seconds))
