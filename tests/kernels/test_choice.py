"""Which path is taken, and that the default output is the same on each."""

import shutil
import sysconfig

import numpy as np
import pytest
import torch

from qwen_vl_safe import Options
from qwen_vl_safe._cli.bench import synthetic
from qwen_vl_safe._image.resize import describe_resizing
from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._request.geometry import Size
from tests.support.calls import image, video


@pytest.fixture(scope="module")
def loads(tmp_path_factory):
    clip = tmp_path_factory.mktemp("choice") / "clip.mp4"
    synthetic.encode(clip, synthetic.footage(Size(360, 640), 8))
    photo = synthetic.texture(Size(427, 640))
    return [
        lambda **options: video(clip, options, max_pixels=120_000).frames,
        lambda **options: video([photo] * 2, options, max_pixels=120_000).frames,
        lambda **options: torch.from_numpy(np.array(image(photo, options)[0])).float(),
    ]


@pytest.mark.skipif(
    not shutil.which((sysconfig.get_config_var("CC") or "cc").split()[0]), reason="no C compiler"
)
def test_the_kernels_are_built_where_they_can_be():
    """The build is optional, so a fault in it would otherwise only skip their tests."""
    assert why_unavailable() is None
    assert describe_resizing(Options()).startswith("compiled kernels")


def test_turning_the_kernels_off_changes_no_bit(loads):
    assert "turned off" in describe_resizing(Options(kernels=False))
    for load in loads:
        assert torch.equal(load(), load(kernels=False))


@pytest.mark.parametrize("kernels", [True, False])
def test_fast_mode_keeps_its_bound(loads, kernels):
    for load in loads:
        assert (load() - load(resize="fast", kernels=kernels)).abs().mean() < 0.5
