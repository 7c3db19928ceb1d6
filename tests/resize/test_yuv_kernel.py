"""The YUV kernel gives swscale's pixels, or leaves the frame to it."""

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen_vl_safe._video.backends.pyav.converter import Converter
from tests.resize.pictures import kernels

pytestmark = pytest.mark.skipif("avx2" not in kernels.instruction_sets(), reason="needs AVX2")

BT709, UNSPECIFIED, BT601, BT2020 = 1, 2, 5, 9


def noise(height, width, format_name, colorspace, color_range):
    frame, chance = av.VideoFrame(width, height, format_name), np.random.default_rng(height * width)
    frame.colorspace, frame.color_range = colorspace, color_range
    for plane in frame.planes:
        plane.update(chance.bytes(plane.buffer_size))
    return frame


@settings(max_examples=300)
@given(
    st.integers(2, 80) | st.integers(1, 40).map(lambda half: 2 * half),
    st.integers(2, 300) | st.integers(1, 150).map(lambda half: 2 * half),
    st.sampled_from(["yuv420p", "yuv420p", "yuvj420p", "yuv422p"]),
    st.sampled_from([BT709, UNSPECIFIED, 4, BT601, 6, 7, BT2020, 10]),
    st.integers(0, 2),
)
def test_any_frame(height, width, format_name, colorspace, color_range):
    frame = noise(height, width, format_name, colorspace, color_range)
    ours = Converter(kernels=True).pixels(frame)
    assert np.array_equal(ours, Converter().pixels(frame))


@pytest.mark.parametrize("pyavs_own_colours", [False, True])
@pytest.mark.parametrize("color_range", [0, 1, 2])
@pytest.mark.parametrize("colorspace", [BT709, UNSPECIFIED, BT601, BT2020])
def test_it_takes_the_usual_frames(colorspace, color_range, pyavs_own_colours):
    frame = noise(480, 854, "yuv420p", colorspace, color_range)
    ours = Converter(pyavs_own_colours=pyavs_own_colours, kernels=True).pixels(frame)
    assert ours.transpose(2, 0, 1).flags.c_contiguous  # swscale's are interleaved
    assert np.array_equal(ours, Converter(pyavs_own_colours=pyavs_own_colours).pixels(frame))


@pytest.mark.parametrize(
    ("spoilt", "message"),
    [
        ({"y": np.zeros((4, 31), np.uint8)}, "does not fit"),
        ({"u": np.zeros((1, 16), np.uint8)}, "does not fit"),
        ({"v": np.zeros((2, 32), np.uint8)[:, ::2]}, "rows of uint8"),
        ({"v": np.zeros((2, 16), np.float32)}, "rows of uint8"),
        ({"factors": (1 << 20,) * 6}, "short"),
        ({"target": np.zeros((4, 32, 3), np.uint8)}, "planar"),
        ({"target": np.zeros((3, 4, 14), np.uint8).transpose(1, 2, 0)}, "narrow"),
    ],
)
def test_bad_arguments(spoilt, message):
    chroma, target = np.zeros((2, 16), np.uint8), np.zeros((3, 4, 32), np.uint8).transpose(1, 2, 0)
    good = {"y": np.zeros((4, 32), np.uint8), "u": chroma, "v": chroma, "factors": (0,) * 6}
    assert kernels.yuv_to_rgb(*good.values(), target)
    with pytest.raises((ValueError, OverflowError), match=message):
        kernels.yuv_to_rgb(*{**good, "target": target, **spoilt}.values())
