"""The frame kernel gives torch's bits, before rounding and after."""

import os
import platform

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from qwen_vl_safe._kernels.reference import TorchFrames
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._request.orientation import Orientation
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
from qwen_vl_safe._kernels import resize
from qwen_vl_safe._kernels.resize import FrameKernel, matching_frame_kernel

FASTEST = kernels.instruction_sets()[0]
ON_X86_LINUX = (platform.system(), platform.machine()) == ("Linux", "x86_64")
dtypes = st.sampled_from([np.float32, np.uint8])


def kernel_for(instruction_set):
    kernel = matching_frame_kernel(instruction_set)
    is_known_build = ON_X86_LINUX and torch.backends.cpu.get_cpu_capability() != "AVX512"
    if kernel is None and not is_known_build:
        pytest.skip("no variant matches this build of torch")
    return kernel


def by_torch(pixels, size):
    """In the layout that upstream's readers give, channels last."""
    frames = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2).float()
    return torch.nn.functional.interpolate(frames, size, mode="bicubic", antialias=True)[0]


def assert_like_torch(resizer, pixels, view, size, dtype=np.float32):
    right = by_torch(pixels, size).clamp(0, 255).round().byte().numpy().astype(dtype)
    resizer.resize_into(view, out := np.empty((3, *size), dtype))
    assert out.tobytes() == right.tobytes()


@pytest.mark.slow
@each_instruction_set
@settings(max_examples=300)
@given(kinds, size_pairs(), layouts, dtypes)
def test_any_sizes_and_layouts(instruction_set, kind, pair, layout, dtype):
    source, size = pair
    assume(size.width > 1 or size.height == source.height)  # torch differs from itself there
    pixels = content(kind, *source)
    assert_like_torch(kernel_for(instruction_set), pixels, laid_out(pixels, layout), size, dtype)


@pytest.mark.slow
@each_instruction_set
@settings(max_examples=300)
@given(size_pairs())
def test_before_rounding(instruction_set, pair):
    source, size = pair
    assume(min(*source, *size) > 1)
    kernel, pixels = kernel_for(instruction_set), content("noise", *source)
    kernel.run(pixels, out := np.empty((3, *size), np.float32), rounded=False)
    assert np.array_equal(out, by_torch(pixels, size)) and kernel.serves(source, size)


@settings(max_examples=200)
@given(size_pairs(), st.sampled_from([0, 1, 2, 4, 8, 16]), st.integers(0, 7))
def test_instruction_sets_agree_in_every_variant_and_at_any_alignment(pair, block, offset):
    source, size = pair
    pixels, results = content("noise", *source), []
    for instruction_set in kernels.instruction_sets():
        memory = np.full(3 * size.height * size.width + 8, -1, np.float32)
        out = memory[offset : offset - 8].reshape(3, *size)
        FrameKernel(instruction_set, block).run(pixels, out, rounded=False)
        assert (memory[:offset] == -1).all() and (memory[offset - 8 :] == -1).all()
        results.append(out.tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("size", [Size(640, 1152), Size(28, 56), Size(1092, 1920)])
def test_full_hd_upright_and_turned(size):
    kernel, pixels = kernel_for(FASTEST), content("noise", 1080, 1920)
    assert kernel.serves(Size(1080, 1920), size)
    assert_like_torch(kernel, pixels, pixels, size)
    turned = Orientation(transpose=True, flip_rows=True).apply(pixels)
    assert_like_torch(kernel, turned.copy(), turned, Size(*size[::-1]))


@pytest.mark.slow
@pytest.mark.skipif(not ON_X86_LINUX, reason="sets the x86 build's capability")
def test_torch_without_vector_instructions():
    code = "from tests.kernels.test_frame_kernel import *\n"
    code += (
        "assert matching_frame_kernel(FASTEST).unfused_block == 1\ntest_before_rounding(FASTEST)"
    )
    done = python("-c", code, env=os.environ | {"ATEN_CPU_CAPABILITY": "default"})
    assert done.returncode == 0, done.stderr


def test_a_variant_that_fails_at_these_sizes_leaves_them_to_torch():
    wrong = FrameKernel(FASTEST, 0 if kernel_for(FASTEST).unfused_block else 1)
    assert not wrong.serves(Size(720, 1280), Size(720, 400))
    assert not wrong.serves(Size(720, 1280), Size(200, 1280))
    pixels = content("ramps", 720, 1280)
    assert_like_torch(wrong, pixels, pixels, Size(200, 400))


def test_no_variant_is_taken_for_a_torch_that_is_one_bit_off(monkeypatch):
    unrounded = resize.unrounded
    monkeypatch.setattr(resize, "_matches_torch", resize._matches_torch.__wrapped__)
    monkeypatch.setattr(resize, "unrounded", lambda *both: np.nextafter(unrounded(*both), 0))
    assert matching_frame_kernel.__wrapped__(FASTEST) is None


@settings(max_examples=100)
@given(kinds, size_pairs(), layouts, dtypes)
def test_the_plain_path(kind, pair, layout, dtype):
    source, size = pair
    assume(size.width > 1)
    pixels = content(kind, *source)
    assert_like_torch(TorchFrames(), pixels, laid_out(pixels, layout), size, dtype)


def test_the_programs_torch_modes_change_nothing():
    kernel = kernel_for(FASTEST)
    for width, mode in enumerate(
        (torch.autocast("cpu"), torch.inference_mode(), torch.device("meta")), 301
    ):
        with mode:
            assert kernel.serves(Size(200, width), Size(200, 252))
