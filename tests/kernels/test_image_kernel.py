"""The image kernel gives Pillow's bits."""

import gc
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from qwen_vl_safe._request.geometry import Size
from tests.kernels.pictures import (
    content,
    each_instruction_set,
    kernels,
    kinds,
    laid_out,
    layouts,
    size_pairs,
)
from tests.support.calls import python

pytest.importorskip("qwen_vl_safe._kernels._native")
from qwen_vl_safe._kernels import pillow_memory
from qwen_vl_safe._kernels import resize as image_kernel
from qwen_vl_safe._kernels.resize import matching_image_kernel

FASTEST = kernels.instruction_sets()[0]


def by_pillow(pixels, size):
    return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BICUBIC))


def assert_like_pillow(pixels, size, instruction_set=FASTEST):
    kernel, image = matching_image_kernel(instruction_set), Image.fromarray(pixels)
    right = by_pillow(pixels, size)
    for still in (image, pixels):
        assert np.array_equal(kernel.resize(still, size), right)
        assert np.array_equal(kernel.resize_to_pixels(still, size)[..., :3], right)


@each_instruction_set
@settings(max_examples=300)
@given(kinds, size_pairs())
def test_any_sizes(instruction_set, kind, pair):
    assert_like_pillow(content(kind, *pair[0]), pair[1], instruction_set)


@each_instruction_set
@settings(max_examples=200)
@given(kinds, size_pairs(), layouts, st.sampled_from(["rgbx", np.uint8, np.float32]))
def test_any_layouts(instruction_set, kind, pair, layout, output):
    source, size = pair
    pixels = content(kind, *source)
    if output == "rgbx":
        out = np.empty((*size, 4), np.uint8)
    else:
        out = np.empty((3, *size), output).transpose(1, 2, 0)
    band = (0, source.height, 0, size.height)
    down_first = matching_image_kernel(instruction_set).down_first(source, size)
    kernels.resize_as_pillow(instruction_set, laid_out(pixels, layout), out, band, down_first)
    assert np.array_equal(out[..., :3], by_pillow(pixels, size))


@settings(max_examples=150)
@given(size_pairs(), st.integers(1, 40))
def test_in_bands_where_pillow_lends_no_memory(pair, rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pillow_memory, "_lends_correctly", lambda: False)
        patch.setattr(pillow_memory, "_BAND_PIXELS", 1)
        patch.setattr(image_kernel, "_LEAST_BAND_ROWS", rows)
        assert_like_pillow(content("noise", *pair[0]), pair[1])


@pytest.mark.parametrize(
    ("source", "size"),
    [
        (Size(1080, 1920), Size(1092, 1932)),
        (Size(1920, 1080), Size(1316, 728)),
        (Size(2200, 2000), Size(2208, 1984)),  # more than one of Pillow's blocks of memory
        (Size(2200, 2000), Size(28, 28)),
        (Size(9000, 60), Size(8988, 56)),
        (Size(9000, 60), Size(2800, 28)),
        (Size(60, 9000), Size(28, 2800)),
        (Size(65_536, 2), Size(1, 3)),
        (Size(2, 65_536), Size(3, 65_000)),
        (Size(2, 70_000), Size(3, 100)),  # too long for the kernel
    ],
)
def test_large_and_long_images(source, size):
    assert_like_pillow(content("noise", *source), size)


@pytest.mark.parametrize("size", [Size(20, 30), Size(28, 28)])
def test_the_result_is_an_ordinary_image_of_its_own(size):
    image = Image.new("RGB", (30, 20), "red")
    resized = matching_image_kernel(FASTEST).resize(image, size)
    assert resized.convert("RGBA").getpixel((3, 3)) == (255, 0, 0, 255)
    resized.load()[0, 0] = (1, 2, 3)
    resized.putalpha(9)
    assert resized.getpixel((0, 0)) == (1, 2, 3, 9) and image.getpixel((0, 0)) == (255, 0, 0)


def test_pixels_outlive_their_image():
    image = Image.new("RGB", (300, 200), (1, 2, 3))
    pixels = pillow_memory.pixels_of(image)
    image.close()
    del image
    gc.collect()
    Image.new("RGB", (300, 200), "white")
    assert (pixels[..., :3] == (1, 2, 3)).all()


@pytest.mark.skipif(not hasattr(Image, "fromarrow"), reason="needs Pillow's Arrow interface")
def test_an_image_that_has_borrowed_its_memory():
    pixels = content("noise", 40, 50)
    borrower = Image.fromarrow(Image.fromarray(pixels), "RGB", (50, 40))
    resized = matching_image_kernel(FASTEST).resize(borrower, Size(28, 56))
    assert np.array_equal(resized, by_pillow(pixels, Size(28, 56)))


@pytest.mark.slow
def test_other_settings_of_pillows_allocator():
    code = "from tests.kernels.test_image_kernel import *\n"
    code += "assert_like_pillow(content('noise', 301, 203), Size(280, 197))"
    done = python(
        "-c", code, env=os.environ | {"PILLOW_ALIGNMENT": "64", "PILLOW_BLOCK_SIZE": "8k"}
    )
    assert done.returncode == 0, done.stderr


def test_no_variant_is_taken_for_a_pillow_that_resizes_otherwise(monkeypatch):
    resize = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda image, size, _: resize(image, size, 1))
    assert matching_image_kernel.__wrapped__(FASTEST) is None
