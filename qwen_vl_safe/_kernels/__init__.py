"""The optional C extension, with the wrapper and the self-test of each of its kernels.

A kernel replaces a library call. Each process first tries it against that library, and uses
it only if the bits are the same. An install without a C compiler lacks the extension, ``_native``,
so the modules that import it at their top are imported only once ``why_unavailable`` allows.
"""

from __future__ import annotations

import functools


@functools.cache
def why_unavailable() -> str | None:
    """Why the extension cannot be imported, or None if it can."""
    try:
        import qwen_vl_safe._kernels._native  # noqa: F401
    except ModuleNotFoundError:
        return "the kernels were not built (reinstall with a C compiler and Python's headers)"
    except ImportError as error:
        return f"the kernels do not load ({error})"
    return None
