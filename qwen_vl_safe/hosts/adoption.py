"""Takes ``qwen_vl_utils``'s place in programs that cannot be edited."""

from __future__ import annotations

import importlib
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path

# It holds a module of upstream's name, and the metadata that version checks look for.
_SHIM = str(Path(__file__).resolve().parent / "_shim")
_UPSTREAM = "qwen_vl_utils"


def install() -> None:
    """From now on ``import qwen_vl_utils`` gives this package, here and in spawned workers."""
    package = importlib.import_module("qwen_vl_safe")
    vision_process = importlib.import_module("qwen_vl_safe.vision_process")
    if sys.modules.get(f"{_UPSTREAM}.vision_process", vision_process) is not vision_process:
        logging.getLogger("qwen_vl_safe").warning(
            "qwen_vl_utils was imported before install(); names taken from it stay upstream's"
        )
    if _SHIM not in sys.path:
        sys.path.insert(0, _SHIM)
    sys.modules[_UPSTREAM] = package
    sys.modules[f"{_UPSTREAM}.vision_process"] = vision_process


def environment_with_shim(environment: Mapping[str, str]) -> dict[str, str]:
    """An environment in which every Python process finds this package under upstream's name."""
    paths = [_SHIM, *filter(None, [environment.get("PYTHONPATH")])]
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}
