"""Pictures, layouts and sizes for comparing the kernels with the libraries."""

import numpy as np
import pytest
from hypothesis import strategies as st

from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Orientation

kernels = pytest.importorskip("qwen_vl_safe._kernels._native")
each_instruction_set = pytest.mark.parametrize("instruction_set", kernels.instruction_sets())

sides = st.integers(1, 9) | st.integers(1, 300) | st.sampled_from([28, 32, 64, 112, 224, 256])
sizes = st.builds(Size, sides, sides)
kinds = st.sampled_from(["noise", "extremes", "ramps", "stripes"])
layouts = st.tuples(
    st.sampled_from(["rgb", "rgbx", "planar", "padded rows", "bgr", "every other"]),
    st.just(Orientation()) | st.builds(Orientation, st.booleans(), st.booleans(), st.booleans()),
)


@st.composite
def size_pairs(draw):
    """Often one axis stays as it is, or nearly so, as in real use."""
    source = draw(sizes)
    near = (st.integers(max(1, side - 20), side + 20) | st.just(side) | sides for side in source)
    return source, Size(*map(draw, near))


def content(kind, height, width):
    chance = np.random.default_rng(height * width)
    if kind == "noise":
        return chance.integers(0, 256, (height, width, 3), np.uint8)
    if kind == "extremes":  # overshoots 0 and 255
        return chance.integers(0, 2, (height, width, 3), np.uint8) * np.uint8(255)
    steps = np.add.outer(np.arange(height) * (kind == "ramps"), np.arange(width))  # full of halves
    return np.repeat((steps % 256).astype(np.uint8)[..., None], 3, axis=2)


def laid_out(pixels, layout):
    """The same picture, as a view of other memory."""
    storage, orientation = layout
    height, width = orientation.size(Size(*pixels.shape[:2]))
    view = orientation.apply(
        {
            "rgb": lambda: np.empty((height, width, 3), np.uint8),
            "rgbx": lambda: np.full((height, width, 4), 77, np.uint8),
            "planar": lambda: np.empty((3, height, width), np.uint8).transpose(1, 2, 0),
            "padded rows": lambda: np.empty((height, width + 5, 3), np.uint8)[:, 5:],
            "bgr": lambda: np.empty((height, width, 3), np.uint8)[..., ::-1],
            "every other": lambda: np.empty((2 * height, 2 * width, 3), np.uint8)[1::2, 1::2],
        }[storage]()
    )
    view[..., :3] = pixels
    view.flags.writeable = False
    return view
