"""The video decoders: where each one's module lives, and what to install to get it.

A backend only opens a video and yields frames; see ``_video.protocol``.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
import sys
from types import ModuleType
from typing import NamedTuple

from qwen_vl_safe._formats import sniffing
from qwen_vl_safe._sources.blob import Blob
from qwen_vl_safe._video.protocol import CannotReadError, GuardedReader, Reader, ReadSettings
from qwen_vl_safe.errors import BackendUnavailableError, summary_of


class Backend(NamedTuple):
    module: str  # ours, with an ``open_reader(blob, settings)``
    library: str
    remedy: str
    always_isolated: bool = False


BACKENDS = {
    "pillow": Backend(".webp", "PIL", "pip install pillow"),  # for animated WebP, and not a choice
    "pyav": Backend("..pyav.reader", "av", "pip install 'av>=15'"),
    "torchcodec": Backend(
        ".torchcodec",
        "torchcodec",
        "pip install a torchcodec that matches your torch, and install FFmpeg's shared libraries",
    ),
    # It can spin for ever, deaf to signals, and is known to crash beside CUDA.
    "decord": Backend(".decord", "decord", "pip install decord (x86 only)", always_isolated=True),
    # Its one long call cannot be interrupted, and leaves threads that hang a forked child.
    "torchvision": Backend(
        ".torchvision",
        "torchvision",
        "pip install 'torchvision<0.26', with the torch that it needs",
        always_isolated=True,
    ),
}
_FIRST_TORCHVISION_WITHOUT_VIDEO = (0, 26)


def is_installed(library: str) -> bool:
    if library in sys.modules:
        return sys.modules[library] is not None
    return importlib.util.find_spec(library) is not None


def screen(name: str, blob: Blob) -> None:
    """Rule a backend out cheaply, before a process is started for it."""
    # Only PyAV can be told to open no other file, so the rest get known containers only. This
    # comes first, so that no one is told to install a backend that would refuse the file.
    if name not in ("pyav", "pillow") and not sniffing.is_video_container(blob.read(0, 256)):
        raise CannotReadError("it is not a known video container")
    if not is_installed(BACKENDS[name].library):
        raise unavailable(name, "not installed")
    if name == "torchvision":
        for distribution in importlib.metadata.distributions(name="torchvision"):
            release = tuple(map(int, distribution.version.split(".")[:2]))
            if release >= _FIRST_TORCHVISION_WITHOUT_VIDEO:
                raise unavailable(name, f"release {distribution.version} has no read_video")


def unavailable(name: str, reason: str) -> BackendUnavailableError:
    return BackendUnavailableError(f"{reason} (to use it: {BACKENDS[name].remedy})")


@functools.cache
def module_of(name: str) -> ModuleType:
    try:
        return importlib.import_module(BACKENDS[name].module, __package__)
    except (ImportError, OSError, RuntimeError) as error:  # a shared library that does not load
        raise unavailable(name, f"does not load: {summary_of(error)}") from error


def open_here(name: str, blob: Blob, settings: ReadSettings) -> Reader:
    return GuardedReader(lambda: module_of(name).open_reader(blob, settings))
