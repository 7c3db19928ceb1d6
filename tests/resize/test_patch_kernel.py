"""The patch kernel against the layout spelt out in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.resize.pictures import content, kernels, laid_out, layouts

pytest.importorskip("qwen_vl_safe._resize._kernels")
from qwen_vl_safe._resize import patch_kernel, pillow_memory
from qwen_vl_safe._resize.patch_kernel import PatchShape, patches, table_of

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


channels = st.tuples(st.floats(0, 255, width=32), st.floats(1, 255, width=32))
any_side = st.builds(PatchShape, st.sampled_from([1, 2, 3, 6, 14, 16, 30, 32, 34]), small, small)


@settings(max_examples=200)
@given(any_side, st.integers(1, 2), small, small, layouts, st.tuples(*[channels] * 3))
def test_a_normalisation_gives_its_table(shape, count, rows, columns, layout, normalisation):
    height, width = rows * shape.block, columns * shape.block
    pixels, table = content("noise", count * height, width), table_of(normalisation)
    view = laid_out(pixels, layout).reshape(count, height, width, -1)
    ours = patches([view, Image.fromarray(pixels)], table, shape, 1, normalisation)
    both = pixels.reshape(count, height, width, 3), pixels[None]
    assert np.array_equal(ours, np.concatenate([by_numpy(each, shape, table) for each in both]))


@pytest.mark.parametrize("side", [14, 16])
@pytest.mark.parametrize("offset", [0, 1, 4])
def test_arithmetic_serves_an_aligned_target_and_stays_inside_it(side, offset):
    shape, normalisation = PatchShape(side, 2, 2), ((120.5, 66.3), (3.0, 7.0), (0.0, 255.0))
    pixels = content("noise", shape.block, shape.block)
    memory = np.full(4 * shape.values + 16, -1, np.float32)
    target = memory[offset:][: 4 * shape.values].reshape(4, -1)
    rgbx = np.dstack([pixels, pixels[..., 0]])
    written = kernels.write_image_patches(rgbx, normalisation, shape, target)
    assert written == (offset % 4 == 0 and "avx2" in kernels.instruction_sets())
    if written:
        assert np.array_equal(target, by_numpy(pixels[None], shape, table_of(normalisation)))
        target[:] = -1
    assert (memory == -1).all()
