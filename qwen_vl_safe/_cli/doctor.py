"""Show which video backends and framework adapters work here, and how to mend the rest."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from qwen_vl_safe import __version__
from qwen_vl_safe._frameworks.hooks import locate
from qwen_vl_safe._frameworks.install import framework_names, hooks_of
from qwen_vl_safe._frameworks.known import DISTRIBUTIONS, OMNI, UPSTREAM
from qwen_vl_safe._frameworks.upstream import copies
from qwen_vl_safe._frameworks.vllm import plugin
from qwen_vl_safe.errors import VisionError, cause_of, safe_line, summary_of
from qwen_vl_safe.options import BACKEND_NAMES, Options

if TYPE_CHECKING:
    from qwen_vl_safe._request.orientation import Pixels

_EXTRAS = {
    "transformers": "prepare_inputs and ChatDataset",
    "torchvision": "transformers' Qwen-VL processors",
    "accelerate": "transformers' Trainer",
    "soxr": "audio",
    "fsspec": "s3:// and other remote sources",
    "pillow-heif": "HEIF images",
    "pyarrow": "checking Parquet and LeRobot v3",
    "ray": "check --ray",
}
_FRAMES, _FPS = 50, 25
_ASKED = (0, 17, 49)
_LOSSY_ERROR = 6.0  # of 255; a neighbouring frame is further off


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def execute(arguments: argparse.Namespace) -> int:
    libraries = ", ".join(f"{name} {_version(name)}" for name in ("torch", "pillow", "numpy"))
    print(f"qwen-vl-safe {__version__} on Python {platform.python_version()}, {libraries}")
    options, healthy = Options(), True
    for section in (_processing, _backends, _frameworks, _upstreams, _serving, _extras):
        try:
            healthy &= section(options)
        except Exception as error:  # a broken installation is what this command is for
            print(f"  cannot be checked: {summary_of(error)}")
            healthy = False
    return 0 if healthy else 1


def _processing(options: Options) -> bool:
    from qwen_vl_safe._image import libjpeg
    from qwen_vl_safe._image.resize import describe_resizing
    from qwen_vl_safe._kernels.jpeg import matches_pillow
    from qwen_vl_safe._runtime.threads import thread_budget

    print(f"Threads: {thread_budget(options.threads)}")
    print(f"Resizing: {describe_resizing(options)}")
    by_kernel = options.kernels and matches_pillow()
    library = "simplejpeg" if libjpeg.matches_pillow() else "Pillow, checked by simplejpeg"
    print(f"Baseline JPEGs: {'compiled kernel' if by_kernel else library}")
    return True


def _backends(options: Options) -> bool:
    print("\nVideo backends:")
    from qwen_vl_safe._cli.bench import synthetic
    from qwen_vl_safe._request.geometry import Size
    from qwen_vl_safe._video.backends import BACKENDS

    frames = list(synthetic.footage(Size(96, 128), _FRAMES))
    working = []
    with tempfile.TemporaryDirectory() as folder:
        clip = Path(folder, "clip.mp4")
        synthetic.encode(clip, frames, _FPS, settings={"crf": "12"})
        for name in BACKEND_NAMES:
            problem = _try_backend(name, clip, frames)
            verdict = f"unavailable: {problem}" if problem else "works"
            _print_row(name, _version(BACKENDS[name].library) or "", verdict)
            working += [] if problem else [name]
    return bool(set(working) & set(options.backends or BACKEND_NAMES))


def _frameworks(options: Options) -> bool:
    print("\nInstalled frameworks that `run` adapts:")
    hooks = [hook for adapter in framework_names("all") for hook in hooks_of(adapter)]
    installed = [package for package in DISTRIBUTIONS if locate(package) is not None]
    for package in installed:
        try:
            misfits = [hook.misfit_in_source() for hook in hooks if hook.package == package]
            problems = "; ".join(dict.fromkeys(filter(None, misfits)))
            verdict = f"the adapter does not fit: {problems}" if problems else "the adapter fits"
        except (OSError, SyntaxError, ValueError) as error:
            verdict = f"its source cannot be read: {summary_of(error)}"
        name = DISTRIBUTIONS[package]
        _print_row(name, _version(name) or "", verdict)
    if not installed:
        print("  none; whatever imports qwen_vl_utils needs no adapter")
    return True


def _upstreams(options: Options) -> bool:
    for name in (UPSTREAM, OMNI):
        spec = copies.find_hidden(name)
        if spec is None:
            continue
        try:
            copies.read_copy(spec)
            verdict = "`run` takes its place, and keeps its constants"
        except copies.CannotStandForError as reason:
            verdict = f"it stays in charge, since {reason}"
        print(f"\n{safe_line(str(copies.location_of(spec)))}:\n  {verdict}")
    return True


def _serving(options: Options) -> bool:
    if locate("vllm") is not None:
        print("\nVideo loaders for vLLM:")
        problem = plugin.misfit()
        verdict = f"the plug-in does not fit: {problem}" if problem else "the plug-in fits"
        _print_row("vllm", _version("vllm") or "", verdict)
    return True


def _extras(options: Options) -> bool:
    print("\nOptional features:")
    for name, purpose in _EXTRAS.items():
        version = _version(name)
        _print_row(
            name, version or "missing", purpose if version else f"{purpose} (pip install {name})"
        )
    return True


def _print_row(name: str, version: str, text: str) -> None:
    print(f"  {name:<13}{version:<13} {text}")


def _try_backend(name: str, clip: Path, frames: list[Pixels]) -> str | None:
    import numpy as np

    from qwen_vl_safe._loader.open_video import fetch_frames

    options = Options(
        backends=(name,), isolate=os.name == "posix", timeout_s=120, allowed_folders=None
    )
    try:
        data = fetch_frames(clip, [index / _FPS for index in _ASKED], options=options).data
    except VisionError as error:
        return cause_of(error).partition(f"{name}: ")[2] or cause_of(error)
    except Exception as error:  # the other backends still deserve their turn
        return summary_of(error)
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
