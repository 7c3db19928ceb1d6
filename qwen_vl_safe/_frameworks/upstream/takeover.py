"""What the shims do when a program imports one of upstream's two packages."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import logging
import os
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from qwen_vl_safe._frameworks.access import has_allow_list
from qwen_vl_safe._frameworks.hooks import namespaces
from qwen_vl_safe._frameworks.known import OMNI, UPSTREAM
from qwen_vl_safe._frameworks.upstream.copies import (
    SHIM,
    CannotStandForError,
    Copy,
    ShimFirst,
    find_hidden,
    location_of,
    read_copy,
)
from qwen_vl_safe._frameworks.upstream.releases import Generation
from qwen_vl_safe._frameworks.upstream.source import Source
from qwen_vl_safe.errors import RequestError, safe_line

_VISION_PROCESS = {UPSTREAM: f"{UPSTREAM}.vision_process", OMNI: f"{OMNI}.v2_5.vision_process"}
_EXPORTED = ("fetch_image", "fetch_video", "process_vision_info", "smart_resize")
_PATCH_POINTS = (
    *_EXPORTED,
    *("calculate_video_frame_range", "extract_vision_info", "smart_nframes", "to_rgb"),
)
_SAID_VARIABLE = "QWEN_VL_SAFE_LEFT_TO"  # the copies that were named, so that no worker repeats it
_MISSING = object()
_SHIM_FIRST = ShimFirst(UPSTREAM, OMNI)

_copies: dict[str, Copy] = {}  # by name, those whose place is taken
_imported_early: dict[str, ModuleType] = {}  # by name, a vision_process from before ``install``
_logger = logging.getLogger("qwen_vl_safe")


def claim_names() -> None:
    """From now on, importing either package runs its shim. Nothing is imported yet."""
    if _SHIM_FIRST in sys.meta_path:
        return
    sys.meta_path.insert(0, _SHIM_FIRST)
    if SHIM not in sys.path:  # for version checks, and for spawned workers
        sys.path.insert(0, SHIM)
    for name, module_name in _VISION_PROCESS.items():
        if module_name in sys.modules:
            _import_anew(name)


def _import_anew(name: str) -> None:
    _imported_early[name] = sys.modules[_VISION_PROCESS[name]]
    theirs = {key: each for key, each in sys.modules.copy().items() if key.split(".")[0] == name}
    for key in theirs:
        del sys.modules[key]
    importlib.import_module(name)
    if name in _copies:
        _rebind(theirs)
    else:
        sys.modules.update(theirs)


def _rebind(theirs: dict[str, ModuleType]) -> None:
    """Gives our modules and functions to every module that has already imported theirs."""
    ours: dict[int, object] = {}
    for name, old in theirs.items():
        new = sys.modules[name]
        ours[id(old)] = new
        for key, value in vars(old).items():
            if inspect.isfunction(value) and value.__module__ == name and hasattr(new, key):
                ours[id(value)] = getattr(new, key)
    for names in namespaces():
        names.update({key: ours[id(old)] for key, old in names.copy().items() if id(old) in ours})


def take_over(name: str) -> bool:
    """False if the copy that the shim hides stays in charge. That is then imported instead."""
    spec = find_hidden(name)
    if spec is None:
        _copies[name] = Copy()
        return True
    try:
        copy = _with_what_was_set(read_copy(spec), name)
        _carry_over(copy)
    except CannotStandForError as reason:
        _leave_to(spec, str(reason))
        return False
    _copies[name] = copy
    return True


def _with_what_was_set(copy: Copy, name: str) -> Copy:
    if name not in _imported_early:
        return copy
    live = vars(_imported_early[name])
    functions = [live[key] for key in _PATCH_POINTS if key in live]
    for function in [*functions, *live.get("VIDEO_READER_BACKENDS", {}).values()]:
        if getattr(function, "__globals__", None) is not live:
            raise CannotStandForError("its functions were replaced before install()")
    return replace(copy, constants={key: live.get(key, was) for key, was in copy.constants.items()})


def _carry_over(copy: Copy) -> None:
    from qwen_vl_safe import vision_process

    changes = _changes_in(copy)
    for name in copy.unused & changes.keys():
        if hasattr(vision_process, name):
            raise CannotStandForError(f"it ignores its {name}, and this package would not")
    for name, other in _copies.items():  # the two packages have one vision_process here
        if _changes_in(other) != changes:
            raise CannotStandForError(f"its constants differ from those of {name}")
    if _copies:
        return  # they are set already, and the program may have changed them since
    vars(vision_process).update(changes)
    vision_process.get_video_reader_backend.cache_clear()
    if copy.generation is Generation.GITHUB:
        os.environ.setdefault("QWEN_VL_SAFE_FRAME_LIST_SIZES", "github")


def _changes_in(copy: Copy) -> dict[str, Any]:
    """Against our source, since the program may have set our module's constants already."""
    from qwen_vl_safe import vision_process

    ours = Source(Path(vision_process.__file__)).constants()
    return {key: value for key, value in copy.constants.items() if ours.get(key, _MISSING) != value}


def _leave_to(spec: ModuleSpec, reason: str) -> None:
    verdict = f"{safe_line(str(location_of(spec)))} stays in charge, since {reason}"
    if has_allow_list():
        raise RequestError(f"{verdict}; it cannot be held to allowed_hosts or allowed_folders")
    said = os.environ.get(_SAID_VARIABLE, "").split()
    if spec.name not in said:
        os.environ[_SAID_VARIABLE] = " ".join([*said, spec.name])
        _logger.warning("%s; qwen_vl_safe neither repairs nor records what it loads", verdict)
    sys.path[:] = [folder for folder in sys.path if folder != SHIM]  # so its version is its own
    if spec.name in _imported_early:
        return
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    if spec.loader is not None:
        spec.loader.exec_module(module)


def vision_process_for(name: str) -> ModuleType:
    """Ours, in the form that the hidden release has. It is registered under that one's name."""
    from qwen_vl_safe import vision_process
    from qwen_vl_safe._frameworks.upstream.older import OlderVisionProcess

    module: ModuleType = vision_process
    generation = _copies[name].generation
    if generation in (Generation.V0_0_6, Generation.V0_0_9):
        module = OlderVisionProcess(_VISION_PROCESS[name], generation)
    sys.modules[_VISION_PROCESS[name]] = module
    return module


def become_qwen_vl_utils(shim: ModuleType) -> None:
    package = importlib.import_module("qwen_vl_safe")
    vision_process = vision_process_for(UPSTREAM)
    # Even a shim that is replaced needs this: a thread that waited for its import is given it.
    vars(shim)["__getattr__"] = functools.partial(getattr, package)
    if vision_process is package.vision_process:
        sys.modules[UPSTREAM] = package
        return
    vars(shim).update({name: getattr(vision_process, name) for name in _EXPORTED})
    vars(shim).update(vision_process=vision_process)


def omni_audio_process() -> ModuleType:
    """The module that loads sound: ours, or upstream's if we lack the audio extra and it works."""
    hidden = find_hidden(OMNI)
    if importlib.util.find_spec("soxr") is None and hidden is not None:
        folder = location_of(hidden) / "v2_5"
        spec = PathFinder.find_spec(f"{OMNI}.v2_5.audio_process", [str(folder)])
        if spec is not None and spec.loader is not None and not has_allow_list():
            theirs = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(theirs)
                return theirs
            except ImportError as error:  # the images and videos are still worth having
                _logger.warning("%s cannot load sound here: %s", OMNI, error)
    ours = importlib.import_module("qwen_vl_safe._audio_process")
    vars(ours).update(_copies[OMNI].audio_constants)
    return ours
