"""Show which video backends work here, by decoding a clip with each, and how to mend the rest."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from qwen_vl_safe import __version__
from qwen_vl_safe.errors import VisionError, cause_of
from qwen_vl_safe.options import BACKEND_NAMES, Options

if TYPE_CHECKING:
    from qwen_vl_safe._request.orientation import Pixels

_EXTRAS = {
    "transformers": "prepare_inputs",
    "fsspec": "s3:// and other remote sources",
    "pillow-heif": "HEIF images",
    "pyarrow": "checking Parquet and LeRobot v3",
    "ray": "check --ray",
}
_FRAMES, _FPS = 50, 25
_ASKED = (0, 17, 49)
_LOSSY_ERROR = 6.0  # of 255; a neighbouring frame is further off


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def execute(arguments: argparse.Namespace) -> int:
    from qwen_vl_safe._bench import synthetic
    from qwen_vl_safe._request.geometry import Size
    from qwen_vl_safe._runtime.threads import thread_budget
    from qwen_vl_safe._video.backends.registry import BACKENDS

    options = Options()
    libraries = ", ".join(f"{name} {_version(name)}" for name in ("torch", "pillow", "numpy"))
    print(f"qwen-vl-safe {__version__} on Python {platform.python_version()}, {libraries}")
    print(f"Threads: {thread_budget(options.threads)}\n\nVideo backends:")
    frames = list(synthetic.footage(Size(96, 128), _FRAMES))
    working = []
    with tempfile.TemporaryDirectory() as folder:
        clip = Path(folder, "clip.mp4")
        synthetic.encode(clip, frames, _FPS, settings={"crf": "12"})
        for name in BACKEND_NAMES:
            problem = _try_backend(name, clip, frames)
            release = _version(BACKENDS[name].library) or ""
            print(f"  {name:<13}{release:<14}{'unavailable: ' + problem if problem else 'works'}")
            working += [] if problem else [name]
    print("\nOptional features:")
    for name, purpose in _EXTRAS.items():
        version = _version(name)
        remedy = "" if version else f" (pip install {name})"
        print(f"  {name:<13}{version or 'missing':<14}{purpose}{remedy}")
    return 0 if set(working) & set(options.backends) else 1


def _try_backend(name: str, clip: Path, frames: list[Pixels]) -> str | None:
    import numpy as np

    from qwen_vl_safe.training.frames import fetch_frames

    options = Options(
        backends=(name,), isolate=os.name == "posix", timeout_s=120, allowed_folders=None
    )
    try:
        data = fetch_frames(clip, [index / _FPS for index in _ASKED], options=options).data
    except VisionError as error:
        return cause_of(error).partition(f"{name}: ")[2] or cause_of(error)
    expected = np.stack([frames[index] for index in _ASKED]).astype(float)
    difference = np.abs(data.permute(0, 2, 3, 1).numpy() - expected).mean((1, 2, 3)).max()
    return (
        None if difference < _LOSSY_ERROR else f"it returns wrong pixels (off by {difference:.0f})"
    )


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
