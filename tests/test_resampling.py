"""The exact resize gives torch's or Pillow's bits at any scale, on any content."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._resize import estimate, like_pillow, like_torch
from qwen_vl_safe._resize.resizer import resize_8bit, resize_image_8bit, resize_into
from qwen_vl_safe._resize.scratch import Scratch


def content(kind, height, width):
    chance = np.random.default_rng(height * width)
    if kind == "noise":
        return chance.integers(0, 256, (height, width, 3), np.uint8)
    if kind == "extremes":
        return chance.integers(0, 2, (height, width, 3), np.uint8) * np.uint8(255)
    steps = np.add.outer(np.arange(height) * (kind == "ramps"), np.arange(width))  # full of halves
    return np.repeat((steps % 256).astype(np.uint8)[..., None], 3, axis=2)


def assert_exact(pixels, size, dtype=np.float32):
    frame = torch.from_numpy(pixels.copy()).permute(2, 0, 1)[None].float()
    right = torch.nn.functional.interpolate(frame, size, mode="bicubic", antialias=True)
    resize_into(pixels, out := np.empty((3, *size), dtype), True, Scratch())
    assert out.tobytes() == right[0].clamp(0, 255).round().byte().numpy().astype(dtype).tobytes()


def assert_like_pillow(pixels, size):
    image = Image.fromarray(pixels)
    right = np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC))
    assert np.array_equal(like_pillow.resize(image, size, Scratch()), right)


sides = st.integers(1, 400) | st.sampled_from([28, 56, 112, 224, 448])
targets = st.integers(2, 400) | st.sampled_from([28, 56, 112, 224, 448])


@settings(max_examples=500)
@given(
    st.sampled_from(["noise", "extremes", "ramps", "stripes"]),
    sides,
    sides,
    targets,
    targets,
    st.sampled_from([np.float32, np.uint8]),
)
def test_any_sizes(kind, height, width, new_height, new_width, dtype):
    assert_exact(content(kind, height, width), (new_height, new_width), dtype)


@pytest.mark.parametrize("size", [(640, 1152), (280, 504), (1080, 1904), (1092, 1920)])
def test_full_hd_upright_and_turned(size):
    pixels = content("noise", 1080, 1920)
    assert_exact(pixels, size)
    assert_exact(pixels.swapaxes(0, 1)[::-1], size[::-1])


@pytest.mark.parametrize("size", [(352, 640), (360, 616), (28, 56)])
def test_planar_pixels_and_single_passes(size):
    planes = content("noise", 360, 640).transpose(2, 0, 1).copy()
    assert_exact(planes.transpose(1, 2, 0), size)


def test_the_shortcut_is_in_use_and_needs_its_second_look(monkeypatch):
    assert like_torch.holds_here()
    monkeypatch.setattr(estimate, "error_bound", lambda *_: -1.0)
    with pytest.raises(AssertionError):
        assert_exact(content("noise", 720, 1280), (640, 1152))


def test_a_build_that_breaks_the_premises_gets_plain_torch(monkeypatch):
    transposed = estimate._transposed
    monkeypatch.setattr(estimate, "_transposed", lambda *both: transposed(*both).half().float())
    assert not like_torch.holds_here.__wrapped__()
    monkeypatch.setattr(like_torch, "holds_here", lambda: False)
    assert_exact(content("noise", 90, 120), (56, 84))


@settings(max_examples=300)
@given(st.sampled_from(["noise", "extremes", "ramps", "stripes"]), sides, sides, targets, targets)
def test_like_pillow_wherever_its_trial_passes(kind, height, width, new_height, new_width):
    size = Size(new_height, new_width)
    assume(like_pillow.agrees(Size(height, width), size))
    assert_like_pillow(content(kind, height, width), size)


@pytest.mark.parametrize("size", [Size(704, 1280), Size(384, 704), Size(728, 1288), Size(360, 640)])
@pytest.mark.parametrize("kind", ["noise", "ramps"])
def test_like_pillow_at_everyday_sizes(kind, size):
    assert like_pillow.agrees(Size(720, 1280), size)
    assert_like_pillow(content(kind, 720, 1280), size)


def test_the_host_programs_torch_modes_change_nothing():
    pixels = content("noise", 200, 300)
    resize_into(pixels, right := np.empty((3, 168, 252), np.float32), True, Scratch())
    for mode in (torch.autocast("cpu"), torch.inference_mode(), torch.device("meta")):
        with mode:
            resize_into(pixels, out := np.zeros_like(right), True, Scratch())
        assert np.array_equal(out, right)


@settings(max_examples=200)
@given(sides, sides, targets, targets)
def test_a_fourth_channel_changes_no_8_bit_result(height, width, new_height, new_width):
    pixels, size = content("noise", height, width), Size(new_height, new_width)
    resized = resize_image_8bit(Image.fromarray(pixels), size, Scratch())
    assert np.array_equal(resized[..., :3], resize_8bit(pixels, size, Scratch()))
