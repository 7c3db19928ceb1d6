"""Found ahead of the real ``qwen_vl_utils`` once this folder is on the path."""

import sys as _sys

import qwen_vl_safe as _safe
from qwen_vl_safe._frameworks.upstream import takeover as _takeover

_safe.install()
if _takeover.take_over(__name__):
    _takeover.become_qwen_vl_utils(_sys.modules[__name__])
