"""Installing the plug-in must cost a vLLM nothing, even one that it does not fit."""

import importlib.metadata
import os

import pytest

from qwen_vl_safe._frameworks.vllm import plugin
from tests.support.calls import python

PROGRAM = """
import importlib.metadata, sys
(entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="qwen_vl_safe")
entry.load()()
from vllm.multimodal import video
print(sorted(video.loaders), {"torch", "av", "PIL", "numpy"} & set(sys.modules))
from qwen_vl_safe._frameworks.vllm.plugin import misfit
print(misfit())
for loader in list(video.loaders.values())[:1]:
    try:
        loader.load_bytes(b"")
    except Exception as error:
        print(type(error).__name__, error)
"""
REGISTRY = """
import functools, types
VIDEO_LOADER_REGISTRY = types.SimpleNamespace(
    register=lambda name: functools.partial(loaders.__setitem__, name)
)
"""


def under_an_older_vllm(folder, source):
    if not importlib.metadata.entry_points(group=plugin.GROUP, name=plugin.NAME):
        pytest.skip("the package is not installed")
    (package := folder / "vllm" / "multimodal").mkdir(parents=True)
    for each in (package, package.parent):
        (each / "__init__.py").touch()
    (package / "video.py").write_text(f"loaders = {{}}\n{source}")
    done = python("-c", PROGRAM, env={**os.environ, "PYTHONPATH": str(folder)})
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_a_vllm_without_the_registry_is_left_alone(tmp_path):
    missing = "it has no vllm.multimodal.video.VIDEO_LOADER_REGISTRY"
    assert under_an_older_vllm(tmp_path, "") == ["[] set()", missing]


def test_a_loader_that_does_not_fit_says_so_only_when_it_is_used(tmp_path):
    registered, misfit, error = under_an_older_vllm(tmp_path, REGISTRY)
    assert registered == "['safe_as_trained', 'safe_qwen2_vl', 'safe_qwen3_vl'] set()"
    assert misfit == "it has no vllm.multimodal.video.Qwen3VLVideoBackend"
    assert error.startswith("BackendUnavailableError safe_qwen3_vl does not fit this version")
