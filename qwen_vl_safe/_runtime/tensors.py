"""Lets the code for images do without torch, whose import takes a second and 500 MB.

So below ``_inputs``, a function that needs torch imports it itself. A loader imports it before it
starts the clock and the threads for a video or a sound.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    import torch


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Nothing can be a tensor before torch has been imported."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def import_torch() -> None:
    import torch  # noqa: F401
