"""The extension refuses whatever would take it outside its buffers."""

import sys

import numpy as np
import pytest

from tests.kernels.pictures import kernels

SOURCE = np.zeros((20, 30, 3), np.uint8)
TABLE = np.zeros((3, 256), np.float32)


def planar(height=10, width=12, dtype=np.float32):
    return np.zeros((3, height, width), dtype).transpose(1, 2, 0)


def read_only(array):
    array.flags.writeable = False
    return array


def as_torch(source=SOURCE, target=None, block=4, rounded=True, loops="portable"):
    kernels.resize_as_torch(loops, source, planar() if target is None else target, block, rounded)


def as_pillow(source=SOURCE, target=None, band=(0, 20, 0, 10), loops="portable"):
    kernels.resize_as_pillow(loops, source, planar() if target is None else target, band, False)


def patches(frames=SOURCE[None], table=TABLE, shape=(5, 2, 2), target=None):
    target = np.zeros((24, 150), np.float32) if target is None else target
    kernels.write_patches(frames, table, shape, target)


def test_the_arguments_that_the_others_spoil_are_good_and_are_let_go():
    before = sys.getrefcount(SOURCE)
    for call in (as_torch, as_pillow, patches):
        call()
    with pytest.raises(ValueError):
        as_torch(block=3)
    assert sys.getrefcount(SOURCE) == before


@pytest.mark.parametrize("resize", [as_torch, as_pillow])
@pytest.mark.parametrize(
    ("spoilt", "message"),
    [
        ({"loops": "sse9"}, "instruction set"),
        ({"loops": None}, "instruction set"),
        ({"source": b"bytes"}, "not a NumPy array"),
        ({"source": np.uint8(1)}, "not a NumPy array|dimensions"),
        ({"source": SOURCE[0]}, "dimensions"),
        ({"source": SOURCE[:0]}, "empty"),
        ({"source": SOURCE[..., :2]}, "channels"),
        ({"source": SOURCE.astype(np.int8)}, "uint8 or float32"),
        ({"source": SOURCE.astype(np.float32)}, "must hold uint8"),
        ({"source": np.broadcast_to(SOURCE[:, :1], (20, 1 << 40, 3))}, "too long"),
        ({"target": read_only(planar())}, "read-only"),
        ({"target": planar(dtype=np.float64)}, "uint8 or float32"),
        ({"target": planar(dtype=np.dtype(np.float32).newbyteorder())}, "byte order"),
        ({"target": np.zeros(1441, np.uint8)[1:].view(np.float32).reshape(10, 12, 3)}, "aligned"),
        ({"target": planar()[:, ::-1]}, "planar"),
        ({"target": np.zeros((10, 12, 3), np.uint8)}, "planar"),
        ({"target": np.zeros((10, 12, 4), np.float32)}, "planar"),
        ({"target": SOURCE.reshape(3, 20, 30).transpose(1, 2, 0)}, "overlap"),
    ],
)
def test_bad_pictures(resize, spoilt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        resize(**spoilt)


@pytest.mark.parametrize(
    ("call", "spoilt", "message"),
    [
        (as_torch, {"block": -4}, "power of two"),
        (as_torch, {"target": planar(dtype=np.uint8), "rounded": False}, "float32"),
        (as_torch, {"target": np.zeros((10, 12, 4), np.uint8)}, "planar"),
        (as_pillow, {"band": (0, 19, 0, 10)}, "outside"),
        (as_pillow, {"band": (-1, 20, 0, 10)}, "outside"),
        (as_pillow, {"band": (0, 20, sys.maxsize, 10)}, "outside"),
        (as_pillow, {"band": (0, -sys.maxsize, 0, 10)}, "outside"),
        (as_pillow, {"band": (0, 21, 0, 10)}, "lacks rows"),
        (as_pillow, {"band": (1, 21, 0, 10)}, "lacks rows"),
        (patches, {"table": TABLE[:, :255]}, "table"),
        (patches, {"table": TABLE.astype(np.uint8)}, "table"),
        (patches, {"table": np.zeros((256, 3), np.float32).T}, "table"),
        (patches, {"shape": (0, 2, 2)}, "out of range"),
        (patches, {"shape": (5, sys.maxsize, 2)}, "out of range"),
        (patches, {"shape": (5, 4, 2)}, "divide"),
        (patches, {"target": np.zeros((23, 150), np.float32)}, "row for each patch"),
        (patches, {"target": np.zeros((24, 150), np.uint8)}, "row for each patch"),
        (patches, {"target": np.zeros((24, 150), np.float32)[::-1]}, "contiguous"),
        (patches, {"frames": np.broadcast_to(SOURCE, (1 << 50, 20, 30, 3))}, "row for each"),
    ],
)
def test_bad_settings(call, spoilt, message):
    with pytest.raises(ValueError, match=message):
        call(**spoilt)


def test_arrow_data_of_another_kind():
    with pytest.raises(ValueError):
        kernels.arrow_pixels(None, None)
    pyarrow = pytest.importorskip("pyarrow")
    pixels = pyarrow.array([[1, 2, 3, 4]] * 3, pyarrow.list_(pyarrow.uint8(), 4))
    assert kernels.arrow_pixels(*pixels.__arrow_c_array__())[1] == 3
    for array in (pyarrow.array([1, 2]), pyarrow.array([[1, 2, 3, 4]]), pixels[1:]):
        with pytest.raises(ValueError, match="four bytes"):
            kernels.arrow_pixels(*array.__arrow_c_array__())
