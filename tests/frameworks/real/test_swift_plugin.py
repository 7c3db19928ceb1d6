"""ms-swift's own loaders under the allow-lists."""

import os
from unittest import mock

import numpy as np
import pytest
from swift.template import vision_utils

from qwen_vl_safe import LimitError
from qwen_vl_safe._frameworks.swift.adapter import HOOKS
from tests.frameworks.adapting import applied, assert_held_to_the_lists
from tests.support.encoding import encode

LOADERS = {
    "load_image": lambda source: np.array(vision_utils.load_image(source)),
    "load_file": lambda source: np.array(vision_utils.load_file(source).getbuffer()),
    "load_audio": lambda source: vision_utils.load_audio(source, 16000),
    "load_vllm_video": lambda source: vision_utils.load_vllm_video(source, 2)[0],
}


@pytest.mark.parametrize("name", LOADERS)
def test_allow_lists(name, files, tmp_path):
    encode(clip := tmp_path / "clip.mp4", range(25), audio=1)
    if name == "load_vllm_video":
        pytest.importorskip("cv2")
    file = files / "photo.jpg" if name == "load_image" else clip
    with applied(HOOKS):
        assert_held_to_the_lists(LOADERS[name], file, tmp_path)


def test_a_name_below_its_root_folder(files, tmp_path):
    with applied(HOOKS), mock.patch.dict(os.environ, ROOT_IMAGE_DIR=str(files)):
        os.environ["QWEN_VL_SAFE_ALLOWED_FOLDERS"] = str(files)
        assert vision_utils.load_file("bt709.mp4").read() == (files / "bt709.mp4").read_bytes()
        os.environ["QWEN_VL_SAFE_ALLOWED_FOLDERS"] = os.getcwd()
        with pytest.raises(LimitError, match="allowed_folders"):
            vision_utils.load_file("bt709.mp4")
