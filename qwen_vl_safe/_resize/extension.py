"""The compiled kernels, which an install without a C compiler lacks."""

from __future__ import annotations

import functools


@functools.cache
def why_unavailable() -> str | None:
    """None if ``_kernels`` can be imported."""
    try:
        import qwen_vl_safe._resize._kernels  # noqa: F401
    except ModuleNotFoundError:
        return "the kernels were not built (reinstall with a C compiler and Python's headers)"
    except ImportError as error:
        return f"the kernels do not load ({error})"
    return None
