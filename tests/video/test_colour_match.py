"""Another library's first frame may differ as honest conversions do, and no more."""

import av
import numpy as np
import pytest

from qwen_vl_safe._video.backends.libraries import look_alike
from qwen_vl_safe._video.pyav.convert import through_filter

BT709, BT601 = 1, 5


def converted(matrix, chroma_location, pixel_format):
    """A grey frame with stripes of strong colour on a tenth of it."""
    rgb = np.full((240, 320, 3), 128, np.uint8)
    for number, colour in enumerate([(220, 30, 30), (30, 200, 30), (30, 30, 220)] * 3):
        rgb[:24, 35 * number : 35 * number + 35] = colour
    frame = av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(format=pixel_format)
    frame.colorspace = matrix
    return through_filter(frame, chroma_location).to_ndarray()


@pytest.mark.parametrize("pixel_format", ["yuv420p10le", "yuv422p10le"])
def test_chroma_that_is_placed_otherwise_passes(pixel_format):
    left, centred = (converted(BT709, place, pixel_format) for place in ("left", "center"))
    assert np.abs(left.astype(int) - centred).max() > 20
    assert look_alike(left, centred)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
def test_a_wrong_matrix_fails_though_the_mean_hardly_moves(pixel_format):
    right, wrong = (converted(matrix, "left", pixel_format) for matrix in (BT709, BT601))
    assert np.abs(right.astype(int) - wrong).mean() < 2
    assert not look_alike(wrong, right)


def test_a_frame_smaller_than_a_block_is_judged_by_its_mean():
    frame = np.full((2, 6, 3), 100, np.uint8)
    assert look_alike(frame + 1, frame)
    assert not look_alike(frame + 9, frame)
