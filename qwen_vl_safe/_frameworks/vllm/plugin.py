"""The entry point that vLLM calls, and whether the installed vLLM has what the loaders need.

vLLM calls it in every one of its processes, whether or not a loader of ours is ever named. So it
only adds three names to a registry, and wraps three methods that a loader has no other way to
reach. Each wrapper acts only if a loader of ours is named. The loaders are imported with the first
video.
"""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.metadata
import logging
import os
from pathlib import Path
from typing import Any

from qwen_vl_safe._frameworks.hooks import locate
from qwen_vl_safe._frameworks.vllm.names import AS_TRAINED, LOADERS, JpegFrames
from qwen_vl_safe.errors import BackendUnavailableError, summary_of

GROUP, NAME = "vllm.general_plugins", "qwen_vl_safe"

_VIDEO = "vllm.multimodal.video"
_MEDIA, _CONFIG = "vllm.multimodal.media.video", "vllm.config.vllm"
_NEEDS = {
    _VIDEO: ("VIDEO_LOADER_REGISTRY", "Qwen3VLVideoBackend", "Qwen2VLVideoBackend"),
    "vllm.multimodal.video_decoders": (
        *("VideoSourceMetadata", "VideoTargetMetadata"),
        *("charge_sampled_frames", "check_frame_pixel_limit"),
    ),
    _MEDIA: ("VideoMediaIO", "load_base64", "video_loader_backend"),
    _CONFIG: ("VllmConfig", "__post_init__"),
}
_logger = logging.getLogger("qwen_vl_safe")


def register() -> None:
    try:
        registry = importlib.import_module(_VIDEO).VIDEO_LOADER_REGISTRY
        for name in LOADERS:
            registry.register(name)(_loader_named(name))
        _wrap_media_io(importlib.import_module(_MEDIA).VideoMediaIO)
        _wrap_config(importlib.import_module(_CONFIG).VllmConfig)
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


def _wrap_media_io(media_io: Any) -> None:
    own_init, own_load_base64 = media_io.__init__, media_io.load_base64

    @functools.wraps(own_init)
    def init(self: Any, *args: Any, **keywords: Any) -> None:
        """vLLM's default of 32 frames would cut a list short, and hide a 32 that a user gave."""
        own_init(self, *args, **keywords)
        is_given = len(args) > 1 or "num_frames" in keywords
        if getattr(self, "video_loader_backend", None) in LOADERS and not is_given:
            self.num_frames = -1

    @functools.wraps(own_load_base64)
    def load_base64(self: Any, media_type: str, data: str, *args: Any, **keywords: Any) -> Any:
        """vLLM keeps a list of frames from the loader, and leaves its sizing to the processor."""
        is_ours = getattr(self, "video_loader_backend", None) == AS_TRAINED
        if is_ours and media_type.lower() == "video/jpeg":
            return self.load_bytes(JpegFrames(data.encode()))
        return own_load_base64(self, media_type, data, *args, **keywords)

    media_io.__init__, media_io.load_base64 = init, load_base64


def _wrap_config(config: Any) -> None:
    own_post_init = config.__post_init__

    @functools.wraps(own_post_init)
    def post_init(self: Any, *args: Any, **keywords: Any) -> None:
        own_post_init(self, *args, **keywords)
        media = getattr(self.model_config, "multimodal_config", None)
        keys = getattr(media, "media_io_kwargs", {}).get("video", {})
        if keys.get("video_backend") == AS_TRAINED:
            from qwen_vl_safe._frameworks.vllm.engine import complete

            complete(self)

    config.__post_init__ = post_init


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
