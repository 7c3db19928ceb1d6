"""The exact resize gives torch's bits at any scale, on any content."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen_vl_safe.resampling import banded
from qwen_vl_safe.resampling.resizer import Resizer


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
    Resizer().resize_into(pixels, out := np.empty((3, *size), dtype), exact=True)
    assert np.array_equal(out, right[0].clamp(0, 255).round().numpy())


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


def test_the_shortcut_is_in_use_and_needs_its_second_look(monkeypatch):
    assert banded.holds_here()
    monkeypatch.setattr(banded, "error_bound", lambda *_: 0.0)
    with pytest.raises(AssertionError):
        assert_exact(content("noise", 720, 1280), (640, 1152))


def test_a_build_that_breaks_the_premises_gets_plain_torch(monkeypatch):
    monkeypatch.setattr(banded, "resize_rows", lambda plane, down, out: out.fill(0))
    assert not banded.holds_here.__wrapped__()
    monkeypatch.setattr(banded, "holds_here", lambda: False)
    assert_exact(content("noise", 90, 120), (56, 84))
