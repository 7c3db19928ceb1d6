"""ms-swift. It loads through ``qwen_vl_utils``, but opens each image, and may decode it, first."""

from __future__ import annotations

import copy
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._frameworks import groups
from qwen_vl_safe._frameworks.access import Reads, vetted
from qwen_vl_safe._frameworks.hooks import Call, Hook, guard
from qwen_vl_safe._frameworks.sources import is_data_url, is_http, local_path

if TYPE_CHECKING:
    from qwen_vl_safe._frameworks.media import WholeImage

_MODULE, _FORMER_MODULE = "swift.template.vision_utils", "swift.llm.template.vision_utils"
GRPO_MODULE = "swift.rlhf_trainers.grpo_trainer"


def _load_image(call: Call) -> Any:
    from qwen_vl_safe._frameworks.media import load_image

    source = _resolved(call["image"])
    if source is None:
        return call()

    def decode(file: WholeImage) -> Any:
        image = call(image=file.open())
        if isinstance(source, str) and not is_data_url(source):
            image.filename = source  # by which fetch_image names it
        return image

    return load_image(source, decode, counted=False, reuse_as="swift")  # fetch_image counts it


def _resolved(source: object) -> str | bytes | None:
    """A name is tried as it is, then below ROOT_IMAGE_DIR, as ms-swift does."""
    if not isinstance(source, str):
        return source if isinstance(source, bytes) else None
    from qwen_vl_safe._sources.names import is_inline

    name = source.strip()
    if is_http(name) or is_inline(name) or os.path.exists(name):
        return name
    if local_path(name) is None:
        return None
    return os.path.expanduser(os.path.join(os.environ.get("ROOT_IMAGE_DIR", ""), name))


def _name_opened(source: str) -> str:
    return str(_resolved(source) or source)


def _resolve_video_local_path(call: Call) -> Any:
    """A file that it has made came through ``load_file``. Any other goes straight to OpenCV."""
    path, is_temporary = call()
    with ExitStack() as files:
        return (path if is_temporary else vetted(path, "video", files)), is_temporary


def _wrap_reader(call: Call) -> Any:
    """Marks ms-swift's wrapper of our reader as one that returns the reader's result unchanged."""
    from qwen_vl_safe import vision_process
    from qwen_vl_safe._loader.patched import PassThroughReader

    wraps_ours = call["read_video_func"] is vision_process._read_video
    return PassThroughReader(call()) if wraps_ours else call()


def _resample_whole_groups(call: Call) -> Any:
    """Under ``--truncation_strategy delete``, each copy of a prompt would get another prompt."""
    trainer, rows = call["self"], []
    for group in groups.local_groups(trainer, call["inputs"]):
        (chosen,) = call(inputs=group[:1])
        rows += [chosen, *(copy.deepcopy(chosen) for _ in group[1:])]
    return groups.unmixed(trainer, rows)


HOOKS = (
    Hook(_MODULE, "load_image", ("image",), _load_image, formerly=_FORMER_MODULE),
    *(
        guard(_MODULE, function, reads, _FORMER_MODULE)
        for function, reads in {
            "load_file": Reads("path", "video", resolve=_name_opened),
            # If load_file fails, it gives the name to FFmpeg.
            "load_audio": Reads("audio", "audio", resolve=_name_opened),
            "load_video_ovis2": Reads("video_path", "video"),
            "load_video_ovis2_5": Reads("video_path", "video"),
        }.items()
    ),
    Hook(_MODULE, "_resolve_video_local_path", (), _resolve_video_local_path, optional=True),
    # It only saves memory, so nothing else is lost where the private function is gone.
    Hook(
        "swift.model.models.qwen",
        "_get_new_read_video_func",
        ("read_video_func",),
        _wrap_reader,
        optional=True,
    ),
    Hook(
        GRPO_MODULE,
        "GRPOTrainer.resample_encode_failed_inputs",
        ("self", "inputs"),
        _resample_whole_groups,
        optional=True,
        steps_aside=False,
    ),
)
