"""Found ahead of the real ``qwen_omni_utils`` once the folder above is on the path."""

import qwen_vl_safe as _safe
from qwen_vl_safe._frameworks.upstream import takeover as _takeover

_safe.install()
if _takeover.take_over(__name__):
    from .v2_5 import *  # noqa: F403
