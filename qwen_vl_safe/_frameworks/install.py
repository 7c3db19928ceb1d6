"""Switches the adapters on, in this process and in those that it starts."""

from __future__ import annotations

import importlib
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from qwen_vl_safe._frameworks import lerobot, unsloth
from qwen_vl_safe._frameworks.hooks import Hook
from qwen_vl_safe._frameworks.llamafactory import adapter as llamafactory
from qwen_vl_safe._frameworks.swift import adapter as swift
from qwen_vl_safe._frameworks.transformers import adapter as transformers
from qwen_vl_safe._pickling import public
from qwen_vl_safe.errors import RequestError

UPSTREAM = "qwen_vl_utils"
HOOKS: dict[str, tuple[Hook, ...]] = {
    UPSTREAM: swift.HOOKS,  # ms-swift uses it, but opens images itself first
    "transformers": transformers.HOOKS,
    "llamafactory": llamafactory.HOOKS,
    "lerobot": lerobot.HOOKS,
    "unsloth": unsloth.HOOKS,
}

_HOSTS_VARIABLE = "QWEN_VL_SAFE_HOSTS"
_HERE = Path(__file__).resolve().parent
# A module of upstream's name, and the metadata that version checks look for.
_SHIM = str(_HERE / "_shim")
# A sitecustomize, through which a new process applies the hooks.
_STARTUP = str(_HERE / "_startup")

_adapted: set[str] = set()


@public
def install(*, hosts: str | Iterable[str] = (UPSTREAM,)) -> None:
    """Make other frameworks load media through this package, here and in spawned workers.

    No host is imported. Each is adapted when it is, or now if it has been. Calls add up.

    Args:
        hosts: "all", or any of "qwen_vl_utils", "transformers", "llamafactory", "lerobot" and
            "unsloth". With the first, ``import qwen_vl_utils`` gives this package. The others
            reach new processes through PYTHONPATH, to which a folder is added.

    Raises:
        RequestError: A host is unknown, or none is named.
    """
    asked = host_names(hosts)
    in_force = list(dict.fromkeys([*_hosts_in_environment(), *asked]))
    os.environ[_HOSTS_VARIABLE] = ",".join(in_force)
    if asked != [UPSTREAM]:
        os.environ.update(variables_for(in_force, os.environ))
    if UPSTREAM in asked:
        _take_upstreams_name()
    _adapt(asked)


def adapt_hosts_in_environment() -> None:
    """What a process under ``run`` does when it first imports a host."""
    _adapt(_hosts_in_environment())


def host_names(hosts: str | Iterable[str]) -> list[str]:
    given = list(hosts) if isinstance(hosts, Iterable) and not isinstance(hosts, str) else [hosts]
    if not given or any(name not in ("all", *HOOKS) for name in given):
        raise RequestError(f'hosts must be "all" or some of {", ".join(HOOKS)}, not {given!r}')
    return [name for name in HOOKS if name in given or "all" in given]


def variables_for(hosts: list[str], environment: Mapping[str, str]) -> dict[str, str]:
    """What to set in an environment, so that every Python process in it adapts these hosts."""
    earlier = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    ours = [_STARTUP, _SHIM] if UPSTREAM in hosts else [_STARTUP]
    paths = [*ours, *(path for path in earlier if path not in (_STARTUP, _SHIM))]
    return {"PYTHONPATH": os.pathsep.join(paths), _HOSTS_VARIABLE: ",".join(hosts)}


def _hosts_in_environment() -> list[str]:
    return [name for name in os.environ.get(_HOSTS_VARIABLE, "").split(",") if name in HOOKS]


def _adapt(hosts: list[str]) -> None:
    for host in hosts:
        if host not in _adapted:
            _adapted.add(host)
            for hook in HOOKS[host]:
                hook.apply_on_import()


def _take_upstreams_name() -> None:
    package = importlib.import_module("qwen_vl_safe")
    vision_process = importlib.import_module("qwen_vl_safe.vision_process")
    if sys.modules.get(f"{UPSTREAM}.vision_process", vision_process) is not vision_process:
        logging.getLogger("qwen_vl_safe").warning(
            "qwen_vl_utils was imported before install(); names taken from it stay upstream's"
        )
    if _SHIM not in sys.path:
        sys.path.insert(0, _SHIM)
    sys.modules[UPSTREAM] = package
    sys.modules[f"{UPSTREAM}.vision_process"] = vision_process
