"""Runs the recipes of docs/frameworks.md as they are written, with this package and without."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.frameworks import media


@pytest.fixture(scope="session", autouse=True)
def _offline(tmp_path_factory):
    caches = tmp_path_factory.mktemp("caches")
    for name in [name for name in os.environ if name.startswith("QWEN_VL_SAFE_")]:
        del os.environ[name]
    os.environ.update(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        HF_HOME=str(caches / "huggingface"),
        MODELSCOPE_CACHE=str(caches / "modelscope"),
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        GRADIO_ANALYTICS_ENABLED="False",
        WANDB_MODE="disabled",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
    )
    torch.set_num_threads(1)  # it has read that variable already, and a fork of its threads hangs


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return media.plant(tmp_path_factory.mktemp("media"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    # By its path, since lmms-eval installs a package named "examples".
    tiny = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "tiny_qwen.py"))
    folder = tmp_path_factory.mktemp("model")
    processor = tiny["make_processor"]()
    processor.save_pretrained(folder)
    tiny["make_model"](processor).save_pretrained(folder)
    return folder
