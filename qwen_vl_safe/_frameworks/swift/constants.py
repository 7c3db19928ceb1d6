"""Keeps ms-swift's variables meaning what they mean with ``qwen_vl_utils`` 0.0.14.

ms-swift sets each constant that ``vision_process`` has from the variable of its name. We have the
constants of 0.0.11 as well, which a release that was written for 0.0.14 would never have set.
"""

from __future__ import annotations

from typing import Any

from qwen_vl_safe._frameworks.hooks import Call, Hook


def _patch_qwen_vl_utils(call: Call) -> Any:
    from qwen_vl_safe import vision_process

    knows_token_limits = hasattr(call.module, "compat_qwen_vl_utils")
    is_ours = hasattr(call["vision_process"], "_SUCCESSORS")  # in an older release's form too
    if not is_ours or not knows_token_limits:
        return call()
    before = {name: getattr(vision_process, name) for name in vision_process._SUCCESSORS}
    try:
        return call()
    finally:
        vars(vision_process).update(before)


HOOKS = (
    Hook(
        "swift.model.models.qwen",
        "patch_qwen_vl_utils",
        ("vision_process",),
        _patch_qwen_vl_utils,
        optional=True,
        formerly="swift.llm.model.model.qwen",
    ),
)
