"""A cache key: a hash of a source's identity and of everything else that decides the output."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import platform
from dataclasses import fields
from pathlib import Path

import PIL
import torch

from qwen_vl_safe._request.job import Job

# The others are all in the key, limits too. So a hit is never something that a limit would refuse.
_NO_EFFECT_ON_OUTPUT = (
    *("cache_dir", "cache_max_bytes", "isolate", "kernels"),
    *("on_unreadable", "threads", "timeout_s"),
)
_DECODERS = ("av", "torchcodec", "decord", "torchvision", "pillow-heif", "numpy")


def can_be_known(job: Job) -> bool:
    """What a replaced function returns is known only by calling it."""
    return job.rules == job.rules.without_functions()


def key_for(job: Job, *what: object) -> str:
    """``what`` names the source and the request, in values whose ``repr`` says all about them."""
    options = [
        (each.name, getattr(job.options, each.name))
        for each in fields(job.options)
        if each.name not in _NO_EFFECT_ON_OUTPUT
    ]
    facts = (_software(), options, job.rules, job.factor, job.backends, job.rendering, what)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


@functools.cache
def _software() -> str:
    """Our own code counts rather than its version number, since users pin commits."""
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
