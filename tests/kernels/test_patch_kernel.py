"""The patch kernel against the layout spelt out in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.kernels.pictures import content, laid_out, layouts

pytest.importorskip("qwen_vl_safe._kernels._native")
from qwen_vl_safe._kernels import patches as patch_kernel
from qwen_vl_safe._kernels import pillow_memory
from qwen_vl_safe._kernels.patches import PatchShape, patches

TABLE = np.random.default_rng(0).random((3, 256), np.float32)
small = st.integers(1, 3)
shapes = st.builds(PatchShape, st.sampled_from([1, 3, 14, 16]), small, small)


def by_numpy(frames, shape, table=TABLE):
    side, merge, depth = shape
    frames = np.concatenate([frames, frames[-1:].repeat(-len(frames) % depth, 0)])
    rows, columns = (length // shape.block for length in frames.shape[1:3])
    values = table[np.arange(3), frames]
    values = values.reshape(-1, depth, rows, merge, side, columns, merge, side, 3)
    return values.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, shape.values)


@settings(max_examples=200)
@given(shapes, st.integers(1, 5), small, small, layouts, st.booleans())
def test_any_shapes_and_layouts(shape, count, rows, columns, layout, lent):
    height, width = rows * shape.block, columns * shape.block
    pixels = content("noise", count * height, width)
    frames = pixels.reshape(count, height, width, 3)
    view = laid_out(pixels, layout).reshape(count, height, width, -1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patch_kernel, "_VALUES_PER_THREAD", 1)
        if not lent:
            patch.setattr(pillow_memory, "_lends_correctly", lambda: False)
            patch.setattr(pillow_memory, "_BAND_PIXELS", 1)
        ours = patches([view, Image.fromarray(pixels)], TABLE, shape, threads=2)
    right = np.concatenate([by_numpy(frames, shape), by_numpy(pixels[None], shape)])
    assert np.array_equal(ours, right)


any_side = st.builds(PatchShape, st.sampled_from([1, 2, 3, 6, 14, 16, 30, 32, 34]), small, small)
