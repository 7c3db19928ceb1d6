"""Switches the adapters on, in this process and in those that it starts."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import Literal

from qwen_vl_safe._frameworks.hooks import Hook
from qwen_vl_safe._frameworks.known import ADAPTERS, FRAMEWORKS, UPSTREAM
from qwen_vl_safe._frameworks.skipping import switch
from qwen_vl_safe._frameworks.upstream import takeover
from qwen_vl_safe._frameworks.upstream.copies import SHIM
from qwen_vl_safe._loader.nesting import FRAMEWORKS_VARIABLE, SKIP_VARIABLE
from qwen_vl_safe._pickling import public
from qwen_vl_safe._skipping import settings
from qwen_vl_safe.errors import RequestError

# A sitecustomize, through which a new process applies the hooks.
_STARTUP = str(Path(__file__).resolve().parent / "_startup")

_adapted: set[str] = set()


@public
def install(
    *, hosts: str | Iterable[str] = (UPSTREAM,), skip: bool | Literal["always"] = False
) -> None:
    """Make other frameworks load media through this package, here and in spawned workers.

    No framework is imported. Each is adapted when it is, or now if it has been. Calls add up.

    Args:
        hosts: "all", or any of "qwen_vl_utils" (or "swift"), "transformers", "llamafactory",
            "lerobot" and "unsloth". With the first, ``qwen_vl_utils`` and ``qwen_omni_utils``
            give this package, unless the installed copy's code was edited.
            The others reach new processes through PYTHONPATH, to which a folder is added.
        skip: In training, let a record that cannot be loaded give way to another, as
            ``qwen-vl-safe run --skip`` does. ``QWEN_VL_SAFE_SKIP=1`` turns it on too.
            "always" does so in every DataLoader, whether or not its loop is seen to train.

    Raises:
        RequestError: A framework is unknown, none is named, or a setting for skipping is wrong.
    """
    asked = framework_names(hosts)
    set_skipping(os.environ, skip)
    in_force = list(dict.fromkeys([*_frameworks_in_environment(), *asked]))
    os.environ[FRAMEWORKS_VARIABLE] = ",".join(in_force)
    if asked != [UPSTREAM] or SKIP_VARIABLE in os.environ:
        os.environ.update(variables_for(in_force, os.environ))
    _adapt(asked)


def adapt_frameworks_in_environment() -> None:
    """What a process under ``run`` does when it first imports a framework."""
    _adapt(_frameworks_in_environment())


def framework_names(frameworks: str | Iterable[str]) -> list[str]:
    if isinstance(frameworks, Iterable) and not isinstance(frameworks, str):
        given = list(frameworks)
    else:
        given = [frameworks]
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


def variables_for(frameworks: list[str], environment: Mapping[str, str]) -> dict[str, str]:
    """What to set in an environment, so that every Python process in it adapts these frameworks."""
    earlier = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    ours = [_STARTUP, SHIM] if UPSTREAM in frameworks else [_STARTUP]
    paths = [*ours, *(path for path in earlier if path not in (_STARTUP, SHIM))]
    return {"PYTHONPATH": os.pathsep.join(paths), FRAMEWORKS_VARIABLE: ",".join(frameworks)}


def _frameworks_in_environment() -> list[str]:
    names = os.environ.get(FRAMEWORKS_VARIABLE, "").split(",")
    return [name for name in names if name in ADAPTERS.values()]


def _adapt(frameworks: list[str]) -> None:
    if UPSTREAM in frameworks:
        takeover.claim_names()
    for name in frameworks:
        if name not in _adapted:
            _adapted.add(name)
            for hook in hooks_of(name):
                hook.apply_on_import()
    if settings.skip_mode():
        switch.switch_on()
