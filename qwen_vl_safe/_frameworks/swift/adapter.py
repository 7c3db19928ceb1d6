"""ms-swift. It loads through ``qwen_vl_utils``, but opens each image, and may decode it, first."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._frameworks.hooks import Call, Hook
from qwen_vl_safe._frameworks.sources import is_data_url, is_http, local_path

if TYPE_CHECKING:
    from qwen_vl_safe._frameworks.media import WholeImage


def _load_image(call: Call) -> Any:
    from qwen_vl_safe._frameworks.media import load_image

    source = _resolved(call["image"])
    if source is None:
        return call()

    def decode(file: WholeImage) -> Any:
        image = call(image=file.data)
        if isinstance(source, str) and not is_data_url(source):
            image.filename = source  # it may be decoded only later, by fetch_image
        return image

    return load_image(source, decode, counted=False)  # fetch_image counts it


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


def _wrap_reader(call: Call) -> Any:
    """Marks ms-swift's wrapper of our reader as one that returns the reader's result unchanged."""
    from qwen_vl_safe import vision_process
    from qwen_vl_safe._loader.patched import PassThroughReader

    wraps_ours = call["read_video_func"] is vision_process._read_video
    return PassThroughReader(call()) if wraps_ours else call()


HOOKS = (
    Hook(
        "swift.template.vision_utils",
        "load_image",
        ("image",),
        _load_image,
        formerly="swift.llm.template.vision_utils",
    ),
    # It only saves memory, so nothing else is lost where the private function is gone.
    Hook(
        "swift.model.models.qwen",
        "_get_new_read_video_func",
        ("read_video_func",),
        _wrap_reader,
        optional=True,
    ),
)
