"""What decides a result, and which results may be kept. It holds for memory and disk alike."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import platform
from collections.abc import Callable, Hashable
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

import PIL
from PIL import Image, ImageFile

from qwen_vl_safe._kernels import why_unavailable
from qwen_vl_safe._request.job import Job
from qwen_vl_safe._runtime.signals import keeping_interrupts
from qwen_vl_safe.errors import noting_temporary_faults
from qwen_vl_safe.repairs import Repair

_Value = TypeVar("_Value")
Result = tuple[_Value, list[Repair]]

# The others are all in the key, limits too. So a hit is never something that a limit would refuse.
_NO_EFFECT_ON_OUTPUT = (
    *("cache_dir", "cache_max_bytes", "isolate", "kernels"),
    *("on_unreadable", "reuse_bytes", "threads", "timeout_s"),
)
_DECODERS = ("av", "torchcodec", "decord", "torchvision", "pillow-heif", "numpy")


def can_be_known(job: Job) -> bool:
    """Whether a key can tell the result. It cannot if a framework has replaced a function."""
    return not job.rules.has_functions


def key_in_memory(job: Job, *what: object) -> Hashable:
    """``what`` names the source and the request, in values whose ``repr`` says all about them.

    Whoever changes an option, such as ``isolate``, expects a load under it. So all of them count.
    """
    pillows_settings = (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES)
    return job.options, pillows_settings, job.verifies_jpegs, *_settings(job), ascii(what)


def key_on_disk(job: Job, *what: object) -> str:
    options = [
        (each.name, getattr(job.options, each.name))
        for each in fields(job.options)
        if each.name not in _NO_EFFECT_ON_OUTPUT
    ]
    if job.options.resize == "fast":  # only the exact mode has the same bits without the kernels
        options.append(("kernels", job.options.kernels and not why_unavailable()))
    facts = (_software(), options, _settings(job), what)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _settings(job: Job) -> tuple[Hashable, ...]:
    return job.rules, job.factor, job.backends, job.rendering


def judged(
    load: Callable[[], Result[_Value]], is_current: Callable[[], bool]
) -> tuple[Result[_Value], bool]:
    """The result, and whether another load would give the same.

    ``is_current`` is asked after the load: whether the source is still the one in the key.
    """
    # A library may swallow a signal handler's exception, and take it for damage.
    with noting_temporary_faults() as faults, keeping_interrupts():
        result = load()
    # Which backend failed says more about this machine and moment than about the file.
    fell_back = any(repair.kind == "backend_fallback" for repair in result[1])
    return result, not fell_back and not faults and is_current()


@functools.cache
def _software() -> str:
    """The software that decides a result.

    It takes our code itself and not its version number, since users pin commits.
    """
    import torch

    package, code = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".c", ".h"):
            code.update(path.read_bytes())
    decoders = [
        (name, found.version)
        for name in _DECODERS
        for found in importlib.metadata.distributions(name=name)
    ]
    # torch's float resize rounds differently with each instruction set.
    machine = (platform.machine(), torch.backends.cpu.get_cpu_capability())
    return repr((code.hexdigest(), torch.__version__, PIL.__version__, decoders, machine))
