"""Switches the adapters on, in this process and in those that it starts."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterable, Mapping, MutableMapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Literal

from qwen_vl_safe._frameworks.hooks import Hook
from qwen_vl_safe._frameworks.known import ADAPTERS, FRAMEWORKS, OMNI, UPSTREAM
from qwen_vl_safe._frameworks.skipping import settings, switch
from qwen_vl_safe._loader.nesting import HOSTS_VARIABLE, SKIP_VARIABLE
from qwen_vl_safe._pickling import public
from qwen_vl_safe.errors import RequestError

_UPSTREAMS_VERSION = (0, 0, 14)
_HIDDEN_VARIABLE = "QWEN_VL_SAFE_HIDES"  # set once that was said, so that no worker repeats it
_HERE = Path(__file__).resolve().parent
# Modules of upstream's two names, and the metadata that version checks look for.
_SHIM = str(_HERE / "_shim")
# A sitecustomize, through which a new process applies the hooks.
_STARTUP = str(_HERE / "_startup")

_adapted: set[str] = set()
_logger = logging.getLogger("qwen_vl_safe")


@public
def install(
    *, hosts: str | Iterable[str] = (UPSTREAM,), skip: bool | Literal["always"] = False
) -> None:
    """Make other frameworks load media through this package, here and in spawned workers.

    No host is imported. Each is adapted when it is, or now if it has been. Calls add up.

    Args:
        hosts: "all", or any of "qwen_vl_utils" (or "swift"), "transformers", "llamafactory",
            "lerobot" and "unsloth". With the first, ``qwen_vl_utils`` and ``qwen_omni_utils``
            give this package.
            The others reach new processes through PYTHONPATH, to which a folder is added.
        skip: In training, let a record that cannot be loaded give way to another, as
            ``qwen-vl-safe run --skip`` does. ``QWEN_VL_SAFE_SKIP=1`` turns it on too.
            "always" does so in every DataLoader, whether or not its loop is seen to train.

    Raises:
        RequestError: A host is unknown, none is named, or a setting for skipping is wrong.
    """
    asked = host_names(hosts)
    set_skipping(os.environ, skip)
    in_force = list(dict.fromkeys([*_hosts_in_environment(), *asked]))
    os.environ[HOSTS_VARIABLE] = ",".join(in_force)
    if asked != [UPSTREAM] or SKIP_VARIABLE in os.environ:
        os.environ.update(variables_for(in_force, os.environ))
    if UPSTREAM in asked:
        _take_upstreams_name()
    _adapt(asked)


def adapt_hosts_in_environment() -> None:
    """What a process under ``run`` does when it first imports a host."""
    _adapt(_hosts_in_environment())


def host_names(hosts: str | Iterable[str]) -> list[str]:
    given = list(hosts) if isinstance(hosts, Iterable) and not isinstance(hosts, str) else [hosts]
    known = ("all", *ADAPTERS)
    if not given or any(name not in known for name in given):
        raise RequestError(f'hosts must be "all" or some of {", ".join(known[1:])}, not {given!r}')
    named = ADAPTERS.values() if "all" in given else [ADAPTERS[name] for name in given]
    return [name for name in ADAPTERS if name in named]


def hooks_of(adapter: str) -> list[Hook]:
    names = [name for each in FRAMEWORKS if each.adapter == adapter for name in each.hooks]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names]
    return [hook for module in modules for hook in module.HOOKS]


def set_skipping(environment: MutableMapping[str, str], skip: settings.SkipMode) -> None:
    """The stronger of the argument and the variable wins. If both are off, the variable goes."""
    if isinstance(skip, str) and skip != "always":
        raise RequestError(f'skip must be True, False or "always", not {skip!r}')
    modes = (skip, settings.skip_mode(environment))
    if not any(modes):
        environment.pop(SKIP_VARIABLE, None)
        return
    settings.failure_rate(environment)  # a wrong one fails now, and not in a worker
    environment[SKIP_VARIABLE] = "always" if "always" in modes else "1"


def variables_for(hosts: list[str], environment: Mapping[str, str]) -> dict[str, str]:
    """What to set in an environment, so that every Python process in it adapts these hosts."""
    earlier = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    ours = [_STARTUP, _SHIM] if UPSTREAM in hosts else [_STARTUP]
    paths = [*ours, *(path for path in earlier if path not in (_STARTUP, _SHIM))]
    return {"PYTHONPATH": os.pathsep.join(paths), HOSTS_VARIABLE: ",".join(hosts)}


def _hosts_in_environment() -> list[str]:
    names = os.environ.get(HOSTS_VARIABLE, "").split(",")
    return [name for name in names if name in ADAPTERS.values()]


def _adapt(hosts: list[str]) -> None:
    for host in hosts:
        if host not in _adapted:
            _adapted.add(host)
            for hook in hooks_of(host):
                hook.apply_on_import()
    if settings.skip_mode():
        switch.switch_on()


def _take_upstreams_name() -> None:
    package = importlib.import_module("qwen_vl_safe")
    vision_process = importlib.import_module("qwen_vl_safe.vision_process")
    if sys.modules.get(f"{UPSTREAM}.vision_process", vision_process) is not vision_process:
        _logger.warning(
            "qwen_vl_utils was imported before install(); names taken from it stay upstream's"
        )
    if sys.modules.get(f"{OMNI}.v2_5.vision_process", vision_process) is not vision_process:
        _logger.warning("%s was imported before install(); names taken from it stay its own", OMNI)
        for name in [name for name in sys.modules if name.partition(".")[0] == OMNI]:
            del sys.modules[name]
    _warn_of_an_older_upstream()
    if _SHIM not in sys.path:
        sys.path.insert(0, _SHIM)
    sys.modules[UPSTREAM] = package
    sys.modules[f"{UPSTREAM}.vision_process"] = vision_process


def omni_audio_process() -> ModuleType:
    """The module that loads sound: ours, or upstream's if we lack the audio extra and it works."""
    hidden = PathFinder.find_spec(OMNI, [folder for folder in sys.path if folder != _SHIM])
    if importlib.util.find_spec("soxr") is None and hidden is not None and hidden.origin:
        folder = Path(hidden.origin).with_name("v2_5")
        spec = PathFinder.find_spec(f"{OMNI}.v2_5.audio_process", [str(folder)])
        if spec is not None and spec.loader is not None:
            try:
                spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
                return module
            except ImportError as error:  # the images and videos are still worth having
                _logger.warning("%s cannot load sound here: %s", OMNI, error)
    return importlib.import_module("qwen_vl_safe._audio_process")


def _warn_of_an_older_upstream() -> None:
    folders = [folder for folder in sys.path if folder != _SHIM]
    hidden = next(iter(importlib.metadata.distributions(name=UPSTREAM, path=folders)), None)
    if hidden is None or _HIDDEN_VARIABLE in os.environ:
        return
    if tuple(map(int, re.findall(r"\d+", hidden.version))) < _UPSTREAMS_VERSION:
        os.environ[_HIDDEN_VARIABLE] = hidden.version
        _logger.warning(
            "qwen_vl_utils %s is installed, and this package takes its place as version 0.0.14. "
            "Older constants such as MAX_PIXELS still work, but a list of frames is now sized and "
            "returned as a video. `pip install -U qwen-vl-utils` ends this warning.",
            hidden.version,
        )
