"""How a call's ``Loader`` is made: from its arguments, the environment and ``vision_process``.

Frameworks set that module's constants and replace its functions, so each call looks them up anew,
here, and hands a frozen copy down. It is the one place where an import runs up the layers.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from types import ModuleType
from typing import Any

from qwen_vl_safe._loader import nesting
from qwen_vl_safe._loader.loader import Loader
from qwen_vl_safe._loader.patched import CustomReader, Replacements
from qwen_vl_safe._request.geometry import Rules
from qwen_vl_safe.errors import RequestError
from qwen_vl_safe.options import BACKEND_NAMES, Options, default_options
from qwen_vl_safe.repairs import OnRepair


def make_loader(
    image_patch_size: int = 14,
    options: Options | None = None,
    on_repair: OnRepair | None = None,
    factor: int | None = None,
    can_drop: bool = True,
) -> Loader:
    if options is None:
        outer = nesting.open_item()
        options = default_options() if outer is None else outer.job.options
    if not isinstance(options, Options):
        raise RequestError(f"options must be an Options, not {type(options).__name__}")
    if on_repair is not None and not callable(on_repair):
        raise RequestError(f"on_repair must be callable, not {type(on_repair).__name__}")
    require_positive(image_patch_size=image_patch_size)
    options = _for_the_open_record(options)
    rules = current_rules()
    factor = int(image_patch_size * rules.spatial_merge_size) if factor is None else factor
    require_positive(factor=factor)
    backends, reader = _backends_and_reader(options)
    replaced = Replacements(reader, replacement_for("fetch_image"))
    return Loader(options, rules, int(factor), backends, on_repair, replaced, can_drop)


def _for_the_open_record(options: Options) -> Options:
    record = nesting.open_record()
    if record is None or nesting.open_item() is not None:
        return options
    record.calls += 1
    if record.spares_a_generator and options.on_unreadable == "raise":
        record.forced_placeholders = True
        return replace(options, on_unreadable="placeholder")
    return options


def current_rules() -> Rules:
    module = _vision_process()
    return Rules(
        max_ratio=module.MAX_RATIO,
        spatial_merge_size=module.SPATIAL_MERGE_SIZE,
        image_min_token_num=module.IMAGE_MIN_TOKEN_NUM,
        image_max_token_num=module.IMAGE_MAX_TOKEN_NUM,
        video_min_token_num=module.VIDEO_MIN_TOKEN_NUM,
        video_max_token_num=module.VIDEO_MAX_TOKEN_NUM,
        fps=module.FPS,
        frame_factor=module.FRAME_FACTOR,
        fps_min_frames=module.FPS_MIN_FRAMES,
        fps_max_frames=module.FPS_MAX_FRAMES,
        max_num_workers_fetch_video=module.MAX_NUM_WORKERS_FETCH_VIDEO,
        model_seq_len=module.MODEL_SEQ_LEN,
        smart_resize=replacement_for("smart_resize"),
        smart_nframes=replacement_for("smart_nframes"),
        calculate_video_frame_range=replacement_for("calculate_video_frame_range"),
        to_rgb=replacement_for("to_rgb"),
        **_changed_pixel_limits(module),
    )


def _changed_pixel_limits(module: ModuleType) -> dict[str, Any]:
    constants, defaults = vars(module), module._DEFAULTS
    return {
        old.lower(): constants[old]
        for old, new in module._SUCCESSORS.items()
        if constants[old] != defaults[old] and constants[new] == defaults[new]
    }


def replacement_for(name: str) -> Callable[..., Any] | None:
    """The function that a program has put in the place of one of ours, if any."""
    module = _vision_process()
    function: Callable[..., Any] = getattr(module, name)
    return None if function is module._ORIGINALS[name] else function


def unforced_reader() -> str:
    """The reader that upstream picks without FORCE_QWENVL_VIDEO_READER."""
    if _vision_process().is_torchcodec_available():
        return "torchcodec"
    return "decord" if _vision_process().is_decord_available() else "torchvision"


def require_positive(**values: object) -> None:
    for name, value in values.items():
        if not (isinstance(value, (int, Real)) and 0 < float(value) < math.inf):
            raise RequestError(f"{name} must be a number above 0, not {value!r}")


def _backends_and_reader(options: Options) -> tuple[tuple[str, ...], CustomReader | None]:
    """The order of the backends, and the program's own reader if it has set one."""
    module = _vision_process()
    backends, name = options.backends or BACKEND_NAMES, module.get_video_reader_backend()
    forced, readers = module.FORCE_QWENVL_VIDEO_READER, module.VIDEO_READER_BACKENDS
    if forced and options.backends is not None:
        name = unforced_reader()
    elif forced in BACKEND_NAMES:
        backends = tuple(sorted(backends, key=lambda backend: backend != forced))
    if name not in readers and name not in BACKEND_NAMES:
        known = sorted({*readers, *BACKEND_NAMES})
        raise RequestError(f"FORCE_QWENVL_VIDEO_READER must be one of {known}, not {name!r}")
    reader = readers.get(name, module._read_video)
    return backends, None if reader is module._read_video else reader


@functools.cache
def _vision_process() -> ModuleType:
    return importlib.import_module("qwen_vl_safe.vision_process")
