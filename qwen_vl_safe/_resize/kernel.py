"""Torch's resize, which defines the right answer."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qwen_vl_safe._request.geometry import Size

Floats = NDArray[np.float32]


def interpolate(images: torch.Tensor, size: Size) -> torch.Tensor:
    resized: torch.Tensor = torch.nn.functional.interpolate(
        images, size=tuple(size), mode="bicubic", align_corners=False, antialias=True
    )
    return resized


def interpolate_into(image: NDArray[Any], out: NDArray[Any]) -> None:
    """The same operation on CHW arrays, in its form that allocates no result."""
    source, target = torch.from_numpy(image)[None], torch.from_numpy(out)[None]
    torch.ops.aten._upsample_bicubic2d_aa.out(source, out.shape[1:], False, out=target)


def resized_plane(plane: Floats, height: int, width: int) -> Floats:
    out = np.empty((1, height, width), np.float32)
    interpolate_into(plane[None], out)
    return out.reshape(height, width)
