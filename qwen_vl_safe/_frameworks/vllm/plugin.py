"""The entry point that vLLM calls, and whether the installed vLLM has what the loaders need.

vLLM calls it in every one of its processes, whether or not a loader of ours is ever named. So it
only adds three names to a registry, and the loaders are imported with the first video.
"""

from __future__ import annotations

import ast
import importlib
import importlib.metadata
import logging
import os
from pathlib import Path
from typing import Any

from qwen_vl_safe._frameworks.hooks import locate
from qwen_vl_safe.errors import BackendUnavailableError, summary_of

GROUP, NAME = "vllm.general_plugins", "qwen_vl_safe"
QWEN3, QWEN2, AS_TRAINED = "safe_qwen3_vl", "safe_qwen2_vl", "safe_as_trained"

_VIDEO = "vllm.multimodal.video"
_NEEDS = {
    _VIDEO: ("VIDEO_LOADER_REGISTRY", "Qwen3VLVideoBackend", "Qwen2VLVideoBackend"),
    "vllm.multimodal.video_decoders": (
        *("VideoSourceMetadata", "VideoTargetMetadata"),
        *("charge_sampled_frames", "check_frame_pixel_limit"),
    ),
}
_logger = logging.getLogger("qwen_vl_safe")


def register() -> None:
    try:
        registry = importlib.import_module(_VIDEO).VIDEO_LOADER_REGISTRY
        for name in (QWEN3, QWEN2, AS_TRAINED):
            registry.register(name)(_loader_named(name))
    except Exception as error:  # it would stop a vLLM whose user may never have asked for us
        _logger.info("the video loaders do not fit this vLLM: %s", summary_of(error))


def _loader_named(name: str) -> type:
    class SafeVideoLoader:
        @classmethod
        def load_bytes(
            cls, data: bytes, /, num_frames: object = -1, **keywords: Any
        ) -> tuple[Any, dict[str, Any]]:
            try:
                from qwen_vl_safe._frameworks.vllm.loaders import load
            except ImportError as error:
                raise BackendUnavailableError(
                    f"{name} does not fit this version of vLLM ({summary_of(error)})"
                ) from error
            return load(name, data, num_frames, keywords)

    return SafeVideoLoader


def misfit() -> str | None:
    """Why the loaders would not work. It reads vLLM's source, since vLLM is slow to import."""
    for module, needed in _NEEDS.items():
        spec = locate(module)
        if spec is None or spec.origin is None:
            return f"it has no {module}"
        names = _names_in(Path(spec.origin))
        if missing := [name for name in needed if name not in names]:
            return f"it has no {module}.{missing[0]}"
    if not importlib.metadata.entry_points(group=GROUP, name=NAME):
        return "the entry point is not installed; install this package again with pip"
    if NAME not in os.environ.get("VLLM_PLUGINS", NAME).split(","):
        return f"VLLM_PLUGINS is set, and does not name {NAME}"
    return None


def _names_in(source: Path) -> set[str]:
    nodes = list(ast.walk(ast.parse(source.read_bytes())))
    named = (ast.FunctionDef, ast.ClassDef, ast.alias)
    return {
        *(node.id for node in nodes if isinstance(node, ast.Name)),
        *(node.name for node in nodes if isinstance(node, named)),
    }
