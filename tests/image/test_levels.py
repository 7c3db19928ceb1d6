"""Floats and 16-bit samples get the right scale, and a clip gets one."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import qwen_vl_safe as safe
from tests.support.calls import image, video

SIDE = 56
FADE = [0, 1, 2, 60, 120, 200]


def page():
    """Black lines on white, as floats from 0 to 1."""
    values = np.ones((SIDE, SIDE, 3), np.float32)
    values[8::9, 4:-4] = 0
    return values


def bicubic(values, side=112):
    planes = torch.from_numpy(values).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(planes, (side, side), mode="bicubic")[0]


def saved(values, kind):
    Image.fromarray(values).save(file := io.BytesIO(), kind)
    return file.getvalue()


def levels_of(frames, **options):
    loaded = video(frames, options, min_pixels=SIDE * SIDE)
    assert not loaded.repairs
    return loaded.frames.mean((1, 2, 3)).tolist()


def test_floats_just_over_one():
    values = page() * np.float32(1.0000002)
    assert values.max() > 1
    for source in (values, Image.fromarray(values[..., 0]), saved(values[..., 0], "TIFF")):
        assert np.array_equal(image(source)[0], page() * 255)


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("content", ["page", "noise"])
def test_a_bicubic_overshoot_is_clipped(white, content):
    noise = np.random.default_rng(0).integers(0, 2, (SIDE, SIDE, 3)).astype(np.float32)
    resized = bicubic(page() if content == "page" else noise)
    assert resized.max() > 1.1
    expected = resized.clip(0, 1).permute(1, 2, 0).numpy() * 255
    assert np.abs(np.asarray(image(resized * white)[0]) - expected).max() < 0.51


RAMP = np.tile(np.linspace(0, 1, SIDE, dtype=np.float32), (SIDE, 1))


@pytest.mark.parametrize(
    "values",
    [
        (RAMP - 0.45) / 0.225,
        (0.5 + RAMP / 2 - 0.45) / 0.225,
        2 * RAMP - 1,
        0.9 * RAMP - 0.3,
        255 * RAMP - 120,
        5000 * RAMP,
        9.6 * RAMP,
    ],
    ids=[
        "ImageNet",
        "ImageNet, bright",
        "-1 to 1",
        "low contrast",
        "less the mean",
        "mm",
        "metres",
    ],
)
def test_floats_that_fit_neither_range_are_refused(values):
    for source in (values, Image.fromarray(values)):
        with pytest.raises(safe.InvalidElementError, match="values run from"):
            image(source)
    with pytest.raises(safe.InvalidElementError, match="values run from"):
        video([values, values])


def test_whole_numbers_may_be_nearly_black():
    assert np.asarray(image(np.rint(RAMP * 9.6))[0]).max() == 10


def test_pixels_without_a_reading():
    holed = RAMP.copy()
    holed[:, 20], holed[:, 21] = np.nan, np.inf
    assert np.asarray(image(saved(holed, "TIFF"))[0])[0, [20, 21, -1], 0].tolist() == [0, 255, 255]
    with pytest.raises(safe.InvalidElementError, match="NaN"):
        image(holed)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy, list])
def test_a_fade_in_floats_has_one_scale(form, threads):
    fade = np.float32(FADE)[:, None, None, None] * np.ones((SIDE, SIDE, 3), np.float32)
    assert levels_of(form(fade), threads=threads) == FADE
    assert levels_of(form(fade / 255), threads=threads) == FADE
    assert levels_of(form(fade + np.float32(0.2)), threads=threads) == FADE


@pytest.mark.parametrize("form", [np.asarray, Image.fromarray, lambda each: saved(each, "PNG")])
@pytest.mark.parametrize(
    ("depths", "levels"),
    [([250, 260, 255, 25_700], [1, 1, 1, 100]), ([0, 1, 250, 255], [0, 1, 250, 255])],
)
def test_16_bit_frames_have_one_scale(form, depths, levels):
    frames = [form(np.full((SIDE, SIDE), depth, np.uint16)) for depth in depths]
    assert levels_of(frames, threads=2) == levels


def test_8_bit_frames_do_not_set_the_scale_of_floats():
    assert levels_of([np.full((SIDE, SIDE), 200, np.uint8), np.ones((SIDE, SIDE))]) == [200, 255]
